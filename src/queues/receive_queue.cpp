// SRQs, and the steps that a busy CQ or a dead process has left unfinished.
#include "queues/receive_queue.hpp"

#include <cstring>

namespace softhca::queues {
namespace {

using adapter::Hold;
using adapter::RingView;
using adapter::SrqRecord;

bool is_xrc(const QpRecord& qp) { return qp.connection.parameters.type == QpType::xrc_target; }

/// The dead holder's step counts if it moved the cursor.
void recover(AdapterState& adapter, SrqRecord& srq) {
  const std::uint32_t taker = srq.intent.qp.load();
  if (taker != 0 && srq.intent.before != srq.cursor.load().consumed) {
    adapter.qp(taker).receiving.hold.store(srq.intent.hold);
  }
  srq.intent.qp.store(0);
}

/// Reserves the SRQ's next WQE for the QP.
Found pop(const QueueView& view, SrqRecord& srq, Srqn number, const RingView& ring) {
  const adapter::Codec& codec = view.environment->codec_of(*view.adapter);
  QpRecord& qp = *view.qp;
  const Locked locked(srq.lock, view.environment->site().locker);
  if (!locked) return Found::busy;
  if (locked.inherited()) recover(*view.adapter, srq);
  if (qp.receiving.hold.load().from_srq) return Found::yes;

  const adapter::ReceiveCursor cursor = srq.cursor.load(std::memory_order_relaxed);
  const std::uint32_t limit = srq.limit.load(std::memory_order_relaxed);
  if (srq.posted - cursor.consumed <= limit) {
    srq.posted = cursor.consumed + codec.receives_posted(ring, cursor.consumed);
    if (srq.posted == cursor.consumed) return Found::empty;
  }
  const Hold hold{cursor.slot, static_cast<std::uint16_t>(number), true, false};
  if (srq.ring.reports_progress) {
    std::memcpy(view.ring.entries, ring.entry(cursor.slot),
                std::size_t{1} << std::min(ring.log_stride, view.ring.log_stride));
  }
  srq.intent.before = cursor.consumed;
  srq.intent.hold = hold;
  srq.intent.qp.store(raw(qp.connection.parameters.number), std::memory_order_release);
  const std::uint32_t next = codec.next_shared_slot(ring, cursor.slot);
  srq.cursor.store({cursor.consumed + 1, next}, std::memory_order_release);
  // It has to come from the consumer's cache.
  if (srq.posted - cursor.consumed > 1) __builtin_prefetch(ring.entry(next));
  qp.receiving.hold.store(hold, std::memory_order_release);
  srq.intent.qp.store(0, std::memory_order_release);
  codec.report_progress(ring, cursor.consumed + 1);

  if (srq.posted - (cursor.consumed + 1) < limit && srq.limit.exchange(0) != 0) [[unlikely]] {
    view.adapter->srqs_to_attend.add(raw(number));
    view.environment->delegate(*view.adapter, qp);
  }
  return Found::yes;
}

}  // namespace

/// A packet on a real link is in flight for a while, which forgives a receive posted a moment late.
[[gnu::cold, gnu::noinline]] std::uint32_t await_receive(const QueueView& view,
                                                         const RingView& ring,
                                                         std::uint32_t consumed) {
  const Duration flight_time = view.environment->tuning().flight_time;
  if (flight_time == Duration{} || std::exchange(view.qp->receiving.starved, true)) return 0;
  const adapter::Codec& codec = view.environment->codec_of(*view.adapter);
  for (const Instant arrival = monotonic_now() + flight_time;; spin_pause()) {
    const std::uint32_t posted = codec.receives_posted(ring, consumed);
    if (posted != 0 || monotonic_now() >= arrival) return posted;
  }
}

SrqRecord* find_srq(const QueueView& view, memory::Lease& lease, Srqn number) {
  if (!is_xrc(*view.qp)) return &view.adapter->srq(view.qp->srq);
  SrqRecord& srq = view.adapter->srq(number);
  lease.claim(adapter::claim_on_srq(view.adapter->index, number));
  const bool usable = raw(number) < adapter::srq_capacity && srq.live.load() &&
                      srq.xrc_domain == view.qp->xrc_domain;
  return usable ? &srq : nullptr;
}

[[gnu::noinline, gnu::flatten]] Found take_from_srq(QueueView& view, memory::Lease& lease,
                                                    Srqn number, transport::ReceiveWqe& wqe) {
  QpRecord& qp = *view.qp;
  if (!is_xrc(qp)) number = qp.srq;
  const Hold held = qp.receiving.hold.load(std::memory_order_relaxed);
  SrqRecord* srq = find_srq(view, lease, number);
  if (srq == nullptr || (held.from_srq && held.srq != raw(number))) return Found::bad_srq;

  // Such an SRQ reuses a WQE as soon as it is taken, and may be resized. The QP's ring has a copy.
  const bool copies = srq->ring.reports_progress;
  if (copies && !view.ring) return Found::busy;
  RingView ring;
  if (!copies || !held.from_srq) {
    if (copies) lease.claim(adapter::claim_on_srq(view.adapter->index, number));
    if (srq->live.load()) ring = view.environment->site().view(srq->owner, srq->ring);
    if (!ring) return Found::busy;
    ring.notes = view.ring.notes;
  }
  if (!held.from_srq) {
    Found found = pop(view, *srq, number, ring);
    if (found == Found::empty && await_receive(view, ring, srq->cursor.load().consumed) != 0) {
      found = pop(view, *srq, number, ring);
    }
    if (found != Found::yes) return found;
    qp.receiving.starved = false;
  }
  view.environment->codec_of(*view.adapter)
      .fetch_receive(copies ? view.ring : ring, copies ? 0 : qp.receiving.hold.load().position,
                     true, wqe);
  wqe.domain = srq->domain;
  return Found::yes;
}

[[gnu::cold, gnu::noinline]] void park(const QueueView& view) {
  QpRecord::Receiving& receiving = view.qp->receiving;
  Hold held = receiving.hold.load();
  held.parked = true;
  receiving.hold.store(held);
  view.environment->delegate(*view.adapter, *view.qp);
}

[[gnu::cold, gnu::noinline]] bool catch_up(QueueView& view, memory::Lease& lease) {
  // Taking a lock that a dead process held finishes its step.
  QpRecord& qp = *view.qp;
  if (!recover_slots(*view.environment, qp.owner)) return false;
  SrqRecord* srq = qp.connection.parameters.shared_receives
                       ? find_srq(view, lease, Srqn{qp.receiving.hold.load().srq})
                       : nullptr;
  if (srq != nullptr && srq->intent.qp.load() != 0) {
    const Locked locked(srq->lock, view.environment->site().locker);
    if (!locked) return false;
    if (locked.inherited()) recover(*view.adapter, *srq);
  }
  // On a copy, since the caller may still have the event of another SRQ's CQ to announce.
  QueueView own = view;
  if (is_xrc(qp) && srq != nullptr) own.cq = {&view.adapter->cq(srq->cq)};
  if (own.cq.record->intent.qp.load() != 0 && !own.with_cq([] {})) return false;
  return !qp.receiving.hold.load().parked || receive_queue_of(own, lease).push(qp.receiving.parked);
}

}  // namespace softhca::queues
