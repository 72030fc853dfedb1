// The kinds of addresses.
#include "cm/rdma_cm/endpoint.hpp"

#include <algorithm>

#include "base/addresses.hpp"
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

bool Endpoint::multicast() const { return names_group(address); }

bool Endpoint::link_local() const { return family == Family::ipv6 && is_link_local(address); }

Gid wildcard_address(Family family) { return family == Family::ipv4 ? mapped({}) : Gid{}; }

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
