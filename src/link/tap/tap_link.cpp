#include "link/tap/tap_link.hpp"

#include "fabric/envelopes.hpp"
#include "queues/faults.hpp"
#include "queues/send_queue.hpp"
#include "transport/packets.hpp"

namespace softhca::link {
namespace {

using fabric::Tap;
using queues::place_of;
using Sequence = fabric::Position::Sequence;

/// The most packets that a QP has on their way, which is also how many of a read's response come
/// for one request.
constexpr std::uint32_t window = 512;
/// A long message asks for an acknowledgement this often, so that the window moves.
constexpr std::uint32_t packets_per_ack = 64;
/// Under a rate limit a sender waits while its port has this much to send.
constexpr Duration longest_backlog = std::chrono::milliseconds(2);

fabric::Place destination_of(const Route& route) {
  return route.to_port != 0 ? fabric::Place{route.to_adapter, route.to_port} : fabric::Place{};
}

}  // namespace

/// One packet on its way through.
struct TapLink::Packet {
  Instant now;
  fabric::Occasion occasion;
  wire::Packet headers;
  fabric::Fate fate;
  /// Inside `buffer`, with room for the headers before it and the ICRC after it.
  std::span<std::byte> payload;
  std::array<std::byte, fabric::NoticeBox::max_size> buffer;
};

TapLink::TapLink(const Sender& sender, Link* remote)
    : LocalLink(sender, remote),
      fabric_(environment_.fabric()),
      state_(fabric::tap_state_of(fabric_)),
      pacer_(environment_) {
  max_packets_ = std::min(max_packets_, window);
  if (pacer_.allows_bursts()) {
    max_packets_ = std::min(max_packets_, pacer_.packets_per_burst(qp_.connection.parameters.mtu));
  }
}

std::uint32_t TapLink::room() {
  // Each of its packets is complete in itself, and it has a window of its own.
  if (type() == QpType::srd) return 1;
  if (pacer_.allows_bursts()) return max_packets_;
  const transport::RequesterState& state = qp_.sending.state;
  return state.next_psn - state.unacknowledged_psn < std::int32_t{window} ? UINT32_MAX : 0;
}

bool TapLink::send(Burst& burst) {
  if (burst.packets > 1 && !pacer_.allows_bursts()) {
    burst = burst.slice(0, 1);
    burst.wants_ack = burst.psn.value() % packets_per_ack == packets_per_ack - 1;
  }
  return pacer_.active() && has_one_peer() ? send_paced(burst) : LocalLink::send(burst);
}

/// It waits here, and not in `lets_pass`, where replies would have to wait too.
bool TapLink::send_paced(Burst& burst) {
  const fabric::Occasion data = data_occasion(
      burst, refresh(qp_.sending.route, environment_, adapter_, qp_, qp_.sending.last_drop));
  const transport::RequesterState& state = qp_.sending.state;
  // A sender that its window has stopped has had work all along.
  const bool held_back = state.next_psn - state.unacknowledged_psn >= std::int32_t{window / 2};
  if (!pacer_.await_turn(data, state.next_packet != 0 || held_back)) return postpone(), false;
  // A message on its own must take its time. In a stream the next one waits for it.
  const bool alone = pacer_.is_alone();
  if (alone && burst.last && burst.packets > 1) burst = burst.slice(0, burst.packets - 1);
  const bool reads = burst.opcode == Opcode::read;
  LocalLink::send(burst);
  if (alone && reads) pacer_.await_turn(data, true);
  return true;
}

fabric::Occasion TapLink::request_occasion(const Burst& burst, const Route& route) const {
  const std::uint32_t number = raw(qp_.connection.parameters.number);
  fabric::Occasion occasion{.tap = Tap::packets,
                            .place = place_of(adapter_, route.from_port),
                            .peer = destination_of(route),
                            .qp = number,
                            .type = fabric::class_of(type()),
                            .opcode = fabric::class_of(burst.opcode),
                            .process = qp_.owner};
  // A frame has no PSN, but is never sent again.
  const bool raw_frame = type() == QpType::raw_packet;
  // Ports' management QPs share their numbers.
  occasion.position = {adapter_.index, qp_.identity.load(),
                       raw_frame ? Sequence::request : Sequence::sent_psn,
                       raw_frame ? qp_.sending.state.next : burst.psn.value()};
  return occasion;
}

/// It belongs to its requester's flow: which of a server's QPs a client gets is a matter of timing.
fabric::Occasion TapLink::answer_occasion(const Return& back, fabric::OpcodeClass opcode) const {
  AdapterState& there = fabric_.adapters()[back.from_adapter];
  const QpRecord& responder = there.qp(raw(back.responder));
  return {.tap = Tap::packets,
          .place = place_of(there, back.route.from_port),
          .peer = destination_of(back.route),
          .qp = raw(back.responder),
          .type = fabric::class_of(type()),
          .opcode = opcode,
          .process =
              responder.identity.load() == raw(back.responder) ? responder.owner : ProcessId::none,
          .position = fabric::Position{adapter_.index, qp_.identity.load(), Sequence::sent_psn,
                                       back.answer.psn.value()}};
}

fabric::Occasion TapLink::data_occasion(const Burst& burst, const Route& route) const {
  if (burst.opcode != Opcode::read || !route.reachable) return request_occasion(burst, route);
  return answer_occasion({.route = {.from_port = route.to_port,
                                    .to_port = route.from_port,
                                    .to_adapter = adapter_.index},
                          .from_adapter = route.to_adapter,
                          .responder = has_one_peer() ? qp_.destination : target().qp},
                         fabric::OpcodeClass::read_response);
}

void TapLink::charge(fabric::Occasion occasion, Volume volume) {
  const Instant now = environment_.surroundings().now();
  occasion.packets = volume.packets;
  pacer_.stamp(occasion, now);
  state_.faults.charge(occasion, static_cast<std::uint32_t>(volume.bytes), now);
  pacer_.sent(occasion, volume.bytes, qp_.owner);
}

void TapLink::judge(Packet& packet, Volume volume) {
  if (pacer_.active()) charge(packet.occasion, volume);
  pacer_.stamp(packet.occasion, packet.now);
  packet.fate = state_.faults.judge(packet.occasion, static_cast<std::uint32_t>(volume.bytes),
                                    packet.now, fabric_.state().seed);
  trace_fate(environment_, packet.occasion, packet.fate, packet.now);
}

/// Copies the payload, if the packet has to outlive this moment.
memory::Copied TapLink::stage(Packet& packet, const memory::Payload& payload) const {
  constexpr std::size_t headroom = wire::max_envelope_size + wire::max_transport_headers;
  packet.payload = {};
  if (!is_tapped(fabric_, Tap::capture) && !packet.fate.waits() &&
      packet.fate.duplicated == nullptr) {
    return memory::Copied::yes;
  }
  if (payload.length > packet.buffer.size() - headroom - sizeof(wire::Trailer)) {
    return memory::Copied::bad_source;
  }
  packet.payload = std::span(packet.buffer).subspan(headroom, payload.length);
  const memory::Extent copy = memory::extent_of(packet.payload.data(), payload.length);
  return memory::copy(memory::payload_of(copy), payload);
}

void TapLink::record(Packet& packet, AdapterState& from, const Address& address,
                     const Route& route) const {
  if (packet.payload.data() == nullptr || !is_tapped(fabric_, Tap::capture)) return;
  std::span frame = packet.payload;
  std::span bytes = frame;
  if (type() != QpType::raw_packet) {
    const wire::Envelope envelope = fabric::envelope_of(fabric_, from, type(), address, route);
    const std::uint32_t size = wire::packet_size(packet.headers);
    bytes = {packet.payload.data() - wire::headers_size(packet.headers), size};
    wire::encode_headers(packet.headers, bytes.data());
    wire::icrc_under(envelope, size).seal(bytes, envelope.ipv4_id);
    frame = wire::wrap_in_place(envelope, bytes);
  }
  if (packet.fate.corrupted != nullptr) flip_bit(bytes, packet.fate.chance);
  record_frame(environment_, packet.occasion, packet.fate, packet.now, frame);
}

/// A corrupted packet gets as far as the next port's check of the CRC.
bool TapLink::is_lost(const Packet& packet) {
  const fabric::Fate& fate = packet.fate;
  const fabric::Rule* cause = fate.lost != nullptr ? fate.lost : fate.corrupted;
  if (cause == nullptr) return false;
  if (const fabric::Place peer = packet.occasion.peer; fate.lost == nullptr && peer.port != 0) {
    fabric_.adapters()[peer.adapter].port(peer.port).count(adapter::Count::receive_errors);
  }
  drop({}, cause->reason());
  return true;
}

bool TapLink::lets_pass(const Burst& burst, const Route& route, Volume volume) {
  if (held_ != nullptr || std::exchange(qp_.sending.tapped.packet_judged, false) ||
      (!route.reachable && !adapter_.port(route.from_port).up)) {
    return true;
  }
  if (pacer_.active() && !has_one_peer() &&
      !pacer_.await_turn(data_occasion(burst, route), !burst.first)) {
    return postpone(), false;
  }
  if (pacer_.allows_bursts()) return charge(request_occasion(burst, route), volume), true;
  const transport::Parameters& parameters = qp_.connection.parameters;
  const transport::DatagramTarget to =
      is_datagram(type()) || is_dc(type())
          ? target()
          : transport::DatagramTarget{qp_.path().address, qp_.destination};
  Packet packet;
  packet.now = environment_.surroundings().now();
  packet.occasion = request_occasion(burst, route);
  if (state_.faults.backlog(packet.occasion, packet.now) > longest_backlog) {
    return postpone(), false;
  }
  judge(packet, volume);
  const fabric::Stream stream{fabric::Stream::Way::local, to.qp};
  state_.keep_behind_answers(stream, packet.fate, packet.now);
  if (const memory::Copied staged = stage(packet, burst.payload); staged != memory::Copied::yes) {
    return give_back(burst, staged != memory::Copied::busy), false;
  }
  HeldRequest held{name_of(adapter_, qp_), parameters, qp_.path(), qp_.destination, burst, to};
  // On a slow link the timeout must not have to cover many packets.
  held.burst.wants_ack |= packet.fate.waits();
  if (type() != QpType::raw_packet) {
    packet.headers = transport::packet_of(
        held.burst,
        {transport::service_of(type()), to.pkey.value_or(route.pkey), to.qp, parameters.number});
  }
  record(packet, adapter_, to.address, route);
  if (!is_lost(packet)) {
    hold_up(environment_, NoticeKind::request, stream, false, packet.fate, packet.now,
            bytes_in(held), packet.payload);
    if (!packet.fate.waits()) return true;
  }
  report(burst, Outcome::accepted, route, volume);
  return false;
}

bool TapLink::reaches(const fabric::Recipient& recipient) {
  return state_.faults.partition_between(place_of(adapter_, qp_.port()),
                                         place_of(*recipient.adapter, recipient.port),
                                         environment_.surroundings().now()) == nullptr;
}

void TapLink::postpone() {
  busy_ = true;
  if (held_ == nullptr) requester_.postpone();
}

bool TapLink::report(const Burst& burst, Outcome outcome, const Route& route, Volume volume) {
  busy_ = outcome == Outcome::busy;
  // The requester has long since been told that a held packet left.
  if (held_ != nullptr) return !busy_;
  qp_.sending.tapped.packet_judged = busy_;
  return LocalLink::report(burst, outcome, route, volume);
}

bool TapLink::carry_back(const Return& back) {
  if (!fabric_.adapters()[back.from_adapter].port(back.route.from_port).up) return false;
  if (pacer_.allows_bursts()) {
    const wire::Packet first = transport::packet_of(
        back.answer.slice(0, 1), {transport::service_of(type()), back.route.pkey, back.addressee});
    charge(answer_occasion(back, fabric::class_of(first)), volume_of_answer(back));
    return hear(back), false;
  }
  Return one = back;
  for (std::uint32_t i = 0; i < back.answer.packets; ++i) {
    one.answer = back.answer.slice(i, 1);
    carry_back_one(one);
  }
  return false;
}

void TapLink::carry_back_one(const Return& back) {
  AdapterState& there = fabric_.adapters()[back.from_adapter];
  Packet packet;
  packet.now = environment_.surroundings().now();
  packet.headers = transport::packet_of(
      back.answer, {transport::service_of(type()), back.route.pkey, back.addressee});
  packet.occasion = answer_occasion(back, fabric::class_of(packet.headers));
  judge(packet, volume_of_answer(back));
  // The completer knows what to make of read data that cannot be read.
  if (stage(packet, back.answer.payload) == memory::Copied::yes) {
    record(packet, there, back.address, back.route);
    if (is_lost(packet)) return;
    const HeldAnswer held{name_of(adapter_, qp_), back};
    hold_up(environment_, NoticeKind::answer, {fabric::Stream::Way::local, back.addressee}, true,
            packet.fate, packet.now, bytes_in(held), packet.payload);
    if (packet.fate.waits()) return;
  }
  hear(back);
}

bool TapLink::release(const HeldRequest& held, ByteView payload) {
  const memory::Extent bytes = memory::extent_of(payload.data(), payload.size());
  Burst burst = held.burst;
  burst.payload = memory::payload_of(bytes);
  held_ = &held;
  // A datagram has been through its sender's tunnel already.
  if (is_datagram(type()) && type() != QpType::srd) {
    send_datagram(burst);
  } else {
    LocalLink::send(burst);
  }
  return !busy_;
}

void TapLink::release(const HeldAnswer& held, ByteView payload) {
  const memory::Extent bytes = memory::extent_of(payload.data(), payload.size());
  Return back = held.back;
  back.answer.payload = memory::payload_of(bytes);
  hear(back);
}

}  // namespace softhca::link
