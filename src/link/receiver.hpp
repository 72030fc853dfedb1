// A QP that a packet has reached, with its responder locked. Every link delivers through it.
#pragma once

#include "link/admission.hpp"
#include "link/link.hpp"
#include "queues/receive_queue.hpp"

namespace softhca::link {

/// Its sequence and its answered atomics lie with `keeper`, a QP of `adapter`.
inline transport::rc::Responder responder_of(transport::Mode mode, QpRecord& qp,
                                             memory::Reach& reach, AdapterState& adapter,
                                             QpRecord& keeper) {
  return {mode,
          qp.connection,
          qp.receiving.state,
          keeper.receiving.rc,
          adapter.atomic_histories[adapter.index_of_qp(raw(keeper.connection.parameters.number))],
          reach};
}
inline transport::rc::Responder responder_of(transport::Mode mode, AdapterState& adapter,
                                             QpRecord& qp, memory::Reach& reach) {
  return responder_of(mode, qp, reach, adapter, qp);
}

class Receiver {
 public:
  /// The caller holds the QP's receiving lock.
  Receiver(const Environment& environment, LeasedExecutor& executor, AdapterState& on, QpRecord& of)
      : adapter(on),
        qp(of),
        lease_(executor.lease),
        reach_(executor.reach(on)),
        view_(queues::receive_view(environment, on, of)),
        queue_(queues::receive_queue_of(view_, lease_)) {}

  /// False while a lock is busy that it needs to finish a dead holder's step.
  bool catch_up() { return queues::catch_up(view_, lease_); }
  /// Comes before `receive`. False: `refusal` says why.
  bool admit(const Source& source);
  /// `grh` is null unless it is a datagram that had one. Read data in the answer is good while this
  /// object lasts. The outcome is never `failed`, but `refused`.
  Outcome receive(const Burst& burst, transport::Origin origin, const wire::Grh* grh,
                  Answer& answer);
  /// Counts what was not accepted, and sets off the flush and the events that it has caused.
  void conclude(Outcome outcome, Answer::Kind nak);
  /// In the error state. False if it must be called again.
  bool flush() { return transport::flush_receives(qp.connection, qp.receiving.state, queue_); }

  [[nodiscard]] const Reason& refusal() const { return qp.receiving.records.last_refusal; }
  transport::rc::Responder responder() {
    return responder_of(queues::mode_of(qp), qp, reach_, *keepers_adapter_, *keeper_);
  }
  /// For a DC target. The caller holds the initiator's sending lock.
  void use_sequence_of(AdapterState& its_adapter, QpRecord& initiator) {
    keepers_adapter_ = &its_adapter;
    keeper_ = &initiator;
  }

  AdapterState& adapter;
  QpRecord& qp;

 private:
  AdapterState* keepers_adapter_ = &adapter;
  QpRecord* keeper_ = &qp;
  memory::Lease& lease_;
  memory::Reach reach_;
  queues::QueueView view_;
  queues::ReceiveQueue<> queue_;
  std::uint16_t pkey_index_ = 0;
  std::uint8_t from_adapter_ = 0;
  transport::Plan plan_;
};

/// Whether the QP exists and its program lives. The caller holds one of its locks.
bool is_alive(const Environment& environment, const QpRecord& qp, std::uint32_t identity);

enum class Reached : std::uint8_t { yes, busy, no_such_qp, in_error };

/// Runs `use(receiver)`, if there is such a QP and it can take packets now.
template <class Use>
Reached with_receiver(const Environment& environment, LeasedExecutor& executor,
                      AdapterState& adapter, std::uint32_t identity, Use use) {
  QpRecord& qp = adapter.qp(identity);
  if (identity == 0 || qp.identity.load() != identity) return Reached::no_such_qp;
  if (qp.wanted.load(std::memory_order_relaxed)) return Reached::busy;
  const Locked locked(qp.receiving.lock, environment.site().locker);
  if (!locked) return Reached::busy;
  if (!is_alive(environment, qp, identity)) return Reached::no_such_qp;
  Receiver receiver(environment, executor, adapter, qp);
  if (locked.inherited() && !receiver.catch_up()) return Reached::busy;
  if (qp.connection.state.load() == QpState::error) return Reached::in_error;
  use(receiver);
  return Reached::yes;
}

}  // namespace softhca::link
