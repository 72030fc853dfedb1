// What traffic and errors add to a port's counters.
#pragma once

#include "adapter/records.hpp"
#include "wire/headers.hpp"

namespace softhca::queues {

/// Packets and their bytes on the link, from the first header to the ICRC.
struct Volume {
  std::uint32_t packets;
  std::uint64_t bytes;
};

inline Volume volume_of(const transport::Burst& burst, QpType type, const adapter::Route& route) {
  const transport::OpcodeTraits& kind = transport::traits(burst.opcode);
  std::uint32_t each = route.overhead;
  if (type == QpType::xrc_initiator) each += wire::xrceth_size;
  if (is_datagram(type)) each += wire::deth_size;
  std::uint32_t once = 0;
  if (type == QpType::srd) {
    each += wire::rdeth_size + (kind.sends ? 0 : wire::reth_size);
  } else if (!kind.sends && burst.first) {
    once += transport::is_atomic(burst.opcode) ? wire::atomic_eth_size : wire::reth_size;
  }
  if (burst.opcode == Opcode::flush) once += wire::feth_size;
  if (burst.opcode == Opcode::atomic_write) once += sizeof burst.atomic.swap_or_add;
  if (kind.consumes_receive && burst.opcode != Opcode::send) once += wire::immediate_size;
  return {burst.packets,
          std::uint64_t{burst.packets} * each + once + wire::padded(burst.payload.length)};
}

inline Volume volume_of(const transport::Answer& answer, const adapter::Route& route) {
  // Only the first and the last packet of a response acknowledge.
  std::uint32_t extra = wire::aeth_size * std::min(answer.packets, 2U);
  if (answer.kind == transport::Answer::Kind::atomic_data) extra += wire::atomic_ack_eth_size;
  return {answer.packets, std::uint64_t{answer.packets} * route.overhead + extra +
                              wire::padded(answer.payload.length)};
}

/// Each packet of an SRD answer is complete in itself.
inline Volume srd_volume_of(const transport::Answer& answer, const adapter::Route& route) {
  const std::uint32_t each = route.overhead + wire::rdeth_size + wire::aeth_size;
  return {answer.packets,
          std::uint64_t{answer.packets} * each + wire::padded(answer.payload.length)};
}

using PortTraffic = std::array<adapter::Traffic, adapter::max_ports>;

inline adapter::Traffic& traffic_of(PortTraffic& traffic, PortNumber port) {
  return traffic[(port - 1U) % traffic.size()];
}

inline void count_sent(adapter::Traffic& traffic, Volume volume) {
  traffic.sent_packets += volume.packets;
  traffic.sent_bytes += volume.bytes;
}
inline void count_sent(PortTraffic& traffic, PortNumber port, Volume volume) {
  count_sent(traffic_of(traffic, port), volume);
}

inline void count_received(adapter::Traffic& traffic, Volume volume) {
  traffic.received_packets += volume.packets;
  traffic.received_bytes += volume.bytes;
}
inline void count_received(PortTraffic& traffic, PortNumber port, Volume volume) {
  count_received(traffic_of(traffic, port), volume);
}

inline void count_nak(adapter::PortRecord& port, transport::Answer::Kind heard) {
  if (heard == transport::Answer::Kind::receiver_not_ready) port.count(adapter::Count::sq_rnr);
  if (heard == transport::Answer::Kind::sequence_error) {
    port.count(adapter::Count::sq_out_of_sequence);
  }
}
void count_send_error(adapter::PortRecord& port, Status status);
/// `nak` is what the responder answered, if anything.
void count_refusal(adapter::PortRecord& port, QpType type, const Reason& reason,
                   transport::Answer::Kind nak);

}  // namespace softhca::queues
