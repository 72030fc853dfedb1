// The sizes of the packet headers, and the routing header that datagram receivers see.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "softhca/types.hpp"

namespace softhca::wire {

inline constexpr std::uint32_t lrh_size = 8;
inline constexpr std::uint32_t ethernet_header_size = 14;
inline constexpr std::uint32_t vlan_tag_size = 4;
inline constexpr std::uint32_t grh_size = 40;
inline constexpr std::uint32_t ipv4_header_size = 20;
inline constexpr std::uint32_t udp_header_size = 8;
inline constexpr std::uint32_t bth_size = 12;
inline constexpr std::uint32_t rdeth_size = 4;
inline constexpr std::uint32_t deth_size = 8;
inline constexpr std::uint32_t reth_size = 16;
inline constexpr std::uint32_t aeth_size = 4;
inline constexpr std::uint32_t xrceth_size = 4;
inline constexpr std::uint32_t feth_size = 4;
inline constexpr std::uint32_t atomic_eth_size = 28;
inline constexpr std::uint32_t atomic_ack_eth_size = 8;
inline constexpr std::uint32_t immediate_size = 4;
inline constexpr std::uint32_t icrc_size = 4;

constexpr std::uint32_t padded(std::uint32_t payload_size) { return (payload_size + 3) & ~3U; }

/// The 40 bytes at the front of a datagram's receive buffer.
using Grh = std::array<std::byte, grh_size>;

/// A GRH, or for RoCE v2 the IP header; an IPv4 header fills the last 20 bytes.
/// `transport_size` counts from the BTH to the ICRC.
Grh make_grh(const GidEntry& source, const GlobalRoute& route, std::uint32_t transport_size,
             std::uint16_t ipv4_id = 0);

struct GrhFields {
  Gid source;
  GidType type;
  /// Without a source GID index.
  GlobalRoute route;
};

/// The reverse of `make_grh`.
std::optional<GrhFields> parse_grh(const Grh& grh, LinkLayer link_layer);

}  // namespace softhca::wire
