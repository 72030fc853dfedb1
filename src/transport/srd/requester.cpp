// Turning WQEs into flights, and those into bursts.
#include "transport/srd/requester.hpp"

#include <algorithm>

namespace softhca::transport::srd {
namespace {

constexpr std::uint8_t malformed_request = UINT8_MAX;

Flight::Request copy_of(const SendWqe& wqe) {
  Flight::Request request{.opcode = wqe.opcode, .segments = malformed_request, .id = wqe.id};
  const bool fits = wqe.inlined ? wqe.sges.count == 1 && wqe.sges.length <= max_inline_bytes
                                : wqe.sges.count <= max_send_segments;
  if (wqe.malformed || !fits || !wqe.target.datagram.address.global) return request;
  const DatagramTarget& target = wqe.target.datagram;
  request.gid = target.address.global->destination;
  request.service_level = target.address.service_level;
  request.qp = target.qp;
  request.qkey = target.qkey;
  request.immediate = wqe.immediate;
  if (!traits(wqe.opcode).sends) {
    request.rkey = wqe.rkey;
    request.address = wqe.remote_address;
  }
  request.segments = wqe.inlined ? 0 : static_cast<std::uint8_t>(wqe.sges.count);
  std::copy_n(wqe.sges.entries.begin(), request.segments, request.list.begin());
  if (wqe.inlined) {
    request.inline_bytes = static_cast<std::uint8_t>(wqe.sges.length);
    std::memcpy(&request.bytes, pointer_to(wqe.sges.entries[0].address), request.inline_bytes);
  }
  return request;
}

/// Where the packets end that it may send now. An immediate tells the receiver that all of the data
/// is there, so it goes only with all that is still missing.
std::uint32_t end_of_window(const Flight& flight) {
  const std::uint32_t ahead = flight.next - flight.acknowledged.base;
  if (flight.stage != Flight::Stage::sending || ahead >= PacketSet::width) return 0;
  const bool holds_last = flight.request.opcode == Opcode::write_with_immediate && ahead != 0;
  return flight.packets - (holds_last ? 1 : 0);
}

}  // namespace

[[gnu::cold, gnu::noinline]] void keep_done(Flight& flight, const SendWqe& wqe,
                                            std::uint32_t index) {
  flight = {.stage = Flight::Stage::done, .index = index, .request = copy_of(wqe)};
}

/// Copies the next WQE. False if there is none, or no room for it.
bool Requester::admit() {
  if (connection_.state.load() != QpState::rts || !queue_.fetch(state_.next, wqe_)) return false;
  if (flights().size() == table_.size()) drop_reported();
  if (flights().size() == table_.size()) return false;
  const bool sound = check_wqe(QpType::srd, parameters_, wqe_, state_.next).has_value();
  const std::uint32_t packets = sound ? packets_of(parameters_, wqe_) : 1;
  table_[recovery_.flights++] = {
      .index = state_.next, .psn = state_.unsent_psn, .packets = packets, .request = copy_of(wqe_)};
  state_.pass(wqe_.span, packets);
  return true;
}

void Requester::load(const Flight& flight) {
  const Flight::Request request = flight.request;
  wqe_.malformed = request.segments > max_send_segments ||
                   request.inline_bytes > max_inline_bytes ||
                   raw(request.opcode) >= opcode_traits.size();
  wqe_.opcode = raw(request.opcode) < opcode_traits.size() ? request.opcode : Opcode::no_op;
  wqe_.signaled = true;
  wqe_.solicited = false;
  wqe_.inlined = request.inline_bytes != 0;
  wqe_.id = request.id;
  wqe_.immediate = request.immediate;
  wqe_.srq = {};
  wqe_.rkey = request.rkey;
  wqe_.remote_address = request.address;
  wqe_.target.datagram = {.address = {.port = port_,
                                      .service_level = request.service_level,
                                      .global = GlobalRoute{.destination = request.gid}},
                          .qp = request.qp,
                          .qkey = request.qkey};
  wqe_.sges.clear();
  if (wqe_.malformed) return;
  if (wqe_.inlined) return wqe_.sges.add({address_of(&flight.request.bytes), request.inline_bytes});
  for (std::uint32_t i = 0; i < request.segments; ++i) wqe_.sges.add(request.list[i]);
}

void Requester::shuffle() {
  const std::span all = flights();
  for (std::size_t left = all.size(); left > 1; --left) {
    std::swap(all[left - 1], all[shuffle_->below(left)]);
  }
  cursor_ = 0;
}

/// The next flight that has a packet to send. Null if there is none now.
Flight* Requester::pick() {
  for (;;) {
    for (; cursor_ < flights().size(); ++cursor_) {
      Flight& flight = table_[cursor_];
      flight.next = std::max(flight.next, flight.acknowledged.base);
      while (flight.next < flight.packets && flight.acknowledged.has(flight.next)) ++flight.next;
      if (flight.next < end_of_window(flight)) return &flight;
    }
    if (!admit()) return nullptr;
    if (!shuffle_) continue;
    while (admit()) {
    }
    shuffle();
  }
}

Requester::Step Requester::next_step(Burst& burst, std::uint32_t max_packets) {
  // Requests can only change places if they wait for each other.
  if (shuffle_ && !has_waited_ && may_send() && queue_.fetch(state_.next, wqe_)) postpone();
  while (state_.timer != Timer::resume && may_send()) {
    const Flight* flight = pick();
    if (flight == nullptr) break;
    load(*flight);
    Result<> ready = check_wqe(QpType::srd, parameters_, wqe_, flight->index);
    if (ready) ready = build(burst, max_packets);
    if (ready) return Step::burst;
    fail_unsent(ready.error());
  }
  exhausted_ = true;
  return Step::none;
}

Result<> Requester::build(Burst& burst, std::uint32_t max_packets) {
  const Flight& flight = table_[cursor_];
  const std::uint32_t first = flight.next;
  const std::uint32_t end = std::min(end_of_window(flight), packets_of(parameters_, wqe_));
  if (first >= end) return refuse(reasons::MalformedEntry{flight.index});
  burst.message = flight.index;
  return build_burst(connection_, wqe_, flight.psn, first, std::min(end - first, max_packets),
                     reach_, extents_, burst);
}

std::optional<std::uint32_t> Requester::unsent_position() const {
  const Flight& flight = table_[cursor_];
  return flight.unsent == 0 ? std::optional(flight.index) : std::nullopt;
}

void Requester::sent(const Burst& burst) {
  Flight& flight = table_[cursor_];
  if (flight.next < flight.unsent) {
    recovery_.resent_packets += burst.packets;
    recovery_.resent_bytes += burst.payload.length;
  }
  flight.next += burst.packets;
  flight.unsent = std::max(flight.unsent, flight.next);
}

void Requester::fail_unsent(const Reason& reason) {
  if (reason.is<reasons::Busy>()) return postpone();
  fail(table_[cursor_], reason);
}

}  // namespace softhca::transport::srd
