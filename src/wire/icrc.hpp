// The invariant CRC: CRC-32 over a packet and its network headers, with ones in place of the
// fields that switches and routers may change.
#pragma once

#include "wire/packet.hpp"

namespace softhca::wire {

/// What follows a payload: its pad and the ICRC.
struct Trailer {
  std::uint8_t size;
  std::array<std::byte, 3 + icrc_size> bytes;

  [[nodiscard]] ByteView view() const { return {bytes.data(), size}; }
};

/// The ICRC of the packets that have one set of network headers. Making one is cheap.
/// `packet` always reaches from the BTH to the ICRC.
class Icrc {
 public:
  /// RoCE v2 through a UDP socket, which shows no more of the headers than this. An unconnected
  /// socket with IP_PMTUDISC_DO sets DF, and gives the segments of each call the IDs 0, 1, 2...
  static Icrc over_udp(const Gid& source, const Gid& destination, std::uint16_t source_port);
  /// `network` is an IP header with its UDP header, a GRH, or the LRH of a packet without a GRH.
  enum class After : std::uint8_t { lrh, grh, ipv4, ipv6 };
  static Icrc after(After kind, ByteView network);

  /// For headers and a payload that lie apart. Only IPv4 has a use for the ID.
  [[nodiscard]] Trailer trailer(ByteView headers, ByteView payload, std::uint16_t ipv4_id) const;
  /// Zeroes the pad and writes the ICRC, after headers and a payload that lie together.
  void seal(std::span<std::byte> packet, std::uint16_t ipv4_id) const;

  [[nodiscard]] bool matches(ByteView packet, std::uint16_t ipv4_id) const;
  /// For a receiver, which cannot see the IPv4 ID: the one under which the ICRC is right, if there
  /// is one. That leaves IPv4 16 bits of check. Other packets have all 32, and give 0.
  /// It is quicker if that ID is the `likely` one.
  [[nodiscard]] std::optional<std::uint16_t> recover_id(ByteView packet,
                                                        std::uint16_t likely = 0) const;

 private:
  /// The CRC's register after the network headers.
  [[nodiscard]] std::uint32_t after_headers(std::size_t packet_size, std::uint16_t ipv4_id) const;
  /// Up to the end of `start`, which is the BTH and perhaps some more.
  [[nodiscard]] std::uint32_t begin(ByteView start, std::size_t packet_size,
                                    std::uint16_t ipv4_id) const;
  [[nodiscard]] std::uint32_t compute(ByteView packet, std::uint16_t ipv4_id) const;

  After kind_{};
  /// The same with zeros for the lengths and the ID.
  std::uint32_t after_bare_headers_ = 0;
};

inline constexpr std::uint32_t vcrc_size = 2;

/// The variant CRC that ends a packet on an InfiniBand link, of all from the LRH to the ICRC.
std::array<std::byte, vcrc_size> vcrc_of(ByteView bytes);

}  // namespace softhca::wire
