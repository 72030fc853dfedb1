// IP addresses as GIDs, where an IPv4 address is mapped into IPv6.
#pragma once

#include "softhca/ids.hpp"

namespace softhca {

using Ipv4 = std::array<std::uint8_t, 4>;

constexpr Gid mapped(Ipv4 ip) {
  return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, ip[0], ip[1], ip[2], ip[3]}};
}

constexpr Gid link_local_of(const Mac& mac) {
  return {{0xfe, 0x80, 0, 0, 0, 0, 0, 0, static_cast<std::uint8_t>(mac[0] ^ 2), mac[1], mac[2],
           0xff, 0xfe, mac[3], mac[4], mac[5]}};
}

constexpr bool is_link_local(const Gid& gid) {
  return gid.bytes[0] == 0xfe && (gid.bytes[1] & 0xc0) == 0x80;
}

/// Whether it is a multicast address, of either version.
constexpr bool names_group(const Gid& gid) {
  return gid.multicast() || (gid.ipv4() && gid.bytes[12] >> 4 == 0xe);
}

}  // namespace softhca
