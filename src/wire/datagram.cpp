#include "wire/datagram.hpp"

#include <net/ethernet.h>

#include "wire/formats.hpp"

namespace softhca::wire {
namespace {

constexpr std::uint32_t low_24_bits = 0xffffff;
constexpr std::uint16_t vlan_id_mask = 0xfff;
constexpr unsigned priority_shift = 13;
/// The first of the ports that RoCE v2 senders use.
constexpr std::uint16_t udp_source_port = 0xc000;

bool over_udp(const GidEntry& source) { return source.type == GidType::roce_v2; }
bool over_ipv4(const GidEntry& source) { return over_udp(source) && source.gid.ipv4(); }

std::uint16_t ether_type_of(const GidEntry& source) {
  if (!over_udp(source)) return EthernetHeader::roce_v1;
  return over_ipv4(source) ? ETHERTYPE_IP : ETHERTYPE_IPV6;
}

void pack_lrh(const DatagramHeaders& headers, std::uint32_t transport_size, PackedHeaders& packed) {
  const std::uint32_t size = lrh_size + (headers.global ? grh_size : 0) + transport_size;
  packed.append(bytes_in(
      Lrh{.lane_and_version = static_cast<std::uint8_t>(headers.virtual_lane << 4),
          .level_and_next = static_cast<std::uint8_t>(
              headers.service_level << 4 | (headers.global ? Lrh::next_is_grh : Lrh::next_is_bth)),
          .destination = raw(headers.destination_lid),
          .length_in_words = static_cast<std::uint16_t>(size / 4),
          .source = raw(headers.source_lid)}));
}

void pack_ethernet(const DatagramHeaders& headers, PackedHeaders& packed) {
  const GidEntry& source = headers.source;
  const bool tagged = source.vlan != no_vlan;
  packed.append(
      bytes_in(EthernetHeader{headers.destination_mac, source.mac,
                              tagged ? std::uint16_t{ETHERTYPE_VLAN} : ether_type_of(source)}));
  if (!tagged) return;
  const auto tag = static_cast<std::uint16_t>(headers.service_level << priority_shift |
                                              (source.vlan & vlan_id_mask));
  packed.append(bytes_in(VlanTag{tag, ether_type_of(source)}));
}

template <class Header>
bool take(ByteView& rest, Header& header) {
  if (rest.size() < sizeof header) return false;
  header = load<Header>(rest.data());
  rest = rest.subspan(sizeof header);
  return true;
}

bool take_route(ByteView& rest, bool ipv4, DatagramHeaders& headers) {
  const std::size_t size = ipv4 ? ipv4_header_size : grh_size;
  if (rest.size() < size) return false;
  Grh grh{};
  std::ranges::copy(rest.first(size), grh.end() - size);
  rest = rest.subspan(size);
  const std::optional<GrhFields> fields = parse_grh(grh, headers.link_layer);
  if (!fields) return false;
  headers.source.gid = fields->source;
  headers.source.type = fields->type;
  headers.global = fields->route;
  UdpHeader udp;
  return !over_udp(headers.source) ||
         (take(rest, udp) && udp.destination_port.get() == UdpHeader::roce_v2_port);
}

bool take_infiniband(ByteView& rest, DatagramHeaders& headers) {
  Lrh lrh;
  if (!take(rest, lrh)) return false;
  headers.virtual_lane = lrh.lane_and_version >> 4;
  headers.service_level = lrh.level_and_next >> 4;
  headers.destination_lid = Lid{lrh.destination.get()};
  headers.source_lid = Lid{lrh.source.get()};
  const int next = lrh.level_and_next & 3;
  return next == Lrh::next_is_bth || (next == Lrh::next_is_grh && take_route(rest, false, headers));
}

bool take_ethernet(ByteView& rest, DatagramHeaders& headers) {
  EthernetHeader ethernet;
  if (!take(rest, ethernet)) return false;
  headers.destination_mac = ethernet.destination;
  headers.source.mac = ethernet.source;
  std::uint16_t type = ethernet.type.get();
  if (type == ETHERTYPE_VLAN) {
    VlanTag tag;
    if (!take(rest, tag)) return false;
    headers.service_level = static_cast<std::uint8_t>(tag.priority_and_id.get() >> priority_shift);
    headers.source.vlan = tag.priority_and_id.get() & vlan_id_mask;
    type = tag.type.get();
  }
  return take_route(rest, type == ETHERTYPE_IP, headers) && type == ether_type_of(headers.source);
}

}  // namespace

bool PackedHeaders::append(ByteView more) {
  if (more.size() > bytes.size() - size) return false;
  std::ranges::copy(more, bytes.begin() + size);
  size += static_cast<std::uint32_t>(more.size());
  return true;
}

PackedHeaders pack(const DatagramHeaders& headers, std::uint32_t payload_size) {
  const std::uint32_t transport_size = bth_size + deth_size +
                                       (headers.immediate ? immediate_size : 0) +
                                       padded(payload_size) + icrc_size;
  PackedHeaders packed{};
  if (headers.link_layer == LinkLayer::infiniband) {
    pack_lrh(headers, transport_size, packed);
  } else {
    pack_ethernet(headers, packed);
  }
  if (headers.global) {
    const Grh grh = make_grh(headers.source, *headers.global, transport_size);
    packed.append(ByteView(grh).last(over_ipv4(headers.source) ? ipv4_header_size : grh_size));
    if (over_udp(headers.source)) {
      packed.append(bytes_in(
          UdpHeader{.source_port = udp_source_port,
                    .destination_port = UdpHeader::roce_v2_port,
                    .length = static_cast<std::uint16_t>(udp_header_size + transport_size)}));
    }
  }
  const std::uint32_t pad = padded(payload_size) - payload_size;
  packed.append(
      bytes_in(Bth{.opcode = headers.immediate ? Bth::ud_send_with_immediate : Bth::ud_send,
                   .flags = static_cast<std::uint8_t>((headers.solicited ? Bth::solicited : 0) |
                                                      pad << Bth::pad_shift),
                   .pkey = raw(headers.pkey),
                   .destination_qp = raw(headers.destination_qp) & low_24_bits,
                   .psn = headers.psn.value()}));
  packed.append(bytes_in(Deth{raw(headers.qkey), raw(headers.source_qp) & low_24_bits}));
  if (headers.immediate) packed.append(bytes_in(Be32(*headers.immediate)));
  return packed;
}

std::optional<DatagramHeaders> unpack_datagram(ByteView bytes, LinkLayer link_layer) {
  DatagramHeaders headers{.link_layer = link_layer};
  const bool linked = link_layer == LinkLayer::infiniband ? take_infiniband(bytes, headers)
                                                          : take_ethernet(bytes, headers);
  Bth bth;
  Deth deth;
  if (!linked || !take(bytes, bth) || !take(bytes, deth)) return std::nullopt;
  if (Be32 immediate; bth.opcode == Bth::ud_send_with_immediate && take(bytes, immediate)) {
    headers.immediate = immediate.get();
  } else if (bth.opcode != Bth::ud_send) {
    return std::nullopt;
  }
  if (!bytes.empty()) return std::nullopt;
  headers.solicited = (bth.flags & Bth::solicited) != 0;
  headers.pkey = Pkey{bth.pkey.get()};
  headers.destination_qp = Qpn{bth.destination_qp.get() & low_24_bits};
  headers.psn = Psn(bth.psn.get());
  headers.qkey = Qkey{deth.qkey.get()};
  headers.source_qp = Qpn{deth.source_qp.get() & low_24_bits};
  return headers;
}

}  // namespace softhca::wire
