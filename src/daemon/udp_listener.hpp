// With `--listen`: the socket by which the fabric reaches other machines.
#pragma once

#include "engine/core.hpp"
#include "fabric/udp_socket.hpp"

namespace softhca::daemon {

class UdpListener {
 public:
  /// `host_gids` is the table of all the machine's addresses, here and below.
  Result<> listen(const std::string& address, std::span<const GidEntry> host_gids);

  /// Null unless the fabric listens.
  [[nodiscard]] fabric::UdpSocket* socket() { return socket_ ? &*socket_ : nullptr; }
  /// Readable when a packet asks for a step; -1 unless the fabric listens.
  [[nodiscard]] int arrivals() const { return gate_.get(); }

  /// The addresses that are this fabric's: with `--listen ADDRESS`, the others may be another's.
  [[nodiscard]] std::vector<GidEntry> own_gids(std::span<const GidEntry> host_gids) const;
  /// Call it after each step.
  void watch(engine::Core& core);

 private:
  std::optional<fabric::UdpSocket> socket_;
  /// An epoll set with the socket or without, so that arrivals can be made to wake nobody.
  UniqueFd gate_;
  bool gate_open_ = false;
};

}  // namespace softhca::daemon
