// What becomes of a burst that fails a check: a NAK, silence, or a duplicate's answer.
#include "transport/rc/responder.hpp"

#include <utility>

#include "transport/rc/responder_checks.hpp"
#include "transport/rc/responder_commit.hpp"
#include "transport/verdict.hpp"

namespace softhca::transport::rc {

// NOLINTNEXTLINE(misc-no-recursion): on a part of the burst, twice at most.
Outcome Responder::receive(ResponderRecords& records, ReceiveQueue& queue, const Burst& burst,
                           const Origin& origin, Plan& plan, Answer& answer) {
  const auto receive_part = [&](std::uint32_t skipped, std::uint32_t end) {
    return receive(records, queue, burst.slice(skipped, end - skipped), origin, plan, answer);
  };
  answer.kind = Answer::Kind::none;
  if (!sequence_.established && check_state(connection_)) {
    sequence_.established = true;
    if (connection_.state.load() == QpState::rtr) {
      connection_.raise(EventType::communication_established);
    }
  }
  const std::int32_t seen = reliable() ? sequence_.expected_psn - burst.psn : 0;
  if (seen > 0 && std::cmp_less(seen, burst.packets)) return receive_part(seen, burst.packets);
  if (seen == 0 && burst.opcode == Opcode::write_with_immediate && burst.packets > 1) {
    // The packets before the last land even if there is no receive.
    const Outcome outcome = receive_part(0, burst.packets - 1);
    return outcome == Outcome::accepted ? receive_part(burst.packets - 1, burst.packets) : outcome;
  }

  Result<> done = check(queue, burst, plan);
  if (done) done = commit(queue, burst, origin, plan, answer);
  if (done) return Outcome::accepted;
  if (seen > 0 && done.error().is<reasons::OutOfSequence>()) {
    done = replay(queue, burst, plan, answer);
    if (done) return Outcome::duplicate;
  }
  const Outcome outcome = refuse_burst(connection_, records, queue, burst, plan, done.error());
  if (outcome < Outcome::busy) answer_refusal(burst, done.error(), outcome, answer);
  return outcome;
}

[[gnu::cold]] void Responder::answer_refusal(const Burst& burst, const Reason& reason,
                                             Outcome outcome, Answer& answer) {
  if (!reliable()) {
    sequence_.message = Message::none;
  } else if (outcome == Outcome::failed) {
    respond(answer, responder_verdict(reason).nak, burst.psn);
  } else if (reason.is<reasons::NoReceive>()) {
    sequence_.nak_sent = true;
    respond(answer, Answer::Kind::receiver_not_ready, burst.psn);
  } else if (reason.is<reasons::OutOfSequence>() && !sequence_.nak_sent) {
    answer = ask_to_resend();
  }
}

Answer Responder::ask_to_resend() {
  sequence_.nak_sent = true;
  Answer answer{};
  respond(answer, Answer::Kind::sequence_error, sequence_.expected_psn);
  return answer;
}

/// A read is carried out again. Anything else only gets its answer again.
[[gnu::cold]] Result<> Responder::replay(ReceiveQueue& queue, const Burst& burst, Plan& plan,
                                         Answer& answer) const {
  if (burst.opcode == Opcode::read) {
    SOFTHCA_TRY(check_request(queue, burst, plan));
    respond_to_read(answer, burst, plan);
  } else if (is_placement(burst.opcode)) {
    respond(answer, Answer::Kind::read_data, burst.psn);
  } else if (is_atomic(burst.opcode)) {
    // Newest first: after a whole lap of PSNs an old record may have the same one.
    for (unsigned age = 1; age <= sequence_.atomics_kept; ++age) {
      const AnsweredAtomic& record = atomics_[(sequence_.next_atomic - age) % atomics_.size()];
      if (record.psn != burst.psn) continue;
      respond(answer, Answer::Kind::atomic_data, burst.psn);
      answer.original = record.original;
      break;
    }
  } else if (burst.wants_ack) {
    respond(answer, Answer::Kind::ack, sequence_.expected_psn - 1);
  }
  return {};
}

}  // namespace softhca::transport::rc
