// Turning answers and timeouts into completions and retries.
#include <algorithm>

#include "transport/srd/requester.hpp"
#include "transport/verdict.hpp"

namespace softhca::transport::srd {
namespace {

using namespace std::chrono_literals;
using Stage = Flight::Stage;

/// A peer that stays silent is given up after about 5 s. A stall is reported after about 1 s.
constexpr std::uint8_t most_silences = 40;
constexpr std::uint8_t silences_of_a_stall = 12;
constexpr std::uint8_t rnr_naks_of_a_stall = 80;

bool waits(const Flight& flight) {
  return flight.stage == Stage::not_ready ||
         (flight.stage == Stage::sending && flight.next > flight.acknowledged.base);
}

/// Each wait is twice the last, up to a limit. It ends at a multiple of its length, so that many
/// flights share one timer.
Instant end_of_wait(const Flight& flight, Instant now) {
  const Duration wait = flight.stage == Stage::not_ready
                            ? Duration(50us) * (1 << std::min<int>(flight.rnr_naks, 8))
                            : Duration(4ms) * (1 << std::min<int>(flight.silences, 5));
  return Instant(((now.time_since_epoch() + wait / 2) / wait + 1) * wait);
}

}  // namespace

Status status_for_refusal(const Reason& refusal) {
  using namespace reasons;
  if (refusal.is<UnknownPeer>()) return Status::remote_operation_error;
  if (refusal.is<ReceiveTooSmall>()) return Status::remote_invalid_request;
  if (!refusal.is<KeyRefused>() && !refusal.is<MemoryUnreachable>() && !refusal.is<Injected>()) {
    return Status::no_remote_qp;
  }
  const Answer::Kind nak = responder_verdict(refusal).nak;
  // The fault lies with the receive, which no status says.
  return nak == Answer::Kind::operation_error ? Status::bad_response : requester_status(nak);
}

Flight* Requester::find(std::uint32_t index, Psn psn) {
  const auto is_it = [&](const Flight& flight) {
    return flight.index == index && flight.stage < Stage::done &&
           static_cast<std::uint32_t>(psn - flight.psn) < flight.packets;
  };
  const std::span all = flights();
  if (cursor_ < all.size() && is_it(all[cursor_])) return &all[cursor_];
  const auto found = std::ranges::find_if(all, is_it);
  return found != all.end() ? &*found : nullptr;
}

void Requester::receive(const Answer& answer) {
  Flight* flight = may_send() ? find(answer.msn, answer.psn) : nullptr;
  if (flight == nullptr) return;
  recovery_.note_answer(flight->request.gid);
  const auto packet = static_cast<std::uint32_t>(answer.psn - flight->psn);
  if (answer.kind == Answer::Kind::receiver_not_ready) {
    // A later try may have got through while this answer was on its way.
    const bool overtaken = flight->arrived.has(packet) || !flight->refusal.is<reasons::None>();
    if (flight->stage == Stage::sending && !overtaken) receive_not_ready(*flight);
    return;
  }
  if (answer.kind > Answer::Kind::read_data) {
    return fail(*flight, reasons::RefusedByPeer{status_for_refusal(flight->refusal)});
  }

  const bool is_data = answer.kind == Answer::Kind::read_data;
  if (answer.packets == 1 && is_data && flight->acknowledged.has(packet)) return;
  if (const Result<> placed = is_data ? place(*flight, answer) : Result<>{}; !placed) {
    // None: the responder has died half way, and the next try will find that out.
    if (!placed.error().is<reasons::Busy>() && !placed.error().is<reasons::None>()) {
      return fail(*flight, placed.error());
    }
    flight->next = packet;
    return postpone();
  }
  // An ACK is for all that has arrived, so a later one makes up for one that is lost.
  if (is_data) {
    flight->acknowledged.add(packet, answer.packets);
  } else {
    flight->acknowledged.add(0, std::min(flight->arrived.base, packet + 1));
    flight->acknowledged.add(packet, 1);
  }
  flight->silences = 0;
  flight->due = {};
  if (flight->acknowledged.base >= flight->packets) finish(*flight, Status::success);
}

Result<> Requester::place(const Flight& flight, const Answer& answer) {
  load(flight);
  const auto offset = static_cast<std::uint32_t>(answer.psn - flight.psn) * piece_size(parameters_);
  if (wqe_.opcode != Opcode::read || wqe_.inlined ||
      std::uint64_t{offset} + answer.payload.length > wqe_.sges.length) {
    return refuse(reasons::BadResponse{answer.psn.value()});
  }
  SOFTHCA_TRY(
      rc::check_scatter(parameters_, wqe_, offset, answer.payload.length, reach_, extents_));
  return rc::place_response(wqe_, answer, extents_);
}

void Requester::receive_not_ready(Flight& flight) {
  const std::uint8_t retries = parameters_.rnr_retry_count;
  // With a limit, RNR is the program's flow control, which strict mode leaves alone.
  if (retries == rc::retry_for_ever) {
    state_.unkindness.not_ready_index = flight.index;
    ++state_.unkindness.not_ready_count;
  } else if (flight.rnr_naks >= retries) {
    return fail(flight, reasons::RnrRetriesExceeded{retries});
  }
  if (flight.rnr_naks != UINT8_MAX && ++flight.rnr_naks == rnr_naks_of_a_stall) {
    load(flight);
    queue_.troubled(wqe_, Status::success, reasons::NoReceive{});
  }
  flight.stage = Stage::not_ready;
  flight.silences = 0;
  flight.due = {};
}

void Requester::note_silence(Flight& flight) {
  const reasons::NoResponse silence{recovery_.has_answered(flight.request.gid)};
  if (++flight.silences >= most_silences) return fail(flight, silence);
  if (flight.silences != silences_of_a_stall) return;
  load(flight);
  queue_.troubled(wqe_, Status::success, silence);
}

void Requester::timed_out(Timer /*timer*/) {
  has_waited_ = true;
  for (Flight& flight : flights()) {
    if (!waits(flight) || flight.due == Instant{} || flight.due > state_.deadline) continue;
    flight.due = {};
    flight.next = flight.acknowledged.base;
    if (std::exchange(flight.stage, Stage::sending) == Stage::sending) note_silence(flight);
  }
}

Instant Requester::deadline(Instant now) {
  const Flight* first = nullptr;
  for (Flight& flight : flights()) {
    if (!waits(flight)) continue;
    if (flight.due == Instant{}) flight.due = end_of_wait(flight, now);
    if (first == nullptr || flight.due < first->due) first = &flight;
  }
  if (first == nullptr || state_.unkindness.holds_back()) postpone();
  if (first == nullptr || state_.timer == Timer::resume) return transport::Requester::deadline(now);
  state_.timer = first->stage == Stage::sending ? Timer::acknowledgement : Timer::retry;
  state_.timer_started = true;
  return state_.deadline = first->due;
}

[[gnu::cold]] void Requester::fail(Flight& flight, const Reason& reason) {
  const Status status = requester_status(reason);
  const bool refused = !flight.refusal.is<reasons::None>() && reason.is<reasons::RefusedByPeer>();
  state_.last_failure = reason;
  load(flight);
  queue_.troubled(wqe_, status, refused ? flight.refusal : reason);
  finish(flight, status);
}

void Requester::finish(Flight& flight, Status status) {
  flight.stage = Stage::done;
  flight.status = status;
  if (!shuffle_) report(flight);
}

/// False if its CQE has to wait.
bool Requester::report(Flight& flight) {
  if (state_.unkindness.withheld_turns != 0 && flight.status == Status::success) return false;
  load(flight);
  Cqe cqe = cqe_of(wqe_, flight.index, flight.status);
  cqe.never_answered = !recovery_.has_answered(flight.request.gid);
  if (!queue_.complete(cqe)) return postpone(), false;
  flight.stage = Stage::reported;
  return true;
}

void Requester::drop_reported() {
  const std::span all = flights();
  const auto end = std::remove_if(
      all.begin(), all.end(), [](const Flight& flight) { return flight.stage == Stage::reported; });
  recovery_.flights = static_cast<std::uint32_t>(end - all.begin());
  cursor_ = 0;
}

void Requester::settle() {
  // No read waits for its response here: the shuffle lets later requests pass it.
  state_.unkindness.delays_response = false;
  if (shuffle_) shuffle();
  for (Flight& flight : flights()) {
    if (flight.stage < Stage::done && !may_send()) {
      flight.stage = Stage::done;
      flight.status = Status::flushed;
    }
    if (flight.stage >= Stage::done && flight.stage != Stage::reported) report(flight);
  }
  drop_reported();
  if (!exhausted_) postpone();
  if (state_.timer != Timer::resume) {
    state_.set_timer(flights().empty() ? Timer::none : Timer::retry);
  }
  if (flights().empty()) transport::Requester::settle();
}

}  // namespace softhca::transport::srd
