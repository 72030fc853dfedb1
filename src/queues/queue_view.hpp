// One half of a QP as this process reaches it: a work queue's ring, and the CQ that it feeds.
#pragma once

#include "queues/environment.hpp"

namespace softhca::queues {

struct CqView {
  adapter::CqRecord* record;
  /// It holds while the record has counted this many resizes.
  adapter::RingView ring;
  std::uint32_t resizes = UINT32_MAX;
};

/// For the holder of that half's lock. It may be kept until the QP is reset or destroyed.
struct QueueView {
  const Environment* environment;
  AdapterState* adapter;
  QpRecord* qp;
  /// Empty if there is none, or this process cannot map it.
  adapter::RingView ring;
  CqView cq;

  /// With the CQ's lock: maps its ring, and recovers it if the lock was inherited. False if it
  /// cannot be mapped.
  bool refresh_cq(bool inherited);

  /// The CQEs that wait in the QP's process's receive slots come before any other receive's.
  [[nodiscard]] bool place_waiting() const { return environment->site().place_waiting(qp->owner); }

  /// Runs `write()` with the CQ locked and mapped. False if it is busy.
  template <class Write>
  bool with_cq(Write write) {
    const Locked locked(cq.record->lock, environment->site().locker);
    if (!locked) [[unlikely]] {
      return false;
    }
    if (locked.inherited() || cq.resizes != cq.record->resizes) [[unlikely]] {
      if (!refresh_cq(locked.inherited())) return false;
    }
    write();
    return true;
  }

  /// The same for a QP's CQE, which comes after those that wait in the slots if `in_turn`.
  template <class Write>
  bool with_cq_after_slots(bool in_turn, Write write) {
    const Locker& locker = environment->site().locker;
    std::optional<Locked> visit;
    if (cq.record->owner != locker.self && !visit.emplace(cq.record->visitor, locker)) return false;
    return (!(in_turn || visit) || place_waiting()) && with_cq(write);
  }

  [[nodiscard]] adapter::CompletionContext context(bool is_send) const {
    adapter::CompletionContext made{.qp = Qpn{qp->identity.load(std::memory_order_relaxed)},
                                    .is_send = is_send,
                                    .handle = qp->completion_handle};
    if (cq.record->timestamps) [[unlikely]] {
      made.timestamp = environment->surroundings().now().time_since_epoch().count();
    }
    return made;
  }
};

QueueView send_view(const Environment& environment, AdapterState& adapter, QpRecord& qp);
QueueView receive_view(const Environment& environment, AdapterState& adapter, QpRecord& qp);

}  // namespace softhca::queues
