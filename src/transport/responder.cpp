// The responder's checks, in the specification's order: state, PSN, opcode sequence, permission,
// resource, length, key. Then it executes and acknowledges.
#include "transport/responder.hpp"

#include "memory/out_of_order.hpp"
#include "transport/verdict.hpp"

namespace softhca::transport {
namespace {

Result<> check_copy(memory::Copied copied, KeyUse use, std::uint64_t address) {
  switch (copied) {
    case memory::Copied::yes: return {};
    case memory::Copied::busy: return refuse(reasons::Busy{});
    case memory::Copied::bad_target: return refuse(reasons::MemoryUnreachable{use, address});
    case memory::Copied::target_gone: return refuse(reasons::PeerNotReady{QpState::reset});
    default: return refuse(reasons::MemoryUnreachable{KeyUse::request, 0});
  }
}

/// Refusals that are no fault of the request or of this QP, and leave it as it was.
std::optional<Outcome> harmless(const Reason& reason) {
  if (reason.is<reasons::Busy>()) return Outcome::busy;
  if (reason.is<reasons::PeerNotReady>()) return Outcome::refused;
  const auto unreachable = reason.as<reasons::MemoryUnreachable>();
  if (unreachable && unreachable->use == KeyUse::request) return Outcome::bad_source;
  return std::nullopt;
}

}  // namespace

Result<> Responder::check_state() const {
  const QpState state = connection_.state.load(std::memory_order_acquire);
  if (state < QpState::rtr || state == QpState::error) return refuse(reasons::PeerNotReady{state});
  return {};
}

Outcome Responder::drop(const Reason& reason) {
  // A failed QP keeps the reason that it failed for.
  if (connection_.state.load() != QpState::error) records_.last_refusal = reason;
  return Outcome::refused;
}

void Responder::respond(Answer& answer, Answer::Kind kind, Psn psn) const {
  answer.kind = kind;
  answer.migrated = connection_.migrated();
  answer.first = answer.last = true;
  answer.rnr_timer = parameters_.min_rnr_timer;
  answer.psn = psn;
  answer.packets = 1;
  answer.mtu = parameters_.mtu;
  answer.message_count = state_.message_count;
  answer.payload = {};
}

Outcome Responder::receive(const Burst& burst, const Origin& origin, Answer& answer) {
  answer.kind = Answer::Kind::none;
  holds_receive_ = false;
  if (const auto ready = check_state(); !ready) [[unlikely]] {
    return drop(ready.error());
  }
  if (!state_.established) [[unlikely]] {
    state_.established = true;
    if (connection_.state.load() == QpState::rtr) {
      connection_.raise(EventType::communication_established);
    }
  }
  if (!reliable() && burst.first) {
    // An unreliable connection starts afresh with each message, and reuses the receive.
    state_.expected_psn = burst.psn;
    state_.message = Message::none;
  }
  if (burst.psn != state_.expected_psn) [[unlikely]] {
    return receive_unexpected(burst, origin, answer);
  }
  return receive_expected(burst, origin, answer);
}

[[gnu::cold, gnu::noinline]] Outcome Responder::receive_unexpected(const Burst& burst,
                                                                   const Origin& origin,
                                                                   Answer& answer) {
  const std::int32_t seen = state_.expected_psn - burst.psn;
  if (!reliable() || seen < 0) {
    if (!reliable()) {
      state_.message = Message::none;
    } else if (!std::exchange(state_.nak_sent, true)) {
      respond(answer, Answer::Kind::sequence_error, state_.expected_psn);
    }
    return drop(reasons::OutOfSequence{burst.psn.value(), state_.expected_psn.value()});
  }
  if (const auto skipped = static_cast<std::uint32_t>(seen); skipped < burst.packets) {
    return receive_expected(burst.slice(skipped, burst.packets - skipped), origin, answer);
  }
  return replay(burst, answer);
}

Outcome Responder::replay(const Burst& burst, Answer& answer) {
  if (burst.opcode == Opcode::read) {
    const auto read = check_packets(burst).and_then([&] { return execute_read(burst, answer); });
    return read ? Outcome::duplicate : reject(burst, read.error(), answer);
  }
  if (is_placement(burst.opcode)) {
    respond(answer, Answer::Kind::read_data, burst.psn);
    return Outcome::duplicate;
  }
  if (!is_atomic(burst.opcode)) {
    if (burst.wants_ack) respond(answer, Answer::Kind::ack, state_.expected_psn - 1);
    return Outcome::duplicate;
  }
  // Newest first: after a whole lap of PSNs an old record may have the same one.
  const std::uint64_t answered = records_.atomics_answered;
  for (std::uint64_t age = 1; age <= std::min(answered, atomics_.size()); ++age) {
    const AnsweredAtomic& record = atomics_[(answered - age) % atomics_.size()];
    if (record.psn == burst.psn) {
      respond(answer, Answer::Kind::atomic_data, burst.psn);
      answer.original = record.original;
      break;
    }
  }
  return Outcome::duplicate;
}

Outcome Responder::receive_expected(const Burst& burst, const Origin& origin, Answer& answer) {
  if (burst.opcode == Opcode::write_with_immediate && burst.packets > 1) [[unlikely]] {
    // Only the last packet needs a receive, so the others land even if there is none.
    const Outcome outcome = receive_expected(burst.slice(0, burst.packets - 1), origin, answer);
    if (outcome != Outcome::accepted) return outcome;
    return receive_expected(burst.slice(burst.packets - 1, 1), origin, answer);
  }
  if (const auto executed = execute(burst, origin, answer); !executed) [[unlikely]] {
    return reject(burst, executed.error(), answer);
  }
  state_.nak_sent = false;
  if (reliable() && burst.wants_ack && answer.kind == Answer::Kind::none) {
    respond(answer, Answer::Kind::ack, state_.expected_psn - 1);
  }
  return Outcome::accepted;
}

[[gnu::cold, gnu::noinline]] Outcome Responder::reject(const Burst& burst, const Reason& reason,
                                                       Answer& answer) {
  drop(reason);
  if (const auto outcome = harmless(reason)) return *outcome;
  if (reliable() && reason.is<reasons::NoReceive>()) {
    state_.nak_sent = true;
    respond(answer, Answer::Kind::receiver_not_ready, burst.psn);
    return Outcome::refused;
  }
  const ResponderVerdict verdict = responder_verdict(reason);
  const bool bad_receive = verdict.status == Status::local_length_error ||
                           verdict.status == Status::local_protection_error ||
                           reason.is<reasons::Injected>();
  state_.message = Message::none;
  if (!reliable() && !bad_receive) return Outcome::refused;

  if (reliable()) respond(answer, verdict.nak, burst.psn);
  records_.failure = reason;
  queue_.failed(burst, reason, holds_receive_ ? verdict.status : Status::success);
  connection_.fail();
  if (holds_receive_) {
    queue_.complete({.status = verdict.status, .opcode = burst.opcode, .id = request_.id});
  } else {
    connection_.raise(verdict.event);
  }
  return Outcome::refused;
}

Result<> Responder::check_packets(const Burst& burst) const {
  const bool lone = burst.last && burst.packets == 1;
  if (lone ? burst.payload.length > parameters_.mtu : burst.mtu != parameters_.mtu) {
    return refuse(reasons::MtuMismatch{burst.mtu, parameters_.mtu});
  }
  const OpcodeTraits& kind = traits(burst.opcode);
  const Access enabled = parameters_.responder_depth != 0
                             ? parameters_.access
                             : parameters_.access & Access::remote_write;
  if (!allows(enabled, kind.needs)) return refuse(reasons::OperationDisabled{kind.needs, enabled});
  if (!kind.sends && burst.first && burst.total_length > parameters_.max_message) {
    return refuse(reasons::BadMessageLength{burst.total_length, parameters_.max_message});
  }
  return {};
}

Result<> Responder::execute(const Burst& burst, const Origin& origin, Answer& answer) {
  const OpcodeTraits& kind = traits(burst.opcode);
  const Message continued = kind.sends ? Message::send : Message::write;
  if (state_.message != (burst.first ? Message::none : continued)) {
    return refuse(reasons::OpcodeOutOfSequence{burst.psn.value()});
  }
  SOFTHCA_TRY(check_packets(burst));
  if (kind.sends) return execute_send(burst, origin);
  if (kind.writes) return execute_write(burst, origin);
  SOFTHCA_TRY(burst.opcode == Opcode::read ? execute_read(burst, answer)
              : is_atomic(burst.opcode)    ? execute_atomic(burst, answer)
                                           : execute_placement(burst, answer));
  advance(burst, Message::none, answer.packets);
  answer.message_count = state_.message_count;
  return {};
}

void Responder::advance(const Burst& burst, Message message, std::uint32_t packets) {
  state_.expected_psn += packets;
  state_.received = (burst.first ? 0 : state_.received) + burst.payload.length;
  state_.message = burst.last ? Message::none : message;
  if (burst.last) ++state_.message_count;
}

Result<> Responder::take_receive(const Burst& burst) {
  switch (queue_.take(burst.srq, request_)) {
    case ReceiveQueue::Found::yes:
      holds_receive_ = true;
      return burst.last ? queue_.check_taken() : Result<>{};
    case ReceiveQueue::Found::empty: return refuse(reasons::NoReceive{});
    case ReceiveQueue::Found::busy: return refuse(reasons::Busy{});
    default: return refuse(reasons::BadXrcSrq{burst.srq});
  }
}

Result<> Responder::scatter(std::uint64_t offset, const memory::Payload& payload) {
  if (offset + payload.length > request_.segments.length) {
    return refuse(reasons::ReceiveTooSmall{offset + payload.length, request_.segments.length});
  }
  if (payload.length == 0) return {};
  SOFTHCA_TRY(reach_.resolve({KeyUse::receive, request_.domain, parameters_.number},
                             request_.segments.view(), Access::local_write, offset, payload.length,
                             extents_.data()));
  return check_copy(memory::copy({extents_.data(), 0, payload.length}, payload), KeyUse::receive,
                    extents_[0].address);
}

void Responder::complete(const Burst& burst, const Origin& origin, std::uint32_t length) {
  holds_receive_ = false;
  queue_.complete({.opcode = burst.opcode,
                   .solicited = burst.solicited,
                   .id = request_.id,
                   .length = length,
                   .immediate = burst.immediate,
                   .origin = origin});
}

Result<> Responder::execute_send(const Burst& burst, const Origin& origin) {
  SOFTHCA_TRY(take_receive(burst));
  SOFTHCA_TRY(scatter(burst.first ? 0 : state_.received, burst.payload));
  if (burst.opcode == Opcode::send_with_invalidate) [[unlikely]] {
    SOFTHCA_TRY(reach_.invalidate_window({KeyUse::remote, request_.domain, parameters_.number},
                                         Rkey{burst.immediate}));
  }
  advance(burst, Message::send, burst.packets);
  if (burst.last) complete(burst, origin, state_.received);
  return {};
}

/// Into the first extent. An empty range needs no valid key.
Result<> Responder::resolve_remote(const Burst& burst, Rkey key, RemoteAddress address,
                                   std::uint32_t length) {
  memory::Domain domain = parameters_.domain;
  if (parameters_.type == QpType::xrc_target) [[unlikely]] {
    const auto of_srq = queue_.domain_of(burst.srq);
    if (!of_srq) return refuse(reasons::BadXrcSrq{burst.srq});
    domain = *of_srq;
  }
  if (length == 0) return {};
  if (parameters_.strict && reach_.is_only_local(raw(key))) [[unlikely]] {
    return refuse(reasons::KeyRefused{KeyUse::remote, KeyFault::unknown, traits(burst.opcode).needs,
                                      raw(key), raw(address), length});
  }
  return reach_.resolve({KeyUse::remote, domain, parameters_.number}, raw(key),
                        traits(burst.opcode).needs, raw(address), length, extents_[0]);
}

Result<> Responder::execute_write(const Burst& burst, const Origin& origin) {
  const bool immediate = burst.opcode == Opcode::write_with_immediate;
  if (immediate) SOFTHCA_TRY(take_receive(burst));
  if (burst.first) {
    state_.write_address = burst.address;
    state_.write_key = burst.rkey;
    state_.write_length = burst.total_length;
  }
  const std::uint32_t offset = burst.first ? 0 : state_.received;
  const std::uint64_t end = std::uint64_t{offset} + burst.payload.length;
  if (burst.last ? end != state_.write_length : end >= state_.write_length) {
    return refuse(reasons::LengthMismatch{state_.write_length, end});
  }
  const RemoteAddress address{raw(state_.write_address) + offset};
  SOFTHCA_TRY(resolve_remote(burst, state_.write_key, address, state_.write_length - offset));
  const memory::Payload target{extents_.data(), 0, burst.payload.length};
  const memory::Copied copied =
      parameters_.shuffles_writes
          ? memory::copy_out_of_order(target, burst.payload,
                                      reach_.chance().about(state_.message_count))
          : memory::copy(target, burst.payload, memory::Order::last_byte_last);
  SOFTHCA_TRY(check_copy(copied, KeyUse::remote, raw(address)));
  advance(burst, Message::write, burst.packets);
  if (immediate) complete(burst, origin, state_.write_length);
  return {};
}

Result<> Responder::execute_read(const Burst& burst, Answer& answer) {
  SOFTHCA_TRY(resolve_remote(burst, burst.rkey, burst.address, burst.total_length));
  respond(answer, Answer::Kind::read_data, burst.psn);
  answer.packets = packets_for(burst.total_length, parameters_.mtu);
  answer.payload = {extents_.data(), 0, burst.total_length};
  return {};
}

[[gnu::noinline]] Result<> Responder::execute_atomic(const Burst& burst, Answer& answer) {
  constexpr std::uint32_t size = sizeof(std::uint64_t);
  if (raw(burst.address) % size != 0) return refuse(reasons::MisalignedAtomic{raw(burst.address)});
  SOFTHCA_TRY(resolve_remote(burst, burst.rkey, burst.address, size));
  SOFTHCA_LET(original, reach_.apply(extents_[0], burst.atomic));
  atomics_[records_.atomics_answered % atomics_.size()] = {burst.psn, original};
  ++records_.atomics_answered;
  respond(answer, Answer::Kind::atomic_data, burst.psn);
  answer.original = original;
  return {};
}

[[gnu::noinline]] Result<> Responder::execute_placement(const Burst& burst, Answer& answer) {
  constexpr std::uint32_t size = sizeof(std::uint64_t);
  if (!parameters_.placement) {
    return refuse(reasons::OpcodeNotAllowed{burst.opcode, parameters_.type});
  }
  if (burst.opcode == Opcode::atomic_write) {
    if (raw(burst.address) % size != 0) {
      return refuse(reasons::MisalignedAtomic{raw(burst.address)});
    }
    SOFTHCA_TRY(resolve_remote(burst, burst.rkey, burst.address, size));
    SOFTHCA_TRY(reach_.replace(extents_[0], burst.atomic.swap_or_add));
  } else {
    if (!allows(parameters_.access, burst.flush.placement)) {
      return refuse(reasons::OperationDisabled{burst.flush.placement, parameters_.access});
    }
    SOFTHCA_TRY(reach_.check_flush({KeyUse::remote, parameters_.domain, parameters_.number},
                                   burst.rkey, raw(burst.address), burst.flush));
  }
  respond(answer, Answer::Kind::read_data, burst.psn);
  return {};
}

Outcome Responder::receive_datagram(const Burst& burst, const Origin& origin,
                                    const wire::Grh* grh) {
  holds_receive_ = false;
  const bool raw_frame = parameters_.type == QpType::raw_packet;
  const std::uint32_t offset = raw_frame ? 0 : wire::grh_size;
  const auto deliver = [&]() -> Result<> {
    SOFTHCA_TRY(check_state());
    if (!raw_frame && parameters_.type != QpType::smi && burst.qkey != parameters_.qkey) {
      return refuse(reasons::QkeyMismatch{burst.qkey, parameters_.qkey});
    }
    if (burst.payload.length > parameters_.mtu) {
      return refuse(reasons::MtuMismatch{burst.mtu, parameters_.mtu});
    }
    SOFTHCA_TRY(take_receive(burst));
    // Anybody can send to a management QP, so nothing that they send may break it.
    if (is_special(parameters_.type) && offset + burst.payload.length > request_.segments.length) {
      return refuse(reasons::BadMessageLength{burst.payload.length, request_.segments.length});
    }
    SOFTHCA_TRY(scatter(offset, burst.payload));
    if (grh == nullptr) return {};
    const memory::Extent header = memory::extent_of(grh->data(), grh->size());
    return scatter(0, memory::payload_of(header));
  };
  if (const auto delivered = deliver(); !delivered) {
    Answer unused;
    return reject(burst, delivered.error(), unused);
  }
  Origin reported = origin;
  // Without a VLAN tag Ethernet has no service level, and later ConnectX adapters name the network
  // header there. UCX expects that of every adapter, and drops IPv4 datagrams otherwise.
  if (parameters_.type == QpType::ud && origin.ethernet && grh != nullptr) {
    constexpr std::uint8_t ipv4_header = 2;
    const bool ipv6_or_grh = std::to_integer<unsigned>(grh->front()) >> 4 == 6;
    if (!ipv6_or_grh) reported.service_level = ipv4_header;
  }
  complete(burst, reported, offset + burst.payload.length);
  return Outcome::accepted;
}

[[gnu::cold, gnu::noinline]] bool Responder::flush() {
  state_.message = Message::none;
  for (;;) {
    const ReceiveQueue::Found found = queue_.take_own(request_);
    if (found == ReceiveQueue::Found::busy) return false;
    if (found != ReceiveQueue::Found::yes) break;
    queue_.complete({.status = Status::flushed, .id = request_.id});
  }
  if (parameters_.shared_receives && !std::exchange(state_.last_wqe_reported, true)) {
    connection_.raise(EventType::last_wqe_reached);
  }
  return true;
}

}  // namespace softhca::transport
