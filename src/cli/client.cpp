#include "cli/client.hpp"

#include <poll.h>

#include <cstdlib>

#include "abi/control/lifetime.hpp"
#include "abi/control/socket.hpp"
#include "abi/control/version.hpp"

namespace softhca::cli {

using control::RuntimeLock;

Outcome<UniqueFd> connect_if_running(const FabricDirectory& fabric) {
  SOFTHCA_LET(mounted, control::connect_if_mounted(fabric));
  if (mounted) return std::move(mounted);
  SOFTHCA_LET(lock, RuntimeLock::acquire(fabric, RuntimeLock::IfMissing::give_up, patience));
  if (!lock) return UniqueFd();
  SOFTHCA_LET(daemon, lock->connect());
  if (!daemon) lock->sweep();
  return std::move(daemon);
}

Outcome<FabricDirectory> choose_fabric(const FabricName& name) {
  if (name) return FabricDirectory::named(*name);
  const std::string enclosing = control::variable(control::directory_variable);
  return enclosing.empty() ? FabricDirectory::named("default") : FabricDirectory::at(enclosing);
}

std::string mention(const FabricDirectory& fabric) { return "fabric " + in_quotes(fabric.name()); }

Outcome<std::optional<control::Message>> ask(const FabricDirectory& fabric, const UniqueFd& daemon,
                                             const control::Message& request,
                                             std::chrono::seconds limit) {
  const Result<> sent = control::send(daemon.get(), request);
  pollfd answer{.fd = daemon.get(), .events = POLLIN};
  if (sent && ::poll(&answer, 1, static_cast<int>(std::chrono::milliseconds(limit).count())) == 0) {
    return complain("the daemon of " + mention(fabric) + " does not answer; is it stopped?");
  }
  auto reply = sent ? control::receive(daemon.get()) : refuse(sent.error());
  if (!reply) {
    if (reply.error().is<reasons::DeviceFailed>()) return std::nullopt;
    return cannot("talk to the daemon in", fabric.path(), reply.error().error_number());
  }
  if (reply->header.version != control::protocol_version) {
    const std::string version = control::version_of_fabric(fabric.path());
    return complain(mention(fabric) + " belongs to " +
                    (version.empty() ? "another version of softhca" : version) + " (protocol " +
                    std::to_string(reply->header.version) + ", not " +
                    std::to_string(control::protocol_version) +
                    "); let its programs end, or choose another with --fabric or --private");
  }
  return std::move(*reply);
}

Outcome<std::optional<Answer>> ask_if_running(const FabricDirectory& fabric,
                                              const control::Message& request) {
  for (int attempt = 0; attempt < max_attempts; ++attempt) {
    SOFTHCA_LET(daemon, connect_if_running(fabric));
    if (!daemon) return std::nullopt;
    SOFTHCA_LET(reply, ask(fabric, daemon, request));
    if (!reply) continue;
    if (reply->header.error != 0) return refuse(complaint_in(*reply));
    return Answer{std::move(daemon), std::move(*reply)};
  }
  return refuse(complaint_about_hang_ups(fabric));
}

Outcome<Answer> ask_running(const FabricDirectory& fabric, const control::Message& request) {
  SOFTHCA_LET(answer, ask_if_running(fabric, request));
  if (!answer) return complain(mention(fabric) + " is not running");
  return std::move(*answer);
}

Complaint complaint_about_hang_ups(const FabricDirectory& fabric) {
  return {"the daemon of " + mention(fabric) +
          " keeps hanging up: it has no descriptors left, or it crashes and says why in " +
          in_quotes(fabric.path() + "/daemon.log")};
}

Complaint complaint_in(const control::Message& reply) {
  if (reply.body.empty()) return {std::strerror(reply.header.error)};
  return {printable(control::text_in(reply.body))};
}

}  // namespace softhca::cli
