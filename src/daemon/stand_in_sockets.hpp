// The daemon's ends of the sockets that stand in for RDMA netlink, and for a sysfs attribute that
// is open for writing.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "base/bytes.hpp"
#include "daemon/poller.hpp"

namespace softhca::daemon {

class StandInSockets {
 public:
  /// Gives the datagrams that answer one.
  using Answerer = std::function<std::vector<Bytes>(ByteView)>;

  explicit StandInSockets(Poller poller) : poller_(std::move(poller)) {}

  /// Returns the program's end.
  Result<UniqueFd> open(Answerer answer);

  /// Readable when `serve` has something to do.
  [[nodiscard]] int descriptor() const { return poller_.descriptor(); }
  void serve();

 private:
  struct Client {
    UniqueFd socket;
    Answerer answer;
    /// Until it has read these, its next request waits.
    std::deque<Bytes> unsent;
  };

  /// False if the client has gone.
  bool take_turn(Client& client);

  Poller poller_;
  /// By their descriptors.
  std::map<int, Client> clients_;
};

}  // namespace softhca::daemon
