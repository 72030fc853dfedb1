// A packet as a link carries it: inside InfiniBand's routing headers, or inside Ethernet with a GRH
// (RoCE v1) or with IP and UDP (RoCE v2).
#pragma once

#include "wire/icrc.hpp"

namespace softhca::wire {

/// The first of the ports that RoCE v2 senders use.
inline constexpr std::uint16_t usual_udp_source_port = 0xc000;

/// All that comes before the BTH.
struct Envelope {
  LinkLayer link_layer = LinkLayer::infiniband;
  /// On Ethernet it is the VLAN tag's priority.
  std::uint8_t service_level = 0;
  std::uint8_t virtual_lane = 0;
  Lid destination_lid{};
  Lid source_lid{};
  Mac destination_mac{};
  /// Its type chooses between a GRH, and IP with UDP.
  GidEntry source;
  /// Ethernet needs one. Its `source_gid_index` is not on the wire.
  std::optional<GlobalRoute> global;
  std::uint16_t udp_source_port = usual_udp_source_port;
  std::uint16_t ipv4_id = 0;

  bool operator==(const Envelope&) const = default;
};

/// Ethernet with a VLAN tag, IPv6 and UDP.
inline constexpr std::uint32_t max_envelope_size =
    ethernet_header_size + vlan_tag_size + grh_size + udp_header_size;
inline constexpr std::uint32_t max_frame_size = max_envelope_size + max_packet_size;

/// Writes the envelope of a packet of `packet_size` bytes, and returns the bytes written.
std::uint32_t encode_envelope(const Envelope& envelope, std::uint32_t packet_size, std::byte* to);
/// The same just before `packet`, where there must be room. Returns the whole frame.
std::span<std::byte> wrap_in_place(const Envelope& envelope, std::span<std::byte> packet);
/// Takes an envelope off the front of `bytes`. It checks no length field.
Decoded<Envelope> take_envelope(ByteView& bytes, LinkLayer link_layer);

/// The ICRC of packets of that size in that envelope.
Icrc icrc_under(const Envelope& envelope, std::uint32_t packet_size);

struct Frame {
  Envelope envelope;
  Packet packet;
  ByteView payload;
};

/// From the first header to the ICRC.
Bytes encode_frame(const Frame& frame);
/// Checks the lengths and the ICRC. What follows that, such as Ethernet's padding, is ignored.
Decoded<Frame> decode_frame(ByteView bytes, LinkLayer link_layer);

}  // namespace softhca::wire
