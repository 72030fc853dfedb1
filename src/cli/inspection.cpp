#include "cli/inspection.hpp"

#include <cstdio>

#include "abi/control/lifetime.hpp"

namespace softhca::cli {
namespace {

Outcome<std::optional<Report>> fetch_report(const control::FabricDirectory& fabric,
                                            const control::Message& request) {
  SOFTHCA_LET(answer, ask_if_running(fabric, request));
  if (!answer) return std::nullopt;
  const control::Message& reply = answer->reply;
  return Report{load_prefix<control::DaemonIdentity>(reply.body).pid,
                reply.descriptors.empty() ? "" : whole_text_of(reply.descriptors[0])};
}

}  // namespace

std::string whole_text_of(const UniqueFd& file) {
  std::string text;
  std::array<char, 16384> block{};
  while (true) {
    const auto offset = static_cast<off_t>(text.size());
    const ssize_t size = ::pread(file.get(), block.data(), block.size(), offset);
    if (size <= 0) return text;
    text.append(block.data(), size);
  }
}

Outcome<std::optional<Report>> inspect(const control::FabricDirectory& fabric,
                                       const control::Inspection& inspection) {
  return fetch_report(fabric, request_of(control::Request::inspect, inspection));
}

Outcome<Json> fetch_status(const FabricDirectory& fabric) {
  Json status{{"fabric", fabric.name()}, {"running", false},          {"directory", fabric.path()},
              {"daemon_pid", nullptr},   {"adapters", Json::array()}, {"processes", Json::array()}};
  SOFTHCA_LET(answer, fetch_report(fabric, {.header = {.request = control::Request::status}}));
  if (!answer) return status;
  const Json account = Json::parse(answer->contents, nullptr, false);
  if (!account.is_object()) return complain("the daemon's status is not valid JSON");
  status["running"] = true;
  status["daemon_pid"] = answer->daemon_pid;
  status.update(account);
  return status;
}

Outcome<> print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    return cannot("write to", "standard output");
  }
  return {};
}

}  // namespace softhca::cli
