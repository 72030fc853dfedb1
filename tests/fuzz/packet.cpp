// Any bytes as a frame of either link layer, and as a UDP payload.
// Sources: wire/packet.cpp wire/icrc.cpp wire/crc32.cpp wire/frame.cpp wire/headers.cpp
// Sources: wire/datagram.cpp transport/packets.cpp
#include "fuzz/fuzz.hpp"
#include "transport/packets.hpp"
#include "wire/datagram.hpp"
#include "wire/frame.hpp"

namespace softhca {
namespace {

using namespace wire;

/// What the transport makes of a packet has the same opcode and place when it is sent on.
void convert(const Packet& packet, ByteView payload) {
  const memory::Extent extent = memory::extent_of(payload.data(), payload.size());
  const transport::Addressing to{packet.service, packet.pkey, packet.destination_qp,
                                 packet.source_qp};
  Packet again;
  if (is_response(packet.operation)) {
    const transport::Answer answer = transport::answer_of(packet, extent, 1024);
    if (answer.kind == transport::Answer::Kind::none) return;
    again = transport::packet_of(answer, to);
  } else {
    again = transport::packet_of(transport::burst_of(packet, extent, 1024), to);
  }
  require(again.opcode() == packet.opcode() && again.psn == packet.psn &&
              again.payload_size == packet.payload_size && again.address == packet.address,
          "a packet survives the transport's types");
}

/// The fuzzer cannot guess an ICRC, so what it has found is sealed for it.
void reencode(const Envelope& envelope, ByteView bytes) {
  const auto packet = decode_packet(bytes);
  if (!packet) return;
  require(packet_size(*packet) == bytes.size(), "a packet takes all its bytes");
  const Frame frame{envelope, *packet, payload_in(bytes, *packet)};
  convert(frame.packet, frame.payload);

  const Bytes encoded = encode_frame(frame);
  const auto again = decode_frame(encoded, envelope.link_layer);
  require(again && again->envelope == envelope && again->packet == *packet &&
              std::ranges::equal(again->payload, frame.payload),
          "a frame decodes to what was encoded");
  if (envelope.source.type != GidType::roce_v2) return;
  const Icrc icrc =
      Icrc::over_udp(envelope.source.gid, envelope.global->destination, envelope.udp_source_port);
  require(icrc.recover_id(ByteView(encoded).last(bytes.size())) == envelope.ipv4_id,
          "a receiver finds the IPv4 ID");
}

}  // namespace

void fuzz(ByteView input) {
  for (const LinkLayer link_layer : {LinkLayer::infiniband, LinkLayer::ethernet}) {
    (void)decode_frame(input, link_layer);
    (void)unpack_datagram(input, link_layer);
    ByteView rest = input;
    if (const auto envelope = take_envelope(rest, link_layer)) reencode(*envelope, rest);
  }
  reencode({}, input);
  const Gid ipv4{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1}};
  (void)Icrc::over_udp(ipv4, ipv4, usual_udp_source_port).recover_id(input);
}

}  // namespace softhca
