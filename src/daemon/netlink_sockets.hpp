// The daemon's ends of the sockets that stand in for RDMA netlink in programs.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "abi/control/netlink_opening.hpp"
#include "base/bytes.hpp"
#include "daemon/poller.hpp"

namespace softhca::daemon {

class NetlinkSockets {
 public:
  /// Gives the datagrams that answer one.
  using Answerer = std::function<std::vector<Bytes>(const control::NetlinkOpening&, ByteView)>;

  NetlinkSockets(Poller poller, Answerer answer)
      : poller_(std::move(poller)), answer_(std::move(answer)) {}

  /// Returns the program's end.
  Result<UniqueFd> open(const control::NetlinkOpening& opening);

  /// Readable when `serve` has something to do.
  [[nodiscard]] int descriptor() const { return poller_.descriptor(); }
  void serve();

 private:
  struct Client {
    UniqueFd socket;
    control::NetlinkOpening opening;
    /// Until it has read these, its next request waits.
    std::deque<Bytes> unsent;
  };

  /// False if the client has gone.
  bool take_turn(Client& client);

  Poller poller_;
  Answerer answer_;
  /// By their descriptors.
  std::map<int, Client> clients_;
};

}  // namespace softhca::daemon
