// A QP's receive ring or SRQ, and its CQ, as the transport's receive queue.
#pragma once

#include "queues/faults.hpp"
#include "queues/queue_view.hpp"
#include "queues/slots.hpp"

namespace softhca::queues {

using Found = transport::ReceiveQueue::Found;

// What is rare, or needs no particular codec. All are for the holder of the QP's receiving lock.

/// Finishes what an earlier holder left: a parked CQE, or a step that it died in. False while a
/// lock that this needs is busy.
bool catch_up(QueueView& view, memory::Lease& lease);
/// Waits for as long as a packet is in flight. Returns how many receives have been posted by then.
std::uint32_t await_receive(const QueueView& view, const adapter::RingView& ring,
                            std::uint32_t consumed);
/// Null if this QP may not use it. `number` matters for XRC only.
adapter::SrqRecord* find_srq(const QueueView& view, memory::Lease& lease, Srqn number);
Found take_from_srq(QueueView& view, memory::Lease& lease, Srqn number, transport::ReceiveWqe& wqe);
/// The QP's `parked` CQE has to wait for its CQ.
void park(const QueueView& view);

/// `Codec` is a model's own type, or adapter::Codec. A CQ's event is announced when this object
/// ends, so that it wakes nobody while the sender still has its own CQE to write.
template <class Codec = adapter::Codec>
class ReceiveQueue final : public transport::ReceiveQueue {
 public:
  ReceiveQueue(const Codec& codec, QueueView& view, memory::Lease& lease, transport::Mode mode)
      : codec_(codec), view_(view), qp_(*view.qp), lease_(lease), mode_(mode) {}
  ReceiveQueue(const ReceiveQueue&) = delete;
  ReceiveQueue& operator=(const ReceiveQueue&) = delete;
  [[gnu::always_inline]] ~ReceiveQueue() { announce(); }

  std::optional<memory::Domain> domain_of(Srqn srq) override {
    const adapter::SrqRecord* record = find_srq(view_, lease_, srq);
    return record != nullptr ? std::optional(record->domain) : std::nullopt;
  }

  [[gnu::flatten]] Found take(Srqn srq, transport::ReceiveWqe& wqe) override {
    if (hold().parked && !catch_up(view_, lease_)) [[unlikely]] {
      return Found::busy;
    }
    return qp_.connection.parameters.shared_receives ? take_from_srq(view_, lease_, srq, wqe)
                                                     : take_from_ring(wqe, true);
  }

  Found take_own(transport::ReceiveWqe& wqe) override {
    if (!catch_up(view_, lease_) || !view_.environment->site().finish_copies(qp_.owner)) {
      return Found::busy;
    }
    if (!qp_.connection.parameters.shared_receives) return take_from_ring(wqe, false);
    return hold().from_srq ? take_from_srq(view_, lease_, Srqn{hold().srq}, wqe) : Found::empty;
  }

  Result<> check_taken() override {
    if (!mode_.watched) return {};
    return check_receive(*view_.environment, *view_.adapter, qp_);
  }

  [[gnu::flatten]] void complete(const transport::Cqe& cqe) override {
    if (!push(cqe)) [[unlikely]] {
      qp_.receiving.parked = cqe;
      park(view_);
    }
  }

  bool deliver(const memory::Extent& target, ByteView header, const memory::Payload& payload,
               const transport::Cqe& cqe) override {
    // A copy of the payload, or the caller's whole burst would have to stay in memory.
    return view_.cq.record->takes_slots.load(std::memory_order_relaxed) && payload.length != 0 &&
           target.direct == nullptr && mode_.type != QpType::xrc_target &&
           put_in_slot(view_, target, header, payload.slice(0, payload.length), cqe);
  }

  /// False if the CQ is busy.
  bool push(const transport::Cqe& unplaced) {
    announce();
    const adapter::Hold held = hold();
    const bool xrc = mode_.type == QpType::xrc_target;
    const adapter::SrqRecord* srq = xrc ? find_srq(view_, lease_, Srqn{held.srq}) : nullptr;
    if (xrc) {
      if (srq == nullptr) return qp_.receiving.hold.store({}), true;
      view_.cq = {&view_.adapter->cq(srq->cq)};
    }
    return view_.with_cq_after_slots(true, [&] {
      // Recovering the CQ may have shown that a dead process wrote this very CQE.
      if (held.parked && !hold().parked) return;
      if (!held.from_srq && view_.ring) codec_.report_progress(view_.ring, held.position + 1);
      adapter::CompletionContext context = view_.context(false);
      context.from_srq = held.from_srq;
      if (xrc) {
        context.srq = Srqn{held.srq};
        context.handle = srq->completion_handle;
      }
      transport::Cqe cqe = unplaced;
      cqe.index = held.position;
      news_ = append_cqe(codec_, *view_.adapter, *view_.cq.record, view_.cq.ring, cqe, context,
                         &qp_, held.after_completion());
      if (cqe.status == Status::flushed) {
        view_.adapter->port(qp_.port()).count(adapter::Count::rq_flushed);
      }
    });
  }

  void failed(const transport::Burst& burst, const Reason& reason, Status status) override {
    view_.environment->surroundings().report({.kind = Incident::Kind::responder_failed,
                                              .qp = name_of(*view_.adapter, qp_),
                                              .reason = reason,
                                              .status = status,
                                              .request = facts_of(burst)});
  }

 private:
  [[nodiscard]] adapter::Hold hold() const {
    return qp_.receiving.hold.load(std::memory_order_relaxed);
  }

  [[gnu::always_inline]] void announce() {
    if (news_ != adapter::CqNews::none) [[unlikely]] {
      view_.environment->announce(*view_.adapter, *view_.cq.record, std::exchange(news_, {}));
    }
  }

  Found take_from_ring(transport::ReceiveWqe& wqe, bool may_wait) {
    // What this process cannot map, the fabric's owner can.
    if (!view_.ring) [[unlikely]] {
      return qp_.receive_ring.count == 0 ? Found::empty : Found::busy;
    }
    QpRecord::Receiving& receiving = qp_.receiving;
    const std::uint32_t position = hold().position;
    if (receiving.posted == position) [[unlikely]] {
      std::uint32_t more = codec_.receives_posted(view_.ring, position);
      if (more == 0 && may_wait) more = await_receive(view_, view_.ring, position);
      if (more == 0) return Found::empty;
      receiving.posted = position + more;
      receiving.starved = false;
    }
    adapter::RingView ring = view_.ring;
    ring.posted = receiving.posted - position;
    codec_.fetch_receive(ring, position, false, wqe);
    wqe.domain = qp_.connection.parameters.domain;
    // The consumer has written the next ones, so they have to come from its cache.
    constexpr std::uint32_t lookahead = 8;
    if (ring.posted > lookahead) __builtin_prefetch(ring.entry(position + lookahead));
    return Found::yes;
  }

  const Codec& codec_;
  QueueView& view_;
  QpRecord& qp_;
  memory::Lease& lease_;
  transport::Mode mode_;
  adapter::CqNews news_{};
};

inline transport::Mode mode_of(const QpRecord& qp) { return {qp.connection.parameters.type, true}; }

inline ReceiveQueue<> receive_queue_of(QueueView& view, memory::Lease& lease) {
  return {view.environment->codec_of(*view.adapter), view, lease, mode_of(*view.qp)};
}

}  // namespace softhca::queues
