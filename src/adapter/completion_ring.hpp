// A locked CQ: writing entries, arming and resizing.
#pragma once

#include "adapter/shared_fabric.hpp"

namespace softhca::adapter {

/// What is left to do once the CQ is unlocked.
enum class CqNews : std::uint8_t { none, event, overrun };

/// The caller holds the CQ's lock. `Codec` is Model, or a model's own type.
template <class Codec>
bool has_room(const Codec& codec, CqRecord& cq, const RingView& ring) {
  if (cq.room != 0) [[likely]] {
    return true;
  }
  if (cq.overrun.load()) return false;
  cq.room = cq.capacity - std::min(codec.completions_unread(ring, cq.produced), cq.capacity);
  return cq.room != 0;
}

inline bool solicits(const transport::Completion& completion) {
  return completion.solicited || completion.status != Status::success;
}

/// Writes to a locked CQ that has room, and causes no event. With the entry, and even if this
/// process dies, `receiver`'s hold becomes `hold`.
template <class Codec>
void append(const Codec& codec, CqRecord& cq, const RingView& ring,
            const transport::Completion& completion, const CompletionContext& context,
            QpRecord* receiver = nullptr, Hold hold = {}) {
  // The consumer has read the coming entries' lines, a lap ago, and getting one back takes as long
  // as several messages. It watches only the next one.
  constexpr std::uint32_t lookahead = 6;
  const std::uint32_t index = cq.produced;
  const std::uint32_t room = --cq.room;
  if (receiver != nullptr) {
    cq.intent.before = index;
    cq.intent.hold = hold;
    cq.intent.qp.store(index_of_qp(raw(context.qp)), std::memory_order_release);
  }
  std::atomic_signal_fence(std::memory_order_seq_cst);
  codec.write_completion(ring, index, completion, context);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  if (receiver != nullptr) {
    receiver->receiving.hold.store(hold, std::memory_order_release);
    cq.intent.qp.store(0, std::memory_order_release);
  }
  cq.produced = index + 1;
  if (receiver != nullptr && room > lookahead) prefetch_to_write(ring.entry(index + lookahead));
  if (solicits(completion)) cq.solicited_until = index + 1;
}

class CompletionRing {
 public:
  CompletionRing(const Site& site, AdapterState& adapter, const Model& model, CqRecord& cq)
      : adapter_(adapter),
        model_(model),
        cq_(cq),
        locked_(cq.lock, site.locker),
        ring_(locked_ ? site.view(cq.owner, cq.ring) : RingView{}) {
    ring_.notes = &cq.notes;
    if (locked_.inherited()) [[unlikely]] {
      recover();
    }
  }

  /// False if it is busy, or this process has no descriptor or address space left to map it.
  explicit operator bool() const { return locked_ && ring_; }

  /// As `append`, in whatever state the CQ is.
  CqNews push(const transport::Completion& completion, const CompletionContext& context,
              QpRecord* receiver = nullptr, Hold hold = {}) {
    if (!ring_ || !has_room(model_, cq_, ring_)) [[unlikely]] {
      if (receiver != nullptr) receiver->receiving.hold.store(hold);
      return cq_.overrun.exchange(true) ? CqNews::none : CqNews::overrun;
    }
    append(model_, cq_, ring_, completion, context, receiver, hold);
    const bool fires =
        cq_.armed == Notify::any || (cq_.armed == Notify::solicited && solicits(completion));
    return fires ? fire() : CqNews::none;
  }

  [[nodiscard]] std::uint32_t unread() const {
    return model_.completions_unread(ring_, cq_.produced);
  }
  /// As on hardware, entries that are unread and have caused no event yet cause one now.
  CqNews arm(Notify notify);
  CqNews arm_as_asked(const Site& site);
  void void_entries_of(const QpRecord& qp);
  Result<> resize(const CqLayout& layout, const RingView& to);

 private:
  CqNews fire();
  void recover();

  AdapterState& adapter_;
  const Model& model_;
  CqRecord& cq_;
  Locked locked_;
  RingView ring_;
};

/// Takes the oldest waiting event of those of `cqs` that belong to `channel`; returns its CQ.
CqRecord* take_cq_event(AdapterState& adapter, ChannelId channel, std::vector<Cqn>& cqs);

}  // namespace softhca::adapter
