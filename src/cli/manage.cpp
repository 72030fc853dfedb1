// `softhca down`, `port`, `vfs` and `pkey`, and the hidden command that is the daemon.
#include <poll.h>

#include <charconv>

#include "abi/control/functions.hpp"
#include "base/text.hpp"
#include "cli/client.hpp"
#include "cli/commands.hpp"
#include "config/options.hpp"
#include "daemon/daemon.hpp"

namespace softhca::cli {
namespace {

using control::Request;
using namespace std::chrono_literals;

Outcome<> end_fabric(const FabricDirectory& fabric) {
  SOFTHCA_LET(answer, ask_if_running(fabric, {.header = {.request = Request::down}}));
  if (!answer) return {};
  pollfd hang_up{.fd = answer->connection.get(), .events = POLLIN};
  if (::poll(&hang_up, 1, std::chrono::milliseconds(patience).count()) == 0) {
    return complain("the daemon of " + mention(fabric) + " does not end");
  }
  return {};
}

Outcome<control::PortSwitch> parse_port(const std::string& text) {
  control::PortSwitch port;
  const std::size_t colon = text.rfind(':');
  if (colon != 0 && colon < port.device.size()) {
    const char* end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data() + colon + 1, end, port.port);
    text.copy(port.device.data(), colon);
    if (parsed.ec == std::errc{} && parsed.ptr == end) return port;
  }
  return complain("bad port " + in_quotes(text) +
                  ": write DEVICE:PORT, as 'softhca status' shows them");
}

int send_change(const FabricDirectory& fabric, Request kind, const auto& body) {
  const auto answer = ask_running(fabric, request_of(kind, body));
  return answer ? 0 : fail(answer.error());
}

Outcome<control::PkeyMapping> parse_mapping(const std::string& port, const std::string& index,
                                            const std::string& row) {
  constexpr std::uint16_t none = control::PkeyMapping::none;
  SOFTHCA_LET(place, parse_port(port));
  SOFTHCA_LET(own, parse_number("INDEX", index, 0, none - 1));
  SOFTHCA_LET(shown, row == "none" ? none : parse_number("ROW", row, 0, none - 1));
  return control::PkeyMapping{place.device, place.port, static_cast<std::uint16_t>(own),
                              static_cast<std::uint16_t>(shown)};
}

Outcome<> be_daemon(const DaemonOptions& options) {
  SOFTHCA_LET(fabric, FabricDirectory::at(options.directory));
  SOFTHCA_LET(description, config::load(fabric.path()));
  // A shared fabric waits for the user's next command; nobody will look for a private one.
  return daemon::serve(
      {.fabric = fabric, .description = description, .linger = options.is_private ? 200ms : 2s});
}

}  // namespace

int down(const FabricDirectory& fabric) { return exit_status_of(end_fabric(fabric)); }

int switch_port(const FabricDirectory& fabric, const std::string& port, bool up) {
  auto request = parse_port(port);
  if (!request) return fail(request.error(), exit_usage);
  request->up = up ? 1 : 0;
  return send_change(fabric, Request::set_port, *request);
}

int set_functions(const FabricDirectory& fabric, const std::string& device,
                  const std::string& count) {
  const auto number = parse_number("'vfs'", count, 0, max_virtual_functions);
  if (!number) return fail(number.error(), exit_usage);
  control::FunctionCount request{.count = static_cast<std::uint32_t>(*number)};
  lowercase(device).copy(request.device.data(), request.device.size());
  return send_change(fabric, Request::set_functions, request);
}

int map_pkey(const FabricDirectory& fabric, const std::string& port, const std::string& index,
             const std::string& row) {
  const auto mapping = parse_mapping(port, index, row);
  if (!mapping) return fail(mapping.error(), exit_usage);
  return send_change(fabric, Request::map_pkey, *mapping);
}

int serve(const DaemonOptions& options) { return exit_status_of(be_daemon(options)); }

}  // namespace softhca::cli
