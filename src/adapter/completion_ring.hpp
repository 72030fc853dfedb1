// A locked CQ: writing entries, arming and resizing.
#pragma once

#include "adapter/shared_fabric.hpp"

namespace softhca::adapter {

/// What is left to do once the CQ is unlocked.
enum class CqNews : std::uint8_t { none, event, held_back, overrun };

// These four are for the holder of the CQ's lock.

/// Finishes the step of a holder that has died.
void recover_cq(const Codec& codec, AdapterState& adapter, CqRecord& cq, const RingView& ring);
/// Disarms the CQ, and counts an event.
CqNews fire_cq_event(AdapterState& adapter, CqRecord& cq);
/// A CQE calls for an event. The fabric's owner times one that is held back.
CqNews moderate_cq_event(AdapterState& adapter, CqRecord& cq);

/// With the CQE, and even if this process dies, `receiver`'s hold becomes `hold`.
template <class AnyCodec>
CqNews append_cqe(const AnyCodec& codec, AdapterState& adapter, CqRecord& cq, const RingView& ring,
                  const transport::Cqe& cqe, const CompletionContext& context,
                  QpRecord* receiver = nullptr, Hold hold = {}) {
  const std::uint32_t index = cq.produced;
  if (cq.room == 0) [[unlikely]] {
    if (!cq.overrun.load()) {
      const std::uint32_t most_unread = cq.capacity - (cq.open_polls.load() != 0 ? 1 : 0);
      const std::uint32_t unread = cq.ignores_overrun ? 0 : codec.completions_unread(ring, index);
      cq.room = cq.capacity - std::min(unread, most_unread);
    }
    if (cq.room == 0) {
      if (receiver != nullptr) receiver->receiving.hold.store(hold);
      return cq.overrun.exchange(true) ? CqNews::none : CqNews::overrun;
    }
  }
  const std::uint32_t room = --cq.room;
  if (receiver != nullptr) {
    cq.intent.before = index;
    cq.intent.hold = hold;
    cq.intent.qp.store(raw(context.qp), std::memory_order_release);
  }
  std::atomic_signal_fence(std::memory_order_seq_cst);
  codec.write_completion(ring, index, cqe, context);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  if (receiver != nullptr) {
    receiver->receiving.hold.store(hold, std::memory_order_release);
    cq.intent.qp.store(0, std::memory_order_release);
  }
  cq.produced = index + 1;
  // The consumer has read the coming entries' lines, a lap ago, and getting one back takes as long
  // as several messages. It watches only the next one.
  constexpr std::uint32_t lookahead = 6;
  if (receiver != nullptr && room > lookahead) prefetch_to_write(ring.entry(index + lookahead));

  const bool solicits = cqe.solicited || cqe.status != Status::success;
  if (solicits) cq.solicited_until = index + 1;
  if (cq.armed == Notify::none) [[likely]] {
    return CqNews::none;
  }
  return cq.armed == Notify::any || solicits ? moderate_cq_event(adapter, cq) : CqNews::none;
}

/// Holds the CQ's lock.
class CompletionRing {
 public:
  CompletionRing(const Site& site, AdapterState& adapter, const Codec& codec, CqRecord& cq)
      : adapter_(adapter),
        codec_(codec),
        cq_(cq),
        locked_(cq.lock, site.locker),
        ring_(locked_ ? site.view(cq.owner, cq.ring) : RingView{}) {
    ring_.notes = &cq.notes;
    if (locked_.inherited()) [[unlikely]] {
      recover_cq(codec, adapter, cq, ring_);
    }
  }

  /// False if it is busy, or this process has no descriptor or address space left to map it.
  explicit operator bool() const { return locked_ && ring_; }

  [[nodiscard]] std::uint32_t unread() const {
    return cq_.ignores_overrun ? 0 : codec_.completions_unread(ring_, cq_.produced);
  }
  /// As on hardware, entries that are unread and have caused no event yet cause one now.
  CqNews arm(Notify notify);
  /// Fires the event that moderation is holding back, if there is one.
  CqNews release_event();
  CqNews arm_as_asked(const Site& site);
  /// Returns how many were of an SRQ.
  std::uint32_t void_entries_of(const QpRecord& qp, QpEnd end);
  Result<> resize(const CqLayout& layout, const RingView& to);

 private:
  CqNews raise_arming(Notify notify);

  AdapterState& adapter_;
  const Codec& codec_;
  CqRecord& cq_;
  Locked locked_;
  RingView ring_;
};

}  // namespace softhca::adapter
