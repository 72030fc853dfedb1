// The socket on UDP port 4791. The daemon opens it, and every program of the fabric has a copy.
#pragma once

#include "base/system.hpp"
#include "fabric/uplink.hpp"

namespace softhca::fabric {

class UdpSocket final : public Uplink {
 public:
  /// One socket serves IPv4 and IPv6. An empty `address` stands for all of the machine's;
  /// a link-local one needs its interface's index as the `scope`.
  static Result<UniqueFd> open(const Gid& address, std::uint32_t scope);

  explicit UdpSocket(UniqueFd socket);

  [[nodiscard]] int descriptor() const { return socket_.get(); }
  /// For a process that has to give it another number.
  [[nodiscard]] UniqueFd& owned_descriptor() { return socket_; }

  Result<> send(const IpPath& path, ByteView packets, std::uint32_t packet_size,
                Duration patience) override;
  bool adopt_hop_limit(std::uint8_t limit) override;
  std::optional<Batch> receive(std::span<std::byte, batch_buffer_size> buffer,
                               IpFields wanted) override;
  [[nodiscard]] bool can_segment() const override;
  [[nodiscard]] std::uint32_t capacity() const override { return capacity_; }
  [[nodiscard]] Gid address() const override { return address_; }
  [[nodiscard]] Result<Gid> source_towards(const Gid& destination,
                                           std::uint32_t scope) const override;

 private:
  [[nodiscard]] std::uint32_t index_of(const std::array<char, 16>& interface) const;

  UniqueFd socket_;
  Gid address_;
  std::uint32_t capacity_ = 0;
};

}  // namespace softhca::fabric
