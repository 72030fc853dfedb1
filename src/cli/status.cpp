// `softhca status`: the daemon's account of a fabric, as JSON or as text.
#include <fmt/format.h>
#include <algorithm>

#include "base/text.hpp"
#include "cli/inspection.hpp"
#include "cli/screen.hpp"

namespace softhca::cli {
namespace {

/// Of each kind and process. The JSON has more.
constexpr std::size_t most_rows = 16;

std::string text_of(const Json& value) {
  return printable(value.is_string() ? value.get<std::string>() : value.dump());
}

/// As in "1 context, 2 queue pairs".
std::string count_objects(const Json& objects) {
  std::string text;
  for (const auto& [key, count] : objects.items()) {
    if (count == 0) continue;
    std::string kind = key;
    std::replace(kind.begin(), kind.end(), '_', ' ');
    if (count == 1 && kind.ends_with('s')) kind.pop_back();
    text += (text.empty() ? "" : ", ") + text_of(count) + " " + printable(kind);
  }
  return text.empty() ? "no objects" : text;
}

std::string traffic(const Json& counters, const std::string& direction) {
  const auto count = [&](const char* unit) {
    return counters.value("port_" + direction + unit, std::uint64_t{0});
  };
  // The data counters count words of four bytes.
  return std::to_string(count("_data") * 4) + " bytes in " + std::to_string(count("_packets")) +
         " packets";
}

std::string render_port(const Json& adapter, const Json& port) {
  std::string text = "  " + text_of(adapter.at("name")) + ":" + text_of(port.at("number")) + "  " +
                     text_of(port.at("link_layer")) + ", " + text_of(port.at("state"));
  if (port.at("lid") != 0) text += ", LID " + text_of(port.at("lid"));
  text += "\n    sent " + traffic(port.at("counters"), "xmit") + "\n    received " +
          traffic(port.at("counters"), "rcv") + "\n";
  std::vector<std::string> shown;
  for (const Json& gid : port.at("gids")) {
    const std::string address = text_of(gid);
    // An Ethernet port has each address once per RoCE version.
    if (std::find(shown.begin(), shown.end(), address) != shown.end()) continue;
    shown.push_back(address);
    text += "    GID " + address + "\n";
  }
  return text;
}

/// A paragraph. On a terminal it is broken between words, and goes on further in.
std::string paragraph(std::size_t indent, std::string_view words) {
  static const std::size_t width = terminal_size().value_or(TerminalSize{0, SIZE_MAX}).columns;
  std::string text;
  for (std::size_t margin = indent;; margin = indent + 2) {
    const std::size_t room = std::max(width, margin + 20) - margin;
    const std::size_t cut = words.size() > room ? words.rfind(' ', room) : std::string_view::npos;
    text.append(margin, ' ').append(words.substr(0, cut)).append("\n");
    if (cut == std::string_view::npos) return text;
    words.remove_prefix(cut + 1);
  }
}

std::string hex_of(const Json& number) { return hex(number.get<std::uint64_t>()); }

std::string fill_of(const Json& object, const char* used, const char* size) {
  return text_of(object.at(used)) + "/" + text_of(object.at(size));
}

std::string qp_row(const std::array<std::string, 7>& cells) {
  const auto& [qp, port, type, state, peer, sends, receives] = cells;
  return fmt::format("    {:8} {:9} {:4} {:5} {:22} {:11} {}\n", qp, port, type, state, peer, sends,
                     receives);
}

std::string render_qp(const Json& qp) {
  std::string peer = "-";
  if (const Json& known = qp.at("peer"); !known.is_null()) {
    peer = hex_of(known.at("number"));
    if (!known.at("pid").is_null()) peer += " of " + text_of(known.at("pid"));
    peer += known.at("state").is_null() ? ", not here" : ", " + text_of(known.at("state"));
  }
  const std::string type = text_of(qp.at("type"));
  std::string text =
      qp_row({hex_of(qp.at("number")),
              text_of(qp.at("device")) + (qp.at("port") != 0 ? ":" + text_of(qp.at("port")) : ""),
              type.substr(0, type.find(' ')), text_of(qp.at("state")), peer,
              fill_of(qp, "sends_outstanding", "send_depth"),
              qp.at("srq").is_null() ? fill_of(qp, "receives_posted", "receive_depth")
                                     : "SRQ " + hex_of(qp.at("srq"))});
  if (qp.at("last_error").is_null()) return text;
  return text + paragraph(6, "last error: " + text_of(qp.at("last_error")));
}

std::string render_cq(const Json& cq) {
  std::string text = "CQ " + hex_of(cq.at("number")) + " on " + text_of(cq.at("device")) + ": " +
                     fill_of(cq, "unpolled", "size") + " to be polled";
  if (cq.at("has_channel") == true) text += cq.at("armed") == true ? ", armed" : ", not armed";
  return paragraph(4, cq.at("overrun") == true ? text + ", overrun" : text);
}

std::string render_srq(const Json& srq) {
  return paragraph(4, "SRQ " + hex_of(srq.at("number")) + " on " + text_of(srq.at("device")) +
                          ": " + fill_of(srq, "receives_posted", "size") + " receives posted");
}

std::string render_region(const Json& region) {
  const std::string access = text_of(region.at("access"));
  const auto flag = [&](const char* name, char letter) {
    return access.find(name) != std::string::npos ? letter : '-';
  };
  const std::string flags{flag("LOCAL_WRITE", 'l'), flag("REMOTE_READ", 'r'),
                          flag("REMOTE_WRITE", 'w'), flag("REMOTE_ATOMIC", 'a')};
  return paragraph(4, "region " + hex_of(region.at("key")) + " on " + text_of(region.at("device")) +
                          ": " + flags + ", " + text_of(region.at("length")) + " bytes at " +
                          hex_of(region.at("address")));
}

std::string render_list(const Json& process, const char* kind,
                        std::string (*render_one)(const Json&)) {
  const Json& list = process.at(kind);
  const std::size_t shown = std::min(list.size(), most_rows);
  std::string text;
  for (std::size_t at = 0; at < shown; ++at) text += render_one(list[at]);
  const auto all = process.at("objects").at(kind).get<std::size_t>();
  return all <= shown ? text : text + paragraph(4, "and " + std::to_string(all - shown) + " more");
}

std::string render_process(const Json& process) {
  std::string text =
      paragraph(2, text_of(process.at("pid")) + " " + text_of(process.at("name")) +
                       (process.at("host").is_null() ? "" : " on " + text_of(process.at("host"))) +
                       ": " + count_objects(process.at("objects")));
  for (const Json& wait : process.at("waiting")) {
    text += paragraph(4, "waiting: " + text_of(wait.at("headline")));
    for (const Json& line : wait.at("details")) text += paragraph(6, text_of(line));
  }
  if (!process.at("queue_pairs").empty()) {
    text += qp_row({"QP", "PORT", "TYPE", "STATE", "PEER", "SENDS", "RECEIVES"});
  }
  return text + render_list(process, "queue_pairs", render_qp) +
         render_list(process, "shared_receive_queues", render_srq) +
         render_list(process, "completion_queues", render_cq) +
         render_list(process, "regions", render_region);
}

std::string render_switch(const Json& node) {
  std::string text = text_of(node.at("name")) + "  switch, " +
                     std::to_string(node.at("cables").size()) + " of " + text_of(node.at("ports")) +
                     " ports cabled";
  if (node.at("lid") != 0) text += ", LID " + text_of(node.at("lid"));
  text = paragraph(0, text);
  for (const Json& cable : node.at("cables")) {
    if (cable.at("state") != "down") continue;
    text += paragraph(2, text_of(node.at("name")) + ":" + text_of(cable.at("port")) + "  to " +
                             text_of(cable.at("peer")) + ", down");
  }
  return text;
}

std::string render(const Json& status) {
  std::string text = "fabric '" + text_of(status.at("fabric")) + "' is ";
  if (status.at("running") == false) return text + "not running\n";
  text += "running in " + text_of(status.at("directory")) + " (daemon " +
          text_of(status.at("daemon_pid")) + ")\n";
  if (!status.at("hosts").empty()) text += "\nhosts\n";
  for (const Json& host : status.at("hosts")) {
    text += paragraph(2, text_of(host.at("name")) + "  " + text_of(host.at("address")) + ", " +
                             text_of(host.at("state")));
  }
  for (const Json& adapter : status.at("adapters")) {
    text += "\n" + paragraph(0, text_of(adapter.at("name")) + "  " + text_of(adapter.at("model")) +
                                    ", GUID " + text_of(adapter.at("guid")) + ", " +
                                    count_objects(adapter.at("objects")));
    for (const Json& port : adapter.at("ports")) text += render_port(adapter, port);
  }
  if (!status.at("switches").empty()) text += "\n";
  for (const Json& node : status.at("switches")) text += render_switch(node);
  text += status.at("processes").empty() ? "\nno process has a device open\n" : "\nprocesses\n";
  for (const Json& process : status.at("processes")) text += render_process(process);
  return text;
}

}  // namespace

int status(const FabricDirectory& fabric, bool as_json) {
  const auto found = fetch_status(fabric);
  if (!found) return fail(found.error());
  return exit_status_of(print(as_json ? json_text(*found, 2) + "\n" : render(*found)));
}

}  // namespace softhca::cli
