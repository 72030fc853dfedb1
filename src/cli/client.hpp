// The command line's side of a conversation with a fabric's daemon.
#pragma once

#include "abi/control/fabric_directory.hpp"
#include "abi/control/protocol.hpp"
#include "cli/commands.hpp"

namespace softhca::cli {

/// How long a command waits for the runtime directory's lock, and for each reply.
inline constexpr std::chrono::seconds patience{20};
/// A daemon may end, or make way for another, just as we arrive.
inline constexpr int max_attempts = 8;

Outcome<control::FabricDirectory> choose_fabric(const FabricName& name);

/// "fabric 'NAME'".
std::string mention(const control::FabricDirectory& fabric);

/// None if it is not.
Outcome<UniqueFd> connect_if_running(const control::FabricDirectory& fabric);

/// The reply, which may hold an error; nothing if the daemon has ended instead.
Outcome<std::optional<control::Message>> ask(const control::FabricDirectory& fabric,
                                             const UniqueFd& daemon,
                                             const control::Message& request,
                                             std::chrono::seconds limit = patience);

struct Answer {
  UniqueFd connection;
  control::Message reply;
};

/// A successful reply; nothing if the fabric is not running.
Outcome<std::optional<Answer>> ask_if_running(const control::FabricDirectory& fabric,
                                              const control::Message& request);

/// The same where that is a failure.
Outcome<Answer> ask_running(const control::FabricDirectory& fabric,
                            const control::Message& request);

control::Message request_of(control::Request kind, const auto& body) {
  return {.header = {.request = kind}, .body = to_bytes(body)};
}

/// For a daemon that has hung up `max_attempts` times.
Complaint complaint_about_hang_ups(const control::FabricDirectory& fabric);

/// The daemon's explanation of the error in `reply`.
Complaint complaint_in(const control::Message& reply);

}  // namespace softhca::cli
