// What traffic and errors add to a port's counters.
#pragma once

#include "adapter/records.hpp"

namespace softhca::engine {

/// Packets and their bytes on the link, from the first header to the ICRC.
struct Volume {
  std::uint32_t packets;
  std::uint64_t bytes;
};

/// `overhead` is that of each packet.
inline Volume volume_of(Opcode opcode, bool first, std::uint32_t packets, std::uint32_t length,
                        std::uint32_t overhead) {
  const transport::OpcodeTraits& kind = transport::traits(opcode);
  std::uint32_t once = 0;
  if (!kind.sends && first)
    once += transport::is_atomic(opcode) ? wire::atomic_eth_size : wire::reth_size;
  if (kind.consumes_receive && opcode != Opcode::send) once += wire::immediate_size;
  return {packets, std::uint64_t{packets} * overhead + once + wire::padded(length)};
}

/// Of a whole plain request. The commonest opcodes are spelt out, so that their traits are
/// constants.
inline Volume plain_volume_of(Opcode opcode, std::uint32_t packets, std::uint32_t length,
                              std::uint32_t overhead) {
  if (opcode == Opcode::write) return volume_of(Opcode::write, true, packets, length, overhead);
  if (opcode == Opcode::send) return volume_of(Opcode::send, true, packets, length, overhead);
  return volume_of(opcode, true, packets, length, overhead);
}

inline Volume volume_of(const transport::Burst& burst, QpType type, const adapter::Route& route) {
  std::uint32_t overhead = route.overhead;
  if (type == QpType::xrc_initiator) overhead += wire::xrceth_size;
  if (is_datagram(type)) overhead += wire::deth_size;
  return volume_of(burst.opcode, burst.first, burst.packets, burst.payload.length, overhead);
}

inline Volume volume_of(const transport::Answer& answer, const adapter::Route& route) {
  // Only the first and the last packet of a response acknowledge.
  std::uint32_t extra = wire::aeth_size * std::min(answer.packets, 2U);
  if (answer.kind == transport::Answer::Kind::atomic_data) extra += wire::atomic_ack_eth_size;
  return {answer.packets, std::uint64_t{answer.packets} * route.overhead + extra +
                              wire::padded(answer.payload.length)};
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

inline void count_exchange(adapter::Traffic& near, adapter::Traffic& far, Volume message,
                           Volume answer) {
  count_sent(near, message);
  count_received(far, message);
  count_sent(far, answer);
  count_received(near, answer);
}

void count_send_error(adapter::PortRecord& port, Status status);
/// `nak` is what the responder answered, if anything.
void count_refusal(adapter::PortRecord& port, QpType type, const Reason& reason,
                   transport::Answer::Kind nak);

}  // namespace softhca::engine
