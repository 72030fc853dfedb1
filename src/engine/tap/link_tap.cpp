#include "engine/tap/link_tap.hpp"

#include "engine/local_link.hpp"
#include "engine/tap/work_faults.hpp"
#include "fabric/envelopes.hpp"
#include "transport/packets.hpp"

namespace softhca::engine {
namespace {

using adapter::Route;
using fabric::Tap;
using transport::Burst;

/// A long message asks for an acknowledgement this often, so that the window moves.
constexpr std::uint32_t packets_per_ack = 64;
/// Under a rate limit a sender waits while its port has this much to send.
constexpr Duration longest_backlog = std::chrono::milliseconds(2);

fabric::Place destination_of(const Route& route) {
  return route.to_port != 0 ? fabric::Place{route.to_adapter, route.to_port} : fabric::Place{};
}

}  // namespace

/// One packet on its way through.
struct LinkTap::Passage {
  Instant now;
  QpType type;
  fabric::Occasion occasion;
  wire::Packet packet;
  fabric::Fate fate;
  /// Inside `buffer`, with room for the headers before it and the ICRC after it.
  std::span<std::byte> payload;
  std::array<std::byte, fabric::ParcelBox::max_size> buffer;
};

[[gnu::noinline]] LinkTap::LinkTap(LocalLink& link)
    : link_(link), fabric_(link.engine_.site().fabric), state_(fabric::tap_state_of(fabric_)) {
  link.tap_ = this;
}

bool LinkTap::sees_packets() const { return is_tapped(fabric_, Tap::capture | Tap::packets); }

[[gnu::noinline]] bool LinkTap::prepare(Burst& burst, std::uint32_t& max_packets) {
  QpRecord& qp = link_.qp_;
  if (!may_leave(link_.engine_, link_.adapter_, qp, link_.requester_, burst)) return false;
  whole_ = !sees_packets();
  if (whole_) return true;
  // An answer or the timeout brings the sender back.
  if (burst.psn - qp.sending.state.unacknowledged_psn >= std::int32_t{window}) return false;
  max_packets = std::min(max_packets, window);
  if (burst.packets > 1) {
    burst = burst.slice(0, 1);
    burst.wants_ack = burst.psn.value() % packets_per_ack == packets_per_ack - 1;
  }
  return true;
}

/// Copies the payload, if the packet has to outlive this moment. False if it cannot be read.
bool LinkTap::stage(Passage& passage, const memory::Payload& payload) const {
  constexpr std::size_t headroom = wire::max_envelope_size + wire::max_transport_headers;
  passage.payload = {};
  if (!is_tapped(fabric_, Tap::capture) && passage.fate.held == nullptr &&
      passage.fate.duplicated == nullptr) {
    return true;
  }
  if (payload.length > passage.buffer.size() - headroom - sizeof(wire::Trailer)) return false;
  passage.payload = std::span(passage.buffer).subspan(headroom, payload.length);
  const memory::Extent copy = memory::extent_of(passage.payload.data(), payload.length);
  return memory::copy(memory::payload_of(copy), payload) == memory::Copied::yes;
}

void LinkTap::record(Passage& passage, AdapterState& from, const Address& address,
                     const Route& route) const {
  if (passage.payload.data() == nullptr || !is_tapped(fabric_, Tap::capture)) return;
  std::span frame = passage.payload;
  std::span packet = frame;
  if (passage.type != QpType::raw_packet) {
    const wire::Envelope envelope =
        fabric::envelope_of(fabric_, from, passage.type, address, route);
    const std::uint32_t size = wire::packet_size(passage.packet);
    packet = {passage.payload.data() - wire::headers_size(passage.packet), size};
    wire::encode_headers(passage.packet, packet.data());
    wire::icrc_under(envelope, size).seal(packet, envelope.ipv4_id);
    frame = wire::wrap_in_place(envelope, packet);
  }
  if (passage.fate.corrupted != nullptr) flip_bit(packet, passage.fate.chance);
  record_frame(link_.engine_, passage.occasion, passage.fate, passage.now, frame);
}

/// A duplicate always goes by way of the owner. Without room there it is lost, like any packet that
/// meets a full queue.
template <class Held>
void LinkTap::hold_up(const Passage& passage, ParcelKind kind, const Held& held) const {
  for (const fabric::Rule* cause : {passage.fate.held, passage.fate.duplicated}) {
    if (cause == nullptr) continue;
    post_parcel(link_.engine_, kind, passage.now + passage.fate.hold, bytes_in(held),
                passage.payload);
  }
}

/// A corrupted packet gets as far as the next port's check of the CRC.
bool LinkTap::is_lost(const Passage& passage) {
  const fabric::Fate& fate = passage.fate;
  const fabric::Rule* cause = fate.lost != nullptr ? fate.lost : fate.corrupted;
  if (cause == nullptr) return false;
  if (const fabric::Place peer = passage.occasion.peer; fate.lost == nullptr && peer.port != 0) {
    fabric_.adapters()[peer.adapter].port(peer.port).count(adapter::Count::receive_errors);
  }
  link_.qp_.sending.last_drop = cause->reason();
  link_.engine_.report_drop(link_.adapter_, link_.qp_, {}, cause->reason());
  return true;
}

[[gnu::noinline]] bool LinkTap::lets_pass(const Burst& burst, const Route& route, Volume volume) {
  QpRecord& qp = link_.qp_;
  if (held_ != nullptr || whole_) return true;
  const bool judged_before = std::exchange(qp.sending.tapped.packet_judged, false);
  if (judged_before || (!route.reachable && !link_.adapter_.port(route.from_port).up)) return true;

  const transport::Parameters& parameters = qp.connection.parameters;
  const transport::DatagramTarget target =
      is_datagram(parameters.type) ? link_.requester_.target()
                                   : transport::DatagramTarget{qp.path().address, qp.destination};
  Passage passage;
  passage.now = link_.engine_.surroundings().now();
  passage.type = parameters.type;
  passage.occasion = {.tap = Tap::packets,
                      .place = place_of(link_.adapter_, route.from_port),
                      .peer = destination_of(route),
                      .qp = raw(parameters.number),
                      .type = fabric::class_of(parameters.type),
                      .opcode = fabric::class_of(burst.opcode)};
  if (state_.faults.backlog(passage.occasion, passage.now) > longest_backlog) {
    link_.requester_.postpone();
    return false;
  }
  passage.fate = state_.faults.judge(passage.occasion, static_cast<std::uint32_t>(volume.bytes),
                                     passage.now, fabric_.state().seed);
  if (!stage(passage, burst.payload)) {
    return link_.report(burst, transport::Outcome::bad_source, route, volume);
  }
  HeldRequest held{
      name_of(link_.adapter_, qp), parameters, qp.path(), qp.destination, burst, target};
  // On a slow link the timeout must not have to cover many packets.
  held.burst.wants_ack |= passage.fate.held != nullptr;
  if (parameters.type != QpType::raw_packet) {
    passage.packet = transport::packet_of(
        held.burst, {transport::service_of(parameters.type), target.pkey.value_or(route.pkey),
                     target.qp, parameters.number});
  }
  record(passage, link_.adapter_, target.address, route);
  if (!is_lost(passage)) {
    hold_up(passage, ParcelKind::request, held);
    if (passage.fate.held == nullptr) return true;
  }
  link_.report(burst, transport::Outcome::accepted, route, volume);
  return false;
}

[[gnu::noinline]] bool LinkTap::note(transport::Outcome outcome) {
  busy_ = outcome == transport::Outcome::busy;
  if (held_ != nullptr) return false;
  link_.qp_.sending.tapped.packet_judged = busy_ && !whole_;
  return true;
}

const transport::DatagramTarget& LinkTap::target() const {
  return held_ != nullptr ? held_->target : link_.requester_.target();
}

[[gnu::noinline]] bool LinkTap::is_cut_off(const fabric::Recipient& recipient) {
  return state_.faults.partition_between(place_of(link_.adapter_, link_.qp_.port()),
                                         place_of(*recipient.adapter, recipient.port),
                                         link_.engine_.surroundings().now()) != nullptr;
}

[[gnu::noinline]] void LinkTap::note_responder(const AdapterState& there, const QpRecord& peer) {
  responder_adapter_ = there.index;
  responder_ = peer.connection.parameters.number;
  way_back_ = peer.path().address;
}

[[gnu::noinline]] void LinkTap::carry_back(const transport::Answer& answer, const Route& back,
                                           Qpn addressee, bool cut_short) {
  const QpName requester = name_of(link_.adapter_, link_.qp_);
  if (whole_) return hear({requester, answer, back, addressee, cut_short});
  if (!fabric_.adapters()[responder_adapter_].port(back.from_port).up) return;
  for (std::uint32_t i = 0; i < answer.packets; ++i) {
    carry_back_one(
        {requester, answer.slice(i, 1), back, addressee, cut_short && i + 1 == answer.packets});
  }
}

void LinkTap::carry_back_one(const HeldAnswer& answer) {
  AdapterState& there = fabric_.adapters()[responder_adapter_];
  Passage passage;
  passage.now = link_.engine_.surroundings().now();
  passage.type = link_.type();
  passage.packet = transport::packet_of(
      answer.answer, {transport::service_of(passage.type), answer.back.pkey, answer.addressee});
  passage.occasion = {.tap = Tap::packets,
                      .place = place_of(there, answer.back.from_port),
                      .peer = destination_of(answer.back),
                      .qp = raw(responder_),
                      .type = fabric::class_of(passage.type),
                      .opcode = fabric::class_of(passage.packet)};
  const auto size = static_cast<std::uint32_t>(volume_of(answer.answer, answer.back).bytes);
  passage.fate = state_.faults.judge(passage.occasion, size, passage.now, fabric_.state().seed);
  // The completer knows what to make of read data that cannot be read.
  if (!stage(passage, answer.answer.payload)) return hear(answer);
  record(passage, there, way_back_, answer.back);
  if (is_lost(passage)) return;
  hold_up(passage, ParcelKind::answer, answer);
  if (passage.fate.held == nullptr) hear(answer);
}

void LinkTap::hear(const HeldAnswer& answer) {
  const Psn& unacknowledged = link_.qp_.sending.state.unacknowledged_psn;
  const Psn before = unacknowledged;
  link_.hear(answer.answer, answer.back, answer.addressee);
  // A duplicate must not ask again.
  if (answer.cut_short && unacknowledged != before) link_.requester_.resume_read();
}

bool LinkTap::release(const HeldRequest& held, ByteView payload) {
  const memory::Extent bytes = memory::extent_of(payload.data(), payload.size());
  Burst burst = held.burst;
  burst.payload = memory::payload_of(bytes);
  held_ = &held;
  link_.carry(burst, window);
  return !busy_;
}

void LinkTap::release(const HeldAnswer& held, ByteView payload) {
  const memory::Extent bytes = memory::extent_of(payload.data(), payload.size());
  HeldAnswer answer = held;
  answer.answer.payload = memory::payload_of(bytes);
  hear(answer);
}

}  // namespace softhca::engine
