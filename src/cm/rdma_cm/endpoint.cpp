// The kinds of addresses.
#include "cm/rdma_cm/endpoint.hpp"

#include <algorithm>

#include "base/host_names.hpp"

namespace softhca::cm {
namespace {

constexpr std::size_t first_ipv4_byte = 12;

}  // namespace

std::string_view name_of(PortSpace space) {
  switch (space) {
    case PortSpace::ipoib: return "ipoib";
    case PortSpace::tcp: return "tcp";
    case PortSpace::udp: return "udp";
    case PortSpace::ib: return "ib";
  }
  return "unknown";
}

bool Endpoint::wildcard() const { return address == wildcard_address(family); }

bool Endpoint::loopback() const {
  if (family != Family::infiniband && address.ipv4()) {
    const std::uint8_t* ipv4 = &address.bytes[first_ipv4_byte];
    return ipv4[0] == 127 && !std::equal(loopback_prefix.begin(), loopback_prefix.end(), ipv4);
  }
  return address == loopback_address(family);
}

bool Endpoint::multicast() const {
  return address.ipv4() ? address.bytes[first_ipv4_byte] >> 4 == 0xe : address.bytes[0] == 0xff;
}

bool Endpoint::link_local() const {
  return family == Family::ipv6 && address.bytes[0] == 0xfe && (address.bytes[1] & 0xc0) == 0x80;
}

Gid wildcard_address(Family family) {
  Gid address;
  if (family == Family::ipv4) address.bytes[10] = address.bytes[11] = 0xff;
  return address;
}

Gid loopback_address(Family family) {
  Gid address = wildcard_address(family);
  if (family == Family::ipv4) address.bytes[first_ipv4_byte] = 127;
  address.bytes.back() = 1;
  return address;
}

Endpoint ip_endpoint(const Gid& address) {
  return {.family = address.ipv4() ? Family::ipv4 : Family::ipv6, .address = address};
}

}  // namespace softhca::cm
