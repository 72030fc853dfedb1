#include "transport/dc/responder.hpp"

#include <utility>

#include "transport/dc/requester.hpp"

namespace softhca::transport::dc {

bool lets_in(const Gate& gate, rc::Sequence& sequence, ResponderRecords& records,
             const Burst& burst, Answer& answer) {
  // Duplicates, and packets after a gap, change nothing and get RC's answers.
  const std::int32_t seen = sequence.expected_psn - burst.psn;
  if (seen < 0 || std::cmp_greater_equal(seen, burst.packets)) return true;
  const auto turn_away = [&](Answer::Kind kind, const Reason& reason) {
    records.last_refusal = reason;
    sequence.nak_sent = true;
    answer = Answer{.migrated = true, .rnr_timer = target_is_taken, .mtu = burst.mtu}.without_data(
        kind, sequence.expected_psn);
    return false;
  };
  if (gate.presented_key != gate.key) {
    return turn_away(Answer::Kind::access_error,
                     reasons::DcKeyMismatch{gate.presented_key, gate.key});
  }
  if (gate.taken && traits(burst.opcode).consumes_receive) {
    return turn_away(Answer::Kind::receiver_not_ready, reasons::NoReceive{});
  }
  return true;
}

}  // namespace softhca::transport::dc
