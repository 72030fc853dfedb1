#include "wire/headers.hpp"

#include <netinet/in.h>

#include "base/big_endian.hpp"
#include "base/bytes.hpp"

namespace softhca::wire {
namespace {

/// A GRH has the same layout.
struct Ipv6Header {
  Be32 version_class_flow;
  Be16 payload_length;
  std::uint8_t next_header;
  std::uint8_t hop_limit;
  Gid source;
  Gid destination;
};
static_assert(sizeof(Ipv6Header) == grh_size);

struct Ipv4Header {
  std::uint8_t version_and_length;
  std::uint8_t type_of_service;
  Be16 total_length;
  Be16 id;
  Be16 flags_and_offset;
  std::uint8_t time_to_live;
  std::uint8_t protocol;
  Be16 checksum;
  Be32 source;
  Be32 destination;
};
static_assert(sizeof(Ipv4Header) == ipv4_header_size);

constexpr std::uint8_t next_header_bth = 0x1b;
constexpr std::uint16_t dont_fragment = 0x4000;

Be32 ipv4_of(const Gid& gid) { return load<Be32>(bytes_in(gid).data() + 12); }

std::uint16_t checksum_of(ByteView header) {
  std::uint32_t sum = 0;
  for (std::size_t i = 0; i < header.size(); i += 2) sum += load<Be16>(&header[i]).get();
  while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
  return static_cast<std::uint16_t>(~sum);
}

}  // namespace

Grh make_grh(const GidEntry& source, const GlobalRoute& route, std::uint32_t transport_size) {
  Grh grh{};
  const bool udp = source.type == GidType::roce_v2;
  const std::uint32_t payload_size = transport_size + (udp ? udp_header_size : 0);
  if (udp && source.gid.ipv4()) {
    Ipv4Header header{.version_and_length = 0x45,
                      .type_of_service = route.traffic_class,
                      .total_length = static_cast<std::uint16_t>(ipv4_header_size + payload_size),
                      .flags_and_offset = dont_fragment,
                      .time_to_live = route.hop_limit,
                      .protocol = IPPROTO_UDP,
                      .source = ipv4_of(source.gid),
                      .destination = ipv4_of(route.destination)};
    header.checksum = checksum_of(bytes_in(header));
    store(&grh[grh_size - ipv4_header_size], header);
    return grh;
  }
  store(grh.data(),
        Ipv6Header{.version_class_flow = 6U << 28 | std::uint32_t{route.traffic_class} << 20 |
                                         (route.flow_label & 0xfffff),
                   .payload_length = static_cast<std::uint16_t>(payload_size),
                   .next_header = udp ? std::uint8_t{IPPROTO_UDP} : next_header_bth,
                   .hop_limit = route.hop_limit,
                   .source = source.gid,
                   .destination = route.destination});
  return grh;
}

}  // namespace softhca::wire
