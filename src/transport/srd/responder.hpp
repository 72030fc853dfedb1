// The receiving half of an SRD QP. Each packet is complete in itself, so it keeps no state, and no
// refusal fails the QP. `Queue` is a ReceiveQueue, or one whose type is known.
#pragma once

#include "transport/responder.hpp"

namespace softhca::transport::srd {

/// In order: the state and the Q_Key; for RDMA the sender and the rkey; then the receive.
template <class Queue>
Result<> check(Mode mode, const Connection& connection, Queue& queue, memory::Reach& reach,
               const Burst& burst, const Origin& origin, Plan& plan) {
  const Parameters& parameters = connection.parameters;
  const OpcodeTraits& kind = traits(burst.opcode);
  plan.has_receive = false;
  SOFTHCA_TRY(check_state(connection));
  if (burst.qkey != parameters.qkey) [[unlikely]] {
    return refuse(reasons::QkeyMismatch{burst.qkey, parameters.qkey});
  }
  if (kind.sends) {
    SOFTHCA_TRY(find_receive(queue, burst, plan));
    return check_scatter(parameters, plan.receive, reach, 0, burst.payload.length, plan.memory);
  }
  if (origin.lid == no_address_handle) return refuse(reasons::UnknownPeer{});
  SOFTHCA_TRY(check_remote_range(mode, parameters, parameters.domain, reach, kind.needs, burst.rkey,
                                 burst.address, burst.total_length, plan));
  return kind.consumes_receive ? find_receive(queue, burst, plan) : Result<>{};
}

/// An answer to the burst, without data. An ACK names the last of its packets.
inline void respond(const Burst& burst, Answer::Kind kind, Answer& answer) {
  answer = {.kind = kind,
            .migrated = true,
            .first = true,
            .last = true,
            .psn = burst.psn + (kind == Answer::Kind::read_data ? 0 : burst.packets - 1),
            .packets = 1,
            .mtu = burst.mtu,
            .msn = burst.message};
}

/// Only memory can make it refuse. Read data in the answer lies in `plan`.
template <class Queue>
Result<> commit(Mode mode, const Connection& connection, ResponderState& state, Queue& queue,
                memory::Reach& reach, const Burst& burst, const Origin& origin, const Plan& plan,
                Answer& answer) {
  const OpcodeTraits& kind = traits(burst.opcode);
  const auto cqe = [&] { return cqe_of(burst, plan, origin, burst.offset + burst.payload.length); };
  if (kind.writes) {
    SOFTHCA_TRY(check_copy(place_write(mode, connection.parameters, state, reach, burst, plan),
                           KeyUse::remote, raw(burst.address)));
    if (kind.consumes_receive) queue.complete(cqe());
  } else if (kind.sends && !queue.deliver(plan.memory[0], {}, burst.payload, cqe())) {
    SOFTHCA_TRY(scatter(plan.memory, burst.payload));
    queue.complete(cqe());
  }
  ++state.message_count;
  respond(burst, kind.fetches ? Answer::Kind::read_data : Answer::Kind::ack, answer);
  if (kind.fetches) {
    answer.packets = packets_for(burst.total_length, burst.mtu);
    answer.payload = {plan.memory.data(), 0, burst.total_length};
  }
  return {};
}

/// Checks, and then commits or refuses. It is the link that answers a refusal, since a QP that does
/// not exist has to be answered for too.
inline Outcome receive(Connection& connection, ResponderState& state, ResponderRecords& records,
                       ReceiveQueue& queue, memory::Reach& reach, const Burst& burst,
                       const Origin& origin, Plan& plan, Answer& answer) {
  constexpr Mode mode{QpType::srd, true};
  Result<> done = check(mode, connection, queue, reach, burst, origin, plan);
  if (done) done = commit(mode, connection, state, queue, reach, burst, origin, plan, answer);
  if (done) return Outcome::accepted;
  return refuse_burst(connection, records, queue, burst, plan, done.error());
}

}  // namespace softhca::transport::srd
