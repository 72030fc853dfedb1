// What the daemon's event loop serves: the fabric itself, apart from sockets and lifetime.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "abi/control/protocol.hpp"
#include "config/description.hpp"
#include "softhca/reason.hpp"

namespace softhca::daemon {

class StandInSockets;

/// Never reused.
enum class ConnectionId : std::uint64_t {};

/// The sender of a request.
struct Caller {
  ConnectionId connection{};
  /// As the daemon's PID namespace sees it; 0 if it cannot.
  int pid = 0;
};

class Service {
 public:
  virtual ~Service() = default;

  /// Any request but `join` and `down`, less its pidfd. No reply means that an object is busy:
  /// present the same request again shortly.
  virtual std::optional<control::Message> handle(const Caller& caller,
                                                 control::Message& request) = 0;
  /// The connection's process has ended, or has broken the protocol.
  virtual void disconnected(ConnectionId connection) = 0;
  /// The connection has closed. A program may have done that without knowing what it was.
  virtual void hung_up(ConnectionId connection) { disconnected(connection); }
  /// Does what is due; call it before each wait. Returns when to call it again at the latest.
  virtual Instant step(Instant now) = 0;
  /// An eventfd that asks for a step. The event loop drains it.
  [[nodiscard]] virtual int wake_descriptor() const = 0;
  /// The same for packets, which the step itself takes; -1 unless the fabric listens.
  [[nodiscard]] virtual int network_descriptor() const { return -1; }
  /// Null if it has none.
  [[nodiscard]] virtual StandInSockets* stand_ins() { return nullptr; }
  /// The GIDs of the machine's addresses, at the start and whenever they change.
  virtual void set_host_gids(const std::vector<GidEntry>& gids) = 0;
  /// Fails every adapter, so that programs that are still there see an end.
  virtual void shut_down() = 0;
};

/// Builds the adapters, and their sysfs tree under `directory`/root.
Result<std::unique_ptr<Service>> start_service(const std::string& directory,
                                               const config::Description& description,
                                               const std::vector<GidEntry>& host_gids);

}  // namespace softhca::daemon
