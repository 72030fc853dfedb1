// Turning answers and timeouts into completions and retries.
#include "transport/requester.hpp"
#include "transport/verdict.hpp"

namespace softhca::transport {
namespace {

constexpr std::uint8_t retry_for_ever = 7;
constexpr Duration resume_delay = std::chrono::microseconds(500);

}  // namespace

/// The request that `psn` belongs to. It is left loaded, if it has begun.
[[gnu::cold, gnu::noinline]] Requester::Position Requester::locate(Psn psn) {
  Position position{state_.oldest, state_.oldest_psn};
  while (begun(position.index)) {
    load_begun(position.index);
    if (psn < position.psn + packets_) break;
    position = {position.index + request_.span, position.psn + packets_};
  }
  return position;
}

void Requester::receive(const Answer& answer) {
  const QpState qp_state = connection_.state.load(std::memory_order_relaxed);
  if (qp_state != QpState::rts && qp_state != QpState::sqd) return;
  if (answer.psn < state_.unacknowledged_psn || answer.psn >= state_.unsent_psn) return;

  // Whatever else it says, an answer acknowledges all that came before it.
  if (!acknowledge_before(answer.kind == Answer::Kind::ack ? answer.psn + 1 : answer.psn)) {
    receive_early(answer);
    return;
  }
  switch (answer.kind) {
    case Answer::Kind::none:
    case Answer::Kind::ack: break;
    case Answer::Kind::read_data:
    case Answer::Kind::atomic_data: receive_data(answer); break;
    case Answer::Kind::receiver_not_ready: receive_not_ready(answer); break;
    case Answer::Kind::sequence_error: retry_once(); break;
    case Answer::Kind::invalid_request:
    case Answer::Kind::access_error:
    case Answer::Kind::operation_error:
      fail(locate(answer.psn).index, reasons::RefusedByPeer{requester_status(answer.kind)});
      break;
  }
}

/// The answer has passed the data of a read or an atomic.
[[gnu::cold, gnu::noinline]] void Requester::receive_early(const Answer& answer) {
  if (!state_.unkindness.response_delayed) return retry_once();
  // After such a refusal the responder answers nothing more.
  if (answer.kind >= Answer::Kind::invalid_request) {
    fail(locate(answer.psn).index, reasons::RefusedByPeer{requester_status(answer.kind)});
  }
}

/// False if it had to stop at a read or atomic whose data never came.
bool Requester::acknowledge_before(Psn psn) {
  Psn reached = psn;
  if (state_.fetches != 0) {
    for (Position at = locate(state_.unacknowledged_psn); begun(at.index) && at.psn < psn;
         at = {at.index + request_.span, at.psn + packets_}) {
      load_begun(at.index);
      if (traits(request_.opcode).fetches) {
        reached = std::max(at.psn, state_.unacknowledged_psn);
        break;
      }
    }
  }
  if (reached > state_.unacknowledged_psn) progress_to(reached);
  return reached == psn;
}

void Requester::progress_to(Psn psn) {
  state_.progress_to(psn);
  if (state_.next_psn < psn) [[unlikely]] {
    go_back();
  }
  retire();
}

[[gnu::noinline]] void Requester::receive_data(const Answer& answer) {
  const Position at = locate(answer.psn);
  if (!begun(at.index)) return;
  const auto done = static_cast<std::uint32_t>(answer.psn - at.psn);
  if (Unkindness& unkindness = state_.unkindness; unkindness.delays_response &&
                                                  unkindness.delayed_read == at.index &&
                                                  done + answer.packets == packets_) [[unlikely]] {
    unkindness.delays_response = false;
    unkindness.response_delayed = true;
    return;
  }
  if (const auto placed = place(answer, done * parameters_.mtu); !placed) {
    if (placed.error().is<reasons::Busy>()) return ask_again();
    // A responder that died half way is a responder that does not answer.
    if (!placed.error().is<reasons::None>()) fail(at.index, placed.error());
    return;
  }
  if (done + answer.packets == packets_ && state_.fetches != 0) --state_.fetches;
  progress_to(answer.psn + answer.packets);
}

Result<> Requester::place(const Answer& answer, std::uint32_t offset) {
  const memory::Extent original = memory::extent_of(&answer.original, sizeof answer.original);
  const bool atomic = answer.kind == Answer::Kind::atomic_data;
  const memory::Payload data = atomic ? memory::payload_of(original) : answer.payload;
  const std::uint64_t expected = std::min<std::uint64_t>(
      std::uint64_t{answer.packets} * parameters_.mtu, request_.segments.length - offset);
  if (!traits(request_.opcode).fetches || atomic != is_atomic(request_.opcode)) {
    return refuse(reasons::BadResponse{answer.psn.value()});
  }
  if (data.length != expected || packets_for(data.length, parameters_.mtu) != answer.packets) {
    return refuse(reasons::MtuMismatch{answer.mtu, parameters_.mtu});
  }
  SOFTHCA_TRY(reach_.resolve(bearer(), request_.segments.view(), Access::local_write, offset,
                             data.length, extents_.data()));
  switch (memory::copy({extents_.data(), 0, data.length}, data, memory::Order::last_byte_last)) {
    case memory::Copied::yes: return {};
    case memory::Copied::busy: return refuse(reasons::Busy{});
    case memory::Copied::source_gone: return refuse(reasons::None{});
    case memory::Copied::bad_source:
      return refuse(reasons::RefusedByPeer{Status::remote_access_error});
    default: return refuse(reasons::MemoryUnreachable{KeyUse::request, extents_[0].address});
  }
}

/// The answers that follow will show a gap, which is no loss and uses up no retry.
void Requester::ask_again() {
  probe();
  postpone();
}

void Requester::resume_read() {
  if (state_.unacknowledged_psn != state_.unsent_psn && !state_.recovering) go_back();
}

void Requester::probe() {
  state_.recovering = true;
  go_back();
}

[[gnu::cold, gnu::noinline]] void Requester::receive_not_ready(const Answer& answer) {
  if (state_.timer == Timer::receiver_not_ready) return;
  state_.unkindness.not_ready_index = locate(answer.psn).index;
  ++state_.unkindness.not_ready_count;
  if (parameters_.rnr_retry_count != retry_for_ever &&
      state_.rnr_retries++ >= parameters_.rnr_retry_count) {
    fail(locate(answer.psn).index, reasons::RnrRetriesExceeded{parameters_.rnr_retry_count});
    return;
  }
  ++state_.resends;
  state_.retries = 0;
  state_.rnr_timer = answer.rnr_timer;
  state_.set_timer(Timer::receiver_not_ready);
  go_back();
}

[[gnu::cold, gnu::noinline]] void Requester::go_back() {
  const Position at = locate(state_.unacknowledged_psn);
  state_.next = at.index;
  state_.next_packet = begun(at.index) ? state_.unacknowledged_psn - at.psn : 0;
  state_.next_psn = state_.unacknowledged_psn;
}

/// The peer or the consumer may have migrated the QP. What was lost on the old path does not count
/// against the new one.
bool Requester::notice_migration() {
  const std::uint8_t path = connection_.paths().path;
  if (std::exchange(state_.path, path) == path) return false;
  state_.retries = 0;
  return true;
}

[[gnu::cold, gnu::noinline]] void Requester::retry() {
  if (!notice_migration() && state_.retries++ >= parameters_.retry_count) {
    if (!connection_.migrate()) {
      fail(locate(state_.unacknowledged_psn).index,
           reasons::RetriesExceeded{parameters_.retry_count});
      return;
    }
    notice_migration();
  }
  ++state_.resends;
  state_.recovering = true;
  if (state_.timer == Timer::acknowledgement) state_.set_timer(Timer::none);
  go_back();
}

void Requester::retry_once() {
  if (!state_.recovering && state_.timer != Timer::receiver_not_ready) retry();
}

bool Requester::complete(Status status) {
  if (state_.unkindness.withheld_turns != 0 && status == Status::success) [[unlikely]] {
    // It goes on sending, as if the acknowledgement were on its way.
    if (state_.timer == Timer::none) state_.set_timer(Timer::acknowledgement);
    return false;
  }
  if (queue_.complete(completion_of(request_, state_.oldest, status))) return true;
  postpone();
  return false;
}

/// Completes what has been acknowledged. False if the completion queue made it stop.
bool Requester::retire() {
  while (begun(state_.oldest)) {
    load_begun(state_.oldest);
    const Psn end = state_.oldest_psn + packets_;
    if (end > state_.unacknowledged_psn) break;
    if (request_.malformed) [[unlikely]] {
      fail(state_.oldest, reasons::MalformedEntry{state_.oldest});
      break;
    }
    if ((request_.signaled || parameters_.signal_all) && !complete(Status::success)) return false;
    state_.oldest += request_.span;
    state_.oldest_psn = end;
  }
  return true;
}

[[gnu::cold, gnu::noinline]] void Requester::fail(std::uint32_t index, const Reason& reason) {
  // An unreliable QP goes on receiving.
  QpState now = connection_.state.load();
  const bool first = reliable() ? connection_.fail()
                                : (now == QpState::rts || now == QpState::sqd) &&
                                      connection_.state.compare_exchange_strong(now, QpState::sqe);
  if (!first && state_.failure != Status::success) return;
  state_.unkindness.condemned = false;
  state_.failed = index;
  state_.failure = requester_status(reason);
  state_.last_failure = reason;
}

void Requester::flush() {
  state_.set_timer(Timer::none);
  if (!retire()) return;
  state_.next = state_.unbegun = state_.oldest;
  state_.next_packet = 0;
  state_.fetches = 0;
  state_.draining = state_.unkindness.response_delayed = false;
  while (load(state_.oldest)) {
    const bool culprit = state_.failure != Status::success && state_.failed == state_.oldest;
    if (!complete(culprit ? state_.failure : Status::flushed)) return;
    state_.next = state_.unbegun = state_.oldest += request_.span;
  }
  // Not before: the culprit's explanation names the PSN that went unanswered.
  state_.start_at(state_.unsent_psn);
  state_.failure = Status::success;
}

[[gnu::cold, gnu::noinline]] void Requester::settle_outside_rts() {
  const QpState qp_state = connection_.state.load();
  if (qp_state == QpState::error || qp_state == QpState::sqe) {
    flush();
  } else if (qp_state == QpState::sqd && state_.draining && !begun(state_.oldest)) {
    state_.draining = false;
    if (parameters_.notify_when_drained) connection_.raise(EventType::send_queue_drained);
  } else if (qp_state < QpState::rts && load(state_.next)) {
    queue_.posted_early(request_);
  }
}

[[gnu::cold, gnu::noinline]] Instant Requester::deadline(Instant now) {
  const std::uint8_t timeout = parameters_.timeouts[connection_.paths().path];
  if (state_.unkindness.holds_back()) postpone();
  if (state_.timer == Timer::none) {
    if (state_.unacknowledged_psn == state_.unsent_psn || timeout == 0) return never;
    notice_migration();
    state_.set_timer(Timer::acknowledgement);
  }
  if (!state_.timer_started) {
    state_.timer_started = true;
    switch (state_.timer) {
      case Timer::acknowledgement:
        state_.deadline = now + acknowledgement_timeout(std::max(timeout, state_.least_timeout));
        break;
      case Timer::receiver_not_ready: state_.deadline = now + rnr_delay(state_.rnr_timer); break;
      default: state_.deadline = now + resume_delay;
    }
  }
  return state_.deadline;
}

[[gnu::cold, gnu::noinline]] Timer Requester::expire(Instant now) {
  if (!state_.timer_started || now < state_.deadline) return Timer::none;
  const Timer expired = state_.timer;
  state_.set_timer(Timer::none);
  if (state_.unkindness.withheld_turns != 0) --state_.unkindness.withheld_turns;
  const QpState qp_state = connection_.state.load();
  if (qp_state != QpState::rts && qp_state != QpState::sqd) return Timer::none;
  if (std::exchange(state_.unkindness.response_delayed, false)) go_back();
  if (expired == Timer::acknowledgement) retry();
  retire();
  return expired;
}

}  // namespace softhca::transport
