// Turning answers and timeouts into completions and retries.
#include <algorithm>
#include <utility>

#include "base/big_endian.hpp"
#include "transport/rc/requester.hpp"
#include "transport/verdict.hpp"

namespace softhca::transport::rc {

Result<> check_response(const Parameters& parameters, const SendWqe& wqe, const Answer& answer,
                        std::uint32_t offset) {
  const bool atomic = answer.kind == Answer::Kind::atomic_data;
  if (!traits(wqe.opcode).fetches || atomic != is_atomic(wqe.opcode)) {
    return refuse(reasons::BadResponse{answer.psn.value()});
  }
  const std::uint32_t length = data_length(wqe, answer);
  const std::uint64_t expected = std::min<std::uint64_t>(
      std::uint64_t{answer.packets} * parameters.mtu, wqe.sges.length - offset);
  if (length != expected || packets_for(length, parameters.mtu) != answer.packets) {
    return refuse(reasons::MtuMismatch{answer.mtu, parameters.mtu});
  }
  return {};
}

Result<> place_response(const SendWqe& wqe, const Answer& answer, const Extents& extents) {
  // A ConnectX gives only words of 8 bytes in the host's order.
  const Be32 short_word(
      static_cast<std::uint32_t>(answer.kind == Answer::Kind::atomic_data ? answer.original : 0));
  const memory::Extent original = wqe.sges.length == sizeof short_word
                                      ? memory::extent_of(&short_word, sizeof short_word)
                                      : memory::extent_of(&answer.original, sizeof answer.original);
  const memory::Payload data =
      answer.kind == Answer::Kind::atomic_data ? memory::payload_of(original) : answer.payload;
  switch (memory::copy({extents.data(), 0, data.length}, data, memory::Order::last_byte_last)) {
    case memory::Copied::yes: return {};
    case memory::Copied::busy: return refuse(reasons::Busy{});
    case memory::Copied::source_gone: return refuse(reasons::None{});
    case memory::Copied::bad_source:
      return refuse(reasons::RefusedByPeer{Status::remote_access_error});
    default: return refuse(reasons::MemoryUnreachable{KeyUse::request, extents[0].address});
  }
}

/// The WQE that `psn` belongs to. It is left loaded, if it has begun.
Requester::Position Requester::locate(Psn psn) {
  Position position{state_.oldest, state_.oldest_psn};
  while (begun(position.index)) {
    load_begun(position.index);
    if (psn < position.psn + psns_) break;
    position = {position.index + wqe_.span, position.psn + psns_};
  }
  return position;
}

// NOLINTNEXTLINE(misc-no-recursion): once at most.
void Requester::receive(const Answer& answer) {
  if (!may_send() || answer.psn >= state_.unsent_psn) return;
  if (const std::int32_t seen = state_.unacknowledged_psn - answer.psn; seen > 0) {
    if (std::cmp_less(seen, answer.packets)) receive(answer.slice(seen, answer.packets - seen));
    return;
  }
  const bool fatal = answer.kind >= Answer::Kind::invalid_request;

  // Whatever else it says, an answer acknowledges all that came before it.
  if (!acknowledge_before(answer.kind == Answer::Kind::ack ? answer.psn + 1 : answer.psn)) {
    // It has passed the data of a read or an atomic, which is lost unless strict mode has kept it.
    if (!state_.unkindness.response_delayed) return retry_once();
    if (!fatal) return;
  }
  if (fatal) {
    fail(locate(answer.psn).index, reasons::RefusedByPeer{requester_status(answer.kind)});
  } else if (answer.kind == Answer::Kind::read_data || answer.kind == Answer::Kind::atomic_data) {
    receive_data(answer);
  } else if (answer.kind == Answer::Kind::receiver_not_ready) {
    receive_not_ready(answer);
  } else if (answer.kind == Answer::Kind::sequence_error) {
    retry_once();
  }
}

/// False if it had to stop at a read or atomic whose data never came.
bool Requester::acknowledge_before(Psn psn) {
  Psn reached = psn;
  if (recovery_.fetches != 0) {
    for (Position at = locate(state_.unacknowledged_psn); begun(at.index) && at.psn < psn;
         at = {at.index + wqe_.span, at.psn + psns_}) {
      load_begun(at.index);
      if (traits(wqe_.opcode).fetches) {
        reached = std::max(at.psn, state_.unacknowledged_psn);
        break;
      }
    }
  }
  if (reached > state_.unacknowledged_psn) progress_to(reached);
  return reached == psn;
}

void Requester::progress_to(Psn psn) {
  state_.unacknowledged_psn = psn;
  recovery_.retries = recovery_.rnr_retries = 0;
  recovery_.recovering = false;
  if (state_.timer == Timer::acknowledgement) state_.set_timer(Timer::none);
  if (state_.next_psn < psn) go_back();
  retire();
}

void Requester::receive_data(const Answer& answer) {
  const Position at = locate(answer.psn);
  if (!begun(at.index)) return;
  const auto done = static_cast<std::uint32_t>(answer.psn - at.psn);
  const bool ends = done + answer.packets == psns_;
  if (Unkindness& unkindness = state_.unkindness;
      unkindness.delays_response && unkindness.delayed_read == at.index && ends) {
    unkindness.delays_response = false;
    unkindness.response_delayed = true;
    return;
  }
  const std::uint32_t offset = done * parameters_.mtu;
  Result<> placed = check_response(parameters_, wqe_, answer, offset);
  if (placed) {
    placed = check_scatter(parameters_, wqe_, offset, data_length(wqe_, answer), reach_, extents_);
  }
  if (placed) placed = place_response(wqe_, answer, extents_);
  if (placed) {
    if (ends && recovery_.fetches != 0) --recovery_.fetches;
    progress_to(answer.psn + answer.packets);
    if (answer.cut_short) go_back();
  } else if (placed.error().is<reasons::Busy>()) {
    // The answers that follow will show a gap, which is no loss and uses up no retry.
    probe();
    postpone();
  } else if (!placed.error().is<reasons::None>()) {
    fail(at.index, placed.error());
  }
}

void Requester::probe() {
  recovery_.recovering = true;
  go_back();
}

[[gnu::cold]] void Requester::receive_not_ready(const Answer& answer) {
  if (state_.timer == Timer::receiver_not_ready) return;
  const std::uint32_t index = locate(answer.psn).index;
  state_.unkindness.not_ready_index = index;
  ++state_.unkindness.not_ready_count;
  if (parameters_.rnr_retry_count != retry_for_ever &&
      recovery_.rnr_retries++ >= parameters_.rnr_retry_count) {
    return fail(index, reasons::RnrRetriesExceeded{parameters_.rnr_retry_count});
  }
  ++recovery_.resends;
  recovery_.retries = 0;
  recovery_.rnr_timer = answer.rnr_timer;
  state_.set_timer(Timer::receiver_not_ready);
  go_back();
}

[[gnu::cold]] void Requester::go_back() {
  const Position at = locate(state_.unacknowledged_psn);
  state_.next = at.index;
  state_.next_packet = begun(at.index) ? state_.unacknowledged_psn - at.psn : 0;
  state_.next_psn = state_.unacknowledged_psn;
}

/// The peer or the consumer may have migrated the QP. What was lost on the old path does not count
/// against the new one.
bool Requester::notice_migration() {
  const std::uint8_t path = connection_.paths().path;
  if (std::exchange(recovery_.path, path) == path) return false;
  recovery_.retries = 0;
  return true;
}

[[gnu::cold]] void Requester::retry() {
  if (!notice_migration() && recovery_.retries++ >= parameters_.retry_count) {
    if (!connection_.migrate()) {
      return fail(locate(state_.unacknowledged_psn).index,
                  reasons::RetriesExceeded{parameters_.retry_count});
    }
    notice_migration();
  }
  ++recovery_.resends;
  if (state_.timer == Timer::acknowledgement) state_.set_timer(Timer::none);
  probe();
}

void Requester::retry_once() {
  if (!recovery_.recovering && state_.timer != Timer::receiver_not_ready) retry();
}

std::optional<Duration> Requester::timeout() {
  const std::uint8_t code = parameters_.timeouts[connection_.paths().path];
  if (state_.timer == Timer::none && state_.unacknowledged_psn != state_.unsent_psn && code != 0) {
    notice_migration();
    state_.set_timer(Timer::acknowledgement);
  }
  if (state_.timer == Timer::acknowledgement) {
    return acknowledgement_timeout(std::max(code, recovery_.least_timeout));
  }
  if (state_.timer == Timer::receiver_not_ready) return rnr_delay(recovery_.rnr_timer);
  return transport::Requester::timeout();
}

void Requester::timed_out(Timer timer) {
  if (std::exchange(state_.unkindness.response_delayed, false)) go_back();
  if (timer == Timer::acknowledgement) retry();
}

}  // namespace softhca::transport::rc
