// Finding the IP, TCP and UDP headers of an Ethernet frame or an IP over InfiniBand datagram.
#pragma once

#include <cstdint>

#include "base/bytes.hpp"
#include "softhca/types.hpp"

namespace softhca::wire {

/// Enough for a VLAN tag, an IPv4 header with options, and TCP's checksum.
inline constexpr std::size_t max_ip_headers = 96;

struct IpHeaders {
  enum class Version : std::uint8_t { none, v4, v6 };

  std::uint16_t ether_type = 0;
  std::uint16_t vlan_tag = 0;
  Version version = Version::none;
  std::uint8_t protocol = 0;
  /// Where the IP header starts and ends, and where it says that its packet ends.
  std::uint32_t begin = 0, transport = 0, end = 0;
  /// The source and then the destination.
  ByteView addresses;
  /// The same. Empty unless it is TCP or UDP, and no fragment.
  ByteView ports;
};

/// `start` has the first `max_ip_headers` bytes, or all if there are fewer. The views point into
/// it.
IpHeaders find_ip_headers(ByteView start, LinkLayer link_layer);

}  // namespace softhca::wire
