#include "wire/datagram.hpp"

#include "wire/frame.hpp"

namespace softhca::wire {

bool PackedHeaders::append(ByteView more) {
  if (more.size() > bytes.size() - size) return false;
  std::ranges::copy(more, bytes.begin() + size);
  size += static_cast<std::uint32_t>(more.size());
  return true;
}

PackedHeaders pack(const DatagramHeaders& headers, std::uint32_t payload_size) {
  const Envelope envelope{headers.link_layer,      headers.service_level, headers.virtual_lane,
                          headers.destination_lid, headers.source_lid,    headers.destination_mac,
                          headers.source,          headers.global};
  const Packet packet{
      .service = Service::ud,
      .operation = headers.immediate ? Operation::send_only_with_immediate : Operation::send_only,
      .solicited = headers.solicited,
      .pkey = headers.pkey,
      .destination_qp = headers.destination_qp,
      .psn = headers.psn,
      .qkey = headers.qkey,
      .source_qp = headers.source_qp,
      .immediate = headers.immediate.value_or(0),
      .payload_size = payload_size};
  PackedHeaders packed{};
  packed.size = encode_envelope(envelope, packet_size(packet), packed.bytes.data());
  packed.size += encode_headers(packet, &packed.bytes[packed.size]);
  return packed;
}

std::optional<DatagramHeaders> unpack_datagram(ByteView bytes, LinkLayer link_layer) {
  const auto envelope = take_envelope(bytes, link_layer);
  if (!envelope || bytes.size() > max_transport_headers) return std::nullopt;
  // A word of zeros stands for the payload and its pad.
  std::array<std::byte, max_transport_headers + 4 + icrc_size> whole{};
  std::ranges::copy(bytes, whole.begin());
  const auto packet = decode_packet({whole.data(), bytes.size() + 4 + icrc_size});
  if (!packet || packet->service != Service::ud || headers_size(*packet) != bytes.size()) {
    return std::nullopt;
  }
  DatagramHeaders headers{link_layer,
                          envelope->service_level,
                          envelope->virtual_lane,
                          envelope->destination_lid,
                          envelope->source_lid,
                          envelope->destination_mac,
                          envelope->source,
                          envelope->global,
                          packet->solicited,
                          packet->pkey,
                          packet->destination_qp,
                          packet->psn,
                          packet->qkey,
                          packet->source_qp};
  if (packet->operation == Operation::send_only_with_immediate) {
    headers.immediate = packet->immediate;
  }
  return headers;
}

}  // namespace softhca::wire
