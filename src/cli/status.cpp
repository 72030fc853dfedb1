// `softhca status`: the daemon's account of a fabric, as JSON or as text.
#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "abi/control/lifetime.hpp"
#include "cli/client.hpp"
#include "cli/commands.hpp"

namespace softhca::cli {
namespace {

using Json = nlohmann::ordered_json;

std::string contents_of(const UniqueFd& file) {
  std::string text;
  std::array<char, 16384> block{};
  while (true) {
    const auto offset = static_cast<off_t>(text.size());
    const ssize_t size = ::pread(file.get(), block.data(), block.size(), offset);
    if (size <= 0) return text;
    text.append(block.data(), size);
  }
}

Outcome<Json> fetch_status(const control::FabricDirectory& fabric) {
  Json status{{"fabric", fabric.name()}, {"running", false},          {"directory", fabric.path()},
              {"daemon_pid", nullptr},   {"adapters", Json::array()}, {"processes", Json::array()}};
  SOFTHCA_LET(answer, ask_if_running(fabric, {.header = {.request = control::Request::status}}));
  if (!answer) return status;
  const control::Message& reply = answer->reply;
  const std::string text = reply.descriptors.empty() ? "" : contents_of(reply.descriptors[0]);
  const Json account = Json::parse(text, nullptr, false);
  if (!account.is_object()) return complain("the daemon's status is not valid JSON");
  status["running"] = true;
  status["daemon_pid"] = load_prefix<control::DaemonIdentity>(reply.body).pid;
  status.update(account);
  return status;
}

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
  text += "\n    sent " + traffic(port.at("counters"), "xmit") + ", received " +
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

std::string render(const Json& status) {
  std::string text = "fabric '" + text_of(status.at("fabric")) + "' is ";
  if (status.at("running") == false) return text + "not running\n";
  text += "running in " + text_of(status.at("directory")) + " (daemon " +
          text_of(status.at("daemon_pid")) + ")\n";
  for (const Json& adapter : status.at("adapters")) {
    text += "\n" + text_of(adapter.at("name")) + "  " + text_of(adapter.at("model")) + ", GUID " +
            text_of(adapter.at("guid")) + ", " + count_objects(adapter.at("objects")) + "\n";
    for (const Json& port : adapter.at("ports")) text += render_port(adapter, port);
  }
  text += status.at("processes").empty() ? "\nno process has a device open\n" : "\nprocesses\n";
  for (const Json& process : status.at("processes")) {
    text += "  " + text_of(process.at("pid")) + " " + text_of(process.at("name")) + ": " +
            count_objects(process.at("objects")) + "\n";
  }
  return text;
}

}  // namespace

int status(const FabricName& name, bool as_json) {
  const auto fabric = choose_fabric(name);
  if (!fabric) return fail(fabric.error(), exit_usage);
  const auto found = fetch_status(*fabric);
  if (!found) return fail(found.error());
  const std::string text =
      as_json ? found->dump(2, ' ', true, Json::error_handler_t::replace) + "\n" : render(*found);
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    return fail(cannot("write to", "standard output").value());
  }
  return 0;
}

}  // namespace softhca::cli
