// What traffic and errors add to a port's counters.
#pragma once

#include "adapter/records.hpp"

namespace softhca::engine {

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
  if (!kind.sends && burst.first) {
    once += transport::is_atomic(burst.opcode) ? wire::atomic_eth_size : wire::reth_size;
  }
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

using PortTraffic = std::array<adapter::Traffic, adapter::max_ports>;

inline void count_sent(PortTraffic& traffic, PortNumber port, Volume volume) {
  adapter::Traffic& of_port = traffic[(port - 1U) % traffic.size()];
  of_port.sent_packets += volume.packets;
  of_port.sent_bytes += volume.bytes;
}

inline void count_received(PortTraffic& traffic, PortNumber port, Volume volume) {
  adapter::Traffic& of_port = traffic[(port - 1U) % traffic.size()];
  of_port.received_packets += volume.packets;
  of_port.received_bytes += volume.bytes;
}

void count_send_error(adapter::PortRecord& port, Status status);
/// `nak` is what the responder answered, if anything.
void count_refusal(adapter::PortRecord& port, QpType type, const Reason& reason,
                   transport::Answer::Kind nak);

}  // namespace softhca::engine
