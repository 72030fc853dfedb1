#include "transport/responder.hpp"

#include <utility>

#include "transport/verdict.hpp"

namespace softhca::transport {

[[gnu::cold, gnu::noinline]] Outcome refuse_burst(Connection& connection, ResponderRecords& records,
                                                  ReceiveQueue& queue, const Burst& burst,
                                                  const Plan& plan, const Reason& reason) {
  using namespace reasons;
  if (reason.is<Busy>()) return Outcome::busy;
  // A failed QP keeps the reason that it failed for.
  if (connection.state.load() != QpState::error) records.last_refusal = reason;
  const auto unreachable = reason.as<MemoryUnreachable>();
  if (unreachable && unreachable->use == KeyUse::request) return Outcome::bad_source;
  if (reason.is<PeerNotReady>() || reason.is<NoReceive>() || reason.is<OutOfSequence>()) {
    return Outcome::refused;
  }

  // An unreliable QP fails only for a fault of its own receive, and an SRD QP not even then.
  const ResponderVerdict verdict = responder_verdict(reason);
  const bool bad_receive = verdict.status == Status::local_length_error ||
                           verdict.status == Status::local_protection_error ||
                           reason.is<Injected>();
  if (!is_reliable(connection.parameters.type) && !bad_receive) return Outcome::refused;

  // It goes on serving its other initiators.
  if (connection.parameters.type == QpType::dc_target) {
    if (plan.has_receive) {
      queue.complete({.status = verdict.status, .opcode = burst.opcode, .id = plan.receive.id});
    }
    return Outcome::failed;
  }
  records.failure = reason;
  queue.failed(burst, reason, plan.has_receive ? verdict.status : Status::success);
  if (connection.parameters.type != QpType::srd) connection.fail();
  if (plan.has_receive) {
    queue.complete({.status = verdict.status, .opcode = burst.opcode, .id = plan.receive.id});
  } else {
    connection.raise(verdict.event);
  }
  return Outcome::failed;
}

[[gnu::cold]] bool flush_receives(Connection& connection, ResponderState& state,
                                  ReceiveQueue& queue) {
  for (ReceiveWqe receive;;) {
    const ReceiveQueue::Found found = queue.take_own(receive);
    if (found == ReceiveQueue::Found::busy) return false;
    if (found != ReceiveQueue::Found::yes) break;
    queue.complete({.status = Status::flushed, .id = receive.id});
  }
  if (connection.parameters.shared_receives && !std::exchange(state.last_wqe_reported, true)) {
    connection.raise(EventType::last_wqe_reached);
  }
  return true;
}

}  // namespace softhca::transport
