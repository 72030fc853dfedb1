// Bursts and answers of one packet, to and from the headers that they have on a wire.
#pragma once

#include "transport/burst.hpp"
#include "wire/packet.hpp"

namespace softhca::transport {

constexpr wire::Service service_of(QpType type) {
  // The form of DC's own packets is not public.
  if (type == QpType::rc || is_dc(type)) return wire::Service::rc;
  if (type == QpType::srd) return wire::Service::rd;
  if (type == QpType::uc) return wire::Service::uc;
  return is_reliable(type) ? wire::Service::xrc : wire::Service::ud;
}

/// What a packet's headers say beyond the burst or answer.
struct Addressing {
  wire::Service service;
  Pkey pkey;
  Qpn destination_qp;
  /// Only datagrams carry it.
  Qpn source_qp;
};

/// `burst` and `answer` are of one packet: see their `slice`. The payload stays where it is.
wire::Packet packet_of(const Burst& burst, const Addressing& addressing);
wire::Packet packet_of(const Answer& answer, const Addressing& addressing);

/// `packet` is a request. `payload` must outlive the burst. `mtu` is the receiver's own, which is
/// taken for the sender's unless the packet's size shows another.
Burst burst_of(const wire::Packet& packet, const memory::Extent& payload, std::uint32_t mtu);
/// The same for a response. Its kind is `none` if the syndrome is reserved or misplaced.
Answer answer_of(const wire::Packet& packet, const memory::Extent& payload, std::uint32_t mtu);

}  // namespace softhca::transport
