#include "wire/headers.hpp"

#include <netinet/in.h>

#include "base/bytes.hpp"
#include "wire/formats.hpp"

namespace softhca::wire {
namespace {

constexpr std::uint8_t next_header_bth = 0x1b;
constexpr std::uint16_t dont_fragment = 0x4000;

Be32 ipv4_of(const Gid& gid) { return load<Be32>(bytes_in(gid).data() + 12); }

Gid gid_of(Be32 ipv4) { return std::bit_cast<Gid>(std::array<Be32, 4>{0, 0, 0xffff, ipv4}); }

std::uint16_t checksum_of(ByteView header) {
  std::uint32_t sum = 0;
  for (std::size_t i = 0; i < header.size(); i += 2) sum += load<Be16>(&header[i]).get();
  while (sum > 0xffff) sum = (sum & 0xffff) + (sum >> 16);
  return static_cast<std::uint16_t>(~sum);
}

}  // namespace

Grh make_grh(const GidEntry& source, const GlobalRoute& route, std::uint32_t transport_size,
             std::uint16_t ipv4_id) {
  Grh grh{};
  const bool udp = source.type == GidType::roce_v2;
  const std::uint32_t payload_size = transport_size + (udp ? udp_header_size : 0);
  if (udp && source.gid.ipv4()) {
    Ipv4Header header{.version_and_length = 0x45,
                      .type_of_service = route.traffic_class,
                      .total_length = static_cast<std::uint16_t>(ipv4_header_size + payload_size),
                      .id = ipv4_id,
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

std::optional<GrhFields> parse_grh(const Grh& grh, LinkLayer link_layer) {
  const bool ethernet = link_layer == LinkLayer::ethernet;
  if (const auto header = load<Ipv6Header>(grh.data());
      header.version_class_flow.get() >> 28 == 6) {
    const bool udp = ethernet && header.next_header == IPPROTO_UDP;
    if (!udp && header.next_header != next_header_bth) return std::nullopt;
    const GidType plain = ethernet ? GidType::roce_v1 : GidType::infiniband;
    const std::uint32_t word = header.version_class_flow.get();
    return GrhFields{header.source,
                     udp ? GidType::roce_v2 : plain,
                     {.destination = header.destination,
                      .flow_label = word & 0xfffff,
                      .hop_limit = header.hop_limit,
                      .traffic_class = static_cast<std::uint8_t>(word >> 20)}};
  }
  const auto header = load<Ipv4Header>(&grh[grh_size - ipv4_header_size]);
  if (!ethernet || header.version_and_length != 0x45 || header.protocol != IPPROTO_UDP) {
    return std::nullopt;
  }
  return GrhFields{gid_of(header.source),
                   GidType::roce_v2,
                   {.destination = gid_of(header.destination),
                    .hop_limit = header.time_to_live,
                    .traffic_class = header.type_of_service}};
}

}  // namespace softhca::wire
