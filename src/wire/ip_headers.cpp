#include "wire/ip_headers.hpp"

#include <net/ethernet.h>
#include <netinet/in.h>
#include <netinet/ip.h>

#include "base/big_endian.hpp"
#include "wire/headers.hpp"

namespace softhca::wire {

IpHeaders find_ip_headers(ByteView start, LinkLayer link_layer) {
  constexpr std::uint32_t ipoib_header_size = 4, ipv6_header_size = 40;
  const auto half_at = [&](std::size_t at) -> std::uint16_t {
    return at + 2 <= start.size() ? load<Be16>(&start[at]).get() : 0;
  };
  const bool ethernet = link_layer == LinkLayer::ethernet;
  IpHeaders found{.ether_type = half_at(ethernet ? 2 * ETH_ALEN : 0),
                  .begin = ethernet ? ETH_HLEN : ipoib_header_size};
  if (ethernet && found.ether_type == ETHERTYPE_VLAN) {
    found.vlan_tag = half_at(found.begin);
    found.ether_type = half_at(found.begin + 2);
    found.begin += 4;
  }
  if (start.size() < found.begin + ipv4_header_size) return found;
  const ByteView ip = start.subspan(found.begin);
  const auto first = load<std::uint8_t>(ip.data());
  bool fragment = false;
  if (const std::uint32_t size = 4U * (first & 0xf); found.ether_type == ETHERTYPE_IP &&
                                                     first >> 4 == 4 && size >= ipv4_header_size &&
                                                     size <= ip.size()) {
    found.version = IpHeaders::Version::v4;
    found.protocol = load<std::uint8_t>(&ip[9]);
    found.transport = found.begin + size;
    found.end = found.begin + half_at(found.begin + 2);
    found.addresses = ip.subspan(12, 8);
    fragment = (half_at(found.begin + 6) & (IP_MF | IP_OFFMASK)) != 0;
  } else if (found.ether_type == ETHERTYPE_IPV6 && first >> 4 == 6 &&
             ip.size() >= ipv6_header_size) {
    found.version = IpHeaders::Version::v6;
    found.protocol = load<std::uint8_t>(&ip[6]);
    found.transport = found.begin + ipv6_header_size;
    found.end = found.transport + half_at(found.begin + 4);
    found.addresses = ip.subspan(8, 32);
  }
  if ((found.protocol == IPPROTO_TCP || found.protocol == IPPROTO_UDP) && !fragment &&
      start.size() >= found.transport + 4) {
    found.ports = start.subspan(found.transport, 4);
  }
  return found;
}

}  // namespace softhca::wire
