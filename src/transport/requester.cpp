#include "transport/requester.hpp"

#include <utility>

#include "transport/verdict.hpp"

namespace softhca::transport {

bool Requester::load(std::uint32_t index) {
  if (loaded_ == index) return true;
  loaded_.reset();
  if (!queue_.fetch(index, wqe_)) return false;
  loaded_ = index;
  psns_ = wqe_.malformed || traits(wqe_.opcode).local() ? 0 : count_psns();
  return true;
}

/// A program may have scribbled on a WQE since it was begun.
void Requester::load_begun(std::uint32_t index) {
  if (load(index)) return;
  wqe_.opcode = Opcode::no_op;
  wqe_.malformed = true;
  wqe_.signaled = false;
  wqe_.span = 1;
  wqe_.id = 0;
  wqe_.sges.clear();
  psns_ = 0;
}

[[gnu::flatten]] Requester::Step Requester::next_step(Burst& burst, std::uint32_t max_packets) {
  if (state_.timer > Timer::acknowledgement) return Step::none;
  const bool fresh = !begun(state_.next);
  const QpState qp_state = connection_.state.load(std::memory_order_acquire);
  if (qp_state != QpState::rts && (qp_state != QpState::sqd || fresh)) return Step::none;
  if (!load(state_.next)) return Step::none;
  // A local operation waits for its turn, so that going back never repeats it.
  const bool local = psns_ == 0;
  if (fresh && state_.oldest != state_.next && (local || must_wait())) return Step::none;

  Result<> ready = check_next();
  if (ready) ready = local ? execute_locally() : build(burst, max_packets);
  if (!ready) {
    fail_unsent(ready.error());
    return Step::none;
  }
  if (!local) return Step::burst;
  advance(0);
  retire();
  return Step::local_operation;
}

Result<> Requester::check_next() const {
  if (state_.next_packet != 0 && state_.next_packet >= psns_) {
    return refuse(reasons::MalformedEntry{state_.next});
  }
  if (state_.unkindness.condemned && state_.failed == state_.next) {
    return refuse(state_.last_failure);
  }
  return check_wqe(parameters_.type, parameters_, wqe_, state_.next);
}

[[gnu::cold, gnu::noinline]] Result<> Requester::execute_locally() {
  const memory::Bearer bearer = parameters_.as_requester();
  if (wqe_.opcode == Opcode::bind_window) return reach_.bind_window(bearer, wqe_.bind);
  if (wqe_.opcode == Opcode::local_invalidate) {
    return reach_.invalidate_window(bearer, Rkey{wqe_.immediate});
  }
  if (wqe_.opcode == Opcode::change_key) {
    return reach_.change_key(bearer, wqe_.target.key_change, wqe_.sges.view());
  }
  return wqe_.opcode == Opcode::copy ? copy_locally() : Result<>{};
}

Result<> Requester::copy_locally() {
  const auto length = static_cast<std::uint32_t>(wqe_.sges.length);
  memory::Extent target;
  SOFTHCA_TRY(gather(parameters_, wqe_, reach_, 0, length, extents_.data()));
  SOFTHCA_TRY(reach_.resolve(parameters_.as_requester(), raw(wqe_.rkey), Access::local_write,
                             raw(wqe_.remote_address), length, target));
  const memory::Copied copied = memory::copy(payload_of(target), {extents_.data(), 0, length});
  if (copied == memory::Copied::yes) return {};
  if (copied == memory::Copied::busy) return refuse(reasons::Busy{});
  return refuse(reasons::MemoryUnreachable{KeyUse::request, copied == memory::Copied::bad_source
                                                                ? extents_[0].address
                                                                : target.address});
}

void Requester::advance(std::uint32_t psns) {
  if (!begun(state_.next)) {
    if (psns == psns_) return state_.sent_whole(wqe_.span, psns);
    state_.unbegun = state_.next + wqe_.span;
  }
  state_.next_psn += psns;
  if (state_.next_psn > state_.unsent_psn) state_.unsent_psn = state_.next_psn;
  state_.next_packet += psns;
  if (state_.next_packet >= psns_) {
    state_.next += wqe_.span;
    state_.next_packet = 0;
  }
}

[[gnu::cold, gnu::noinline]] void Requester::fail_unsent(const Reason& reason) {
  if (reason.is<reasons::Busy>()) return postpone();
  // Otherwise it is found again once those before it have completed.
  if (state_.oldest == state_.next) fail(state_.next, reason);
}

bool Requester::complete(Status status) {
  if (state_.unkindness.withheld_turns != 0 && status == Status::success) [[unlikely]] {
    // It goes on sending, as if the acknowledgement were on its way.
    if (state_.timer == Timer::none) state_.set_timer(Timer::acknowledgement);
    return false;
  }
  if (queue_.complete(cqe_of(wqe_, state_.oldest, status))) return true;
  postpone();
  return false;
}

bool Requester::retire() {
  while (begun(state_.oldest)) {
    load_begun(state_.oldest);
    const Psn end = state_.oldest_psn + psns_;
    if (end > state_.unacknowledged_psn) break;
    if (wqe_.malformed) [[unlikely]] {
      fail(state_.oldest, reasons::MalformedEntry{state_.oldest});
      break;
    }
    if (signaled() && !complete(Status::success)) return false;
    state_.retire_oldest(wqe_.span, end);
  }
  return true;
}

[[gnu::cold, gnu::noinline]] void Requester::fail(std::uint32_t index, const Reason& reason) {
  // An unreliable QP goes on receiving.
  QpState now = connection_.state.load();
  const bool first = is_reliable(parameters_.type)
                         ? connection_.fail()
                         : (now == QpState::rts || now == QpState::sqd) &&
                               connection_.state.compare_exchange_strong(now, QpState::sqe);
  if (!first && state_.failure != Status::success) return;
  state_.unkindness.condemned = false;
  state_.failed = index;
  state_.failure = requester_status(reason);
  state_.last_failure = reason;
}

[[gnu::cold, gnu::noinline]] void Requester::flush() {
  state_.set_timer(Timer::none);
  if (!retire()) return;
  state_.next = state_.unbegun = state_.oldest;
  state_.next_packet = 0;
  state_.draining = state_.unkindness.response_delayed = false;
  while (load(state_.oldest)) {
    const bool culprit = state_.failure != Status::success && state_.failed == state_.oldest;
    if (!complete(culprit ? state_.failure : Status::flushed)) return;
    state_.next = state_.unbegun = state_.oldest += wqe_.span;
  }
  // Not before: the culprit's explanation names the PSN that went unanswered.
  state_.start_at(state_.unsent_psn);
  state_.failure = Status::success;
}

void Requester::settle() {
  const QpState qp_state = connection_.state.load();
  if (qp_state == QpState::error || qp_state == QpState::sqe) {
    flush();
  } else if (qp_state == QpState::sqd && state_.draining && !begun(state_.oldest)) {
    state_.draining = false;
    if (parameters_.notify_when_drained) connection_.raise(EventType::send_queue_drained);
  } else if (qp_state < QpState::rts && load(state_.next)) {
    queue_.posted_early(wqe_);
  }
}

std::optional<Duration> Requester::timeout() {
  constexpr Duration resume_delay = std::chrono::microseconds(500);
  return state_.timer == Timer::none ? std::nullopt : std::optional(resume_delay);
}

Instant Requester::deadline(Instant now) {
  if (state_.unkindness.holds_back()) postpone();
  const std::optional<Duration> length = timeout();
  if (!length) return never;
  if (!std::exchange(state_.timer_started, true)) state_.deadline = now + *length;
  return state_.deadline;
}

Timer Requester::expire(Instant now) {
  if (!state_.timer_started || now < state_.deadline) return Timer::none;
  const Timer expired = state_.timer;
  state_.set_timer(Timer::none);
  if (state_.unkindness.withheld_turns != 0) --state_.unkindness.withheld_turns;
  if (!may_send()) return Timer::none;
  timed_out(expired);
  retire();
  return expired;
}

}  // namespace softhca::transport
