// Carrying out a plan: the memory access, then the QP's state, the CQE and the answer.
#pragma once

#include "transport/rc/responder.hpp"

namespace softhca::transport::rc {

template <class Queue>
Result<> Responder::commit(Queue& queue, const Burst& burst, const Origin& origin, const Plan& plan,
                           Answer& answer) {
  const OpcodeTraits& kind = traits(burst.opcode);
  const bool delivered = kind.sends && burst.first && burst.last &&
                         burst.opcode != Opcode::send_with_invalidate &&
                         queue.deliver(plan.memory[0], {}, burst.payload,
                                       cqe_of(burst, plan, origin, burst.payload.length));
  if (!delivered) SOFTHCA_TRY(execute(burst, plan, answer));

  const std::uint32_t received = offset_of(burst) + burst.payload.length;
  sequence_.expected_psn = burst.psn + (kind.fetches ? answer.packets : burst.packets);
  sequence_.nak_sent = false;
  if (burst.last) {
    sequence_.message = Message::none;
    ++state_.message_count;
    if (kind.consumes_receive && !delivered) queue.complete(cqe_of(burst, plan, origin, received));
  } else {
    sequence_.message = kind.sends ? Message::send : Message::write;
    sequence_.received = received;
    if (kind.writes && burst.first) {
      sequence_.write_address = burst.address;
      sequence_.write_key = burst.rkey;
      sequence_.write_length = burst.total_length;
    }
  }
  if (kind.fetches) {
    answer.msn = state_.message_count;
  } else if (reliable() && burst.wants_ack) {
    respond(answer, Answer::Kind::ack, sequence_.expected_psn - 1);
  }
  return {};
}

inline Result<> Responder::execute(const Burst& burst, const Plan& plan, Answer& answer) {
  if (traits(burst.opcode).writes) return write(burst, plan);
  if (traits(burst.opcode).sends) {
    SOFTHCA_TRY(scatter(plan.memory, burst.payload));
    if (burst.opcode != Opcode::send_with_invalidate) return {};
    return reach_.invalidate_window({KeyUse::remote, plan.receive.domain, parameters_.number},
                                    Rkey{burst.immediate});
  }
  if (burst.opcode == Opcode::read) {
    respond_to_read(answer, burst, plan);
  } else if (is_atomic(burst.opcode)) {
    const memory::AtomicOperation operation = burst.atomic;
    SOFTHCA_LET(original, is_masked(burst.opcode) ? reach_.apply(plan.memory[0], operation,
                                                                 memory::Payload{burst.payload})
                                                  : reach_.apply(plan.memory[0], operation));
    atomics_[sequence_.next_atomic++ % atomics_.size()] = {burst.psn, original};
    if (sequence_.atomics_kept < atomics_.size()) ++sequence_.atomics_kept;
    respond(answer, Answer::Kind::atomic_data, burst.psn);
    answer.original = original;
  } else {
    if (burst.opcode == Opcode::atomic_write) {
      SOFTHCA_TRY(reach_.replace(plan.memory[0], burst.atomic.swap_or_add));
    }
    respond(answer, Answer::Kind::read_data, burst.psn);
  }
  return {};
}

inline Result<> Responder::write(const Burst& burst, const Plan& plan) {
  const memory::Copied copied = place_write(mode_, parameters_, state_, reach_, burst, plan);
  const RemoteAddress start = burst.first ? burst.address : sequence_.write_address;
  return check_copy(copied, KeyUse::remote, raw(start) + offset_of(burst));
}

inline void Responder::respond(Answer& answer, Answer::Kind kind, Psn psn) const {
  answer.kind = kind;
  answer.migrated = connection_.migrated();
  answer.first = answer.last = true;
  answer.cut_short = false;
  answer.rnr_timer = parameters_.min_rnr_timer;
  answer.psn = psn;
  answer.packets = 1;
  answer.mtu = parameters_.mtu;
  answer.msn = state_.message_count;
  answer.payload = {};
}

inline void Responder::respond_to_read(Answer& answer, const Burst& burst, const Plan& plan) const {
  respond(answer, Answer::Kind::read_data, burst.psn);
  answer.packets = packets_for(burst.total_length, parameters_.mtu);
  answer.payload = {plan.memory.data(), 0, burst.total_length};
}

}  // namespace softhca::transport::rc
