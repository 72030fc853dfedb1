// The link and network headers of each kind of port.
#include "wire/frame.hpp"

#include <net/ethernet.h>

#include "wire/formats.hpp"

namespace softhca::wire {
namespace {

constexpr std::uint16_t vlan_id_mask = 0xfff;
constexpr unsigned priority_shift = 13;
constexpr std::uint16_t lrh_length_mask = 0x7ff;

bool over_udp(const Envelope& envelope) { return envelope.source.type == GidType::roce_v2; }

std::uint16_t ether_type_of(const Envelope& envelope) {
  if (!over_udp(envelope)) return EthernetHeader::roce_v1;
  return envelope.source.gid.ipv4() ? ETHERTYPE_IP : ETHERTYPE_IPV6;
}

Icrc::After last_header_of(const Envelope& envelope) {
  if (!envelope.global) return Icrc::After::lrh;
  if (!over_udp(envelope)) return Icrc::After::grh;
  return envelope.source.gid.ipv4() ? Icrc::After::ipv4 : Icrc::After::ipv6;
}

/// The end of an envelope, which the ICRC covers.
ByteView network_headers(Icrc::After kind, ByteView envelope) {
  constexpr std::array<std::uint32_t, 4> sizes{
      lrh_size, grh_size, ipv4_header_size + udp_header_size, grh_size + udp_header_size};
  return envelope.last(sizes[raw(kind)]);
}

/// What the network headers say follows them; negative if they contradict each other.
std::int64_t announced_size(Icrc::After kind, ByteView network) {
  if (kind == Icrc::After::lrh) {
    const unsigned words = load<Lrh>(network.data()).length_in_words.get() & lrh_length_mask;
    return std::int64_t{words} * 4 - lrh_size;
  }
  const std::int64_t after_header =
      kind == Icrc::After::ipv4
          ? std::int64_t{load<Ipv4Header>(network.data()).total_length.get()} - ipv4_header_size
          : load<Ipv6Header>(network.data()).payload_length.get();
  if (kind == Icrc::After::grh) return after_header;
  const auto udp = load<UdpHeader>(network.last(udp_header_size).data());
  return udp.length.get() == after_header ? after_header - udp_header_size : -1;
}

void put(std::byte*& to, ByteView bytes) { to = std::ranges::copy(bytes, to).out; }

void put_lrh(std::byte*& to, const Envelope& envelope, std::uint32_t packet_size) {
  const std::uint32_t size = lrh_size + (envelope.global ? grh_size : 0) + packet_size;
  const std::uint8_t next = envelope.global ? Lrh::next_is_grh : Lrh::next_is_bth;
  put(to,
      bytes_in(Lrh{.lane_and_version = static_cast<std::uint8_t>(envelope.virtual_lane << 4),
                   .level_and_next = static_cast<std::uint8_t>(envelope.service_level << 4 | next),
                   .destination = raw(envelope.destination_lid),
                   .length_in_words = static_cast<std::uint16_t>(size / 4),
                   .source = raw(envelope.source_lid)}));
}

void put_ethernet(std::byte*& to, const Envelope& envelope) {
  const GidEntry& source = envelope.source;
  const bool tagged = source.vlan != no_vlan;
  const std::uint16_t type = ether_type_of(envelope);
  put(to, bytes_in(EthernetHeader{envelope.destination_mac, source.mac,
                                  tagged ? std::uint16_t{ETHERTYPE_VLAN} : type}));
  if (!tagged) return;
  const auto tag = static_cast<std::uint16_t>(envelope.service_level << priority_shift |
                                              (source.vlan & vlan_id_mask));
  put(to, bytes_in(VlanTag{tag, type}));
}

template <class Header>
Decoded<Header> take(ByteView& rest) {
  if (rest.size() < sizeof(Header)) return tl::unexpected(Defect::truncated);
  const auto header = load<Header>(rest.data());
  rest = rest.subspan(sizeof header);
  return header;
}

Decoded<Envelope> take_route(ByteView& rest, bool ipv4, Envelope envelope) {
  const std::size_t size = ipv4 ? ipv4_header_size : grh_size;
  if (rest.size() < size) return tl::unexpected(Defect::truncated);
  Grh grh{};
  std::ranges::copy(rest.first(size), grh.end() - size);
  if (ipv4) envelope.ipv4_id = load<Ipv4Header>(rest.data()).id.get();
  rest = rest.subspan(size);
  const std::optional<GrhFields> fields = parse_grh(grh, envelope.link_layer);
  // `parse_grh` would find an IPv4 header in the addresses of a header that is not version 6.
  if (!fields || (fields->type == GidType::roce_v2 && fields->source.ipv4() != ipv4)) {
    return tl::unexpected(Defect::foreign);
  }
  envelope.source.gid = fields->source;
  envelope.source.type = fields->type;
  envelope.global = fields->route;
  if (!over_udp(envelope)) return envelope;
  return take<UdpHeader>(rest).and_then([&](const UdpHeader& udp) -> Decoded<Envelope> {
    if (udp.destination_port.get() != UdpHeader::roce_v2_port) {
      return tl::unexpected(Defect::foreign);
    }
    envelope.udp_source_port = udp.source_port.get();
    return envelope;
  });
}

Decoded<Envelope> take_infiniband(ByteView& rest) {
  const auto lrh = take<Lrh>(rest);
  if (!lrh) return tl::unexpected(lrh.error());
  const Envelope envelope{.link_layer = LinkLayer::infiniband,
                          .service_level = static_cast<std::uint8_t>(lrh->level_and_next >> 4),
                          .virtual_lane = static_cast<std::uint8_t>(lrh->lane_and_version >> 4),
                          .destination_lid = Lid{lrh->destination.get()},
                          .source_lid = Lid{lrh->source.get()}};
  switch (lrh->level_and_next & 3) {
    case Lrh::next_is_bth: return envelope;
    case Lrh::next_is_grh: return take_route(rest, false, envelope);
    default: return tl::unexpected(Defect::foreign);
  }
}

Decoded<Envelope> take_ethernet(ByteView& rest) {
  const auto ethernet = take<EthernetHeader>(rest);
  if (!ethernet) return tl::unexpected(ethernet.error());
  Envelope envelope{.link_layer = LinkLayer::ethernet,
                    .destination_mac = ethernet->destination,
                    .source = {.mac = ethernet->source}};
  std::uint16_t type = ethernet->type.get();
  if (type == ETHERTYPE_VLAN) {
    const auto tag = take<VlanTag>(rest);
    if (!tag) return tl::unexpected(tag.error());
    envelope.service_level =
        static_cast<std::uint8_t>(tag->priority_and_id.get() >> priority_shift);
    envelope.source.vlan = tag->priority_and_id.get() & vlan_id_mask;
    type = tag->type.get();
  }
  const auto routed = take_route(rest, type == ETHERTYPE_IP, envelope);
  if (routed && type != ether_type_of(*routed)) return tl::unexpected(Defect::foreign);
  return routed;
}

}  // namespace

std::uint32_t encode_envelope(const Envelope& envelope, std::uint32_t packet_size, std::byte* to) {
  std::byte* at = to;
  if (envelope.link_layer == LinkLayer::infiniband) {
    put_lrh(at, envelope, packet_size);
  } else {
    put_ethernet(at, envelope);
  }
  const Icrc::After last = last_header_of(envelope);
  if (last != Icrc::After::lrh) {
    const Grh grh = make_grh(envelope.source, *envelope.global, packet_size, envelope.ipv4_id);
    put(at, ByteView(grh).last(last == Icrc::After::ipv4 ? ipv4_header_size : grh_size));
  }
  if (last >= Icrc::After::ipv4) {
    put(at, bytes_in(UdpHeader{envelope.udp_source_port, UdpHeader::roce_v2_port,
                               static_cast<std::uint16_t>(udp_header_size + packet_size), 0}));
  }
  return static_cast<std::uint32_t>(at - to);
}

std::span<std::byte> wrap_in_place(const Envelope& envelope, std::span<std::byte> packet) {
  std::array<std::byte, max_envelope_size> bytes;
  const std::uint32_t size =
      encode_envelope(envelope, static_cast<std::uint32_t>(packet.size()), bytes.data());
  std::copy_n(bytes.data(), size, packet.data() - size);
  return {packet.data() - size, size + packet.size()};
}

Decoded<Envelope> take_envelope(ByteView& bytes, LinkLayer link_layer) {
  return link_layer == LinkLayer::infiniband ? take_infiniband(bytes) : take_ethernet(bytes);
}

Icrc icrc_under(const Envelope& envelope, std::uint32_t packet_size) {
  std::array<std::byte, max_envelope_size> bytes;
  const std::uint32_t size = encode_envelope(envelope, packet_size, bytes.data());
  const Icrc::After last = last_header_of(envelope);
  return Icrc::after(last, network_headers(last, {bytes.data(), size}));
}

Bytes encode_frame(const Frame& frame) {
  const std::uint32_t size = packet_size(frame.packet);
  Bytes bytes(max_envelope_size + size);
  bytes.resize(encode_envelope(frame.envelope, size, bytes.data()) + size);
  const std::span packet = std::span(bytes).last(size);
  std::ranges::copy(frame.payload, packet.data() + encode_headers(frame.packet, packet.data()));
  icrc_under(frame.envelope, size).seal(packet, frame.envelope.ipv4_id);
  return bytes;
}

Decoded<Frame> decode_frame(ByteView bytes, LinkLayer link_layer) {
  ByteView rest = bytes;
  const auto envelope = take_envelope(rest, link_layer);
  if (!envelope) return tl::unexpected(envelope.error());
  const Icrc::After last = last_header_of(*envelope);
  const ByteView network = network_headers(last, bytes.first(bytes.size() - rest.size()));
  const std::int64_t size = announced_size(last, network);
  if (size < 0) return tl::unexpected(Defect::bad_length);
  if (size > std::ssize(rest)) return tl::unexpected(Defect::truncated);
  rest = rest.first(size);
  const auto packet = decode_packet(rest);
  if (!packet) return tl::unexpected(packet.error());
  if (!Icrc::after(last, network).matches(rest, envelope->ipv4_id)) {
    return tl::unexpected(Defect::bad_icrc);
  }
  return Frame{*envelope, *packet, payload_in(rest, *packet)};
}

}  // namespace softhca::wire
