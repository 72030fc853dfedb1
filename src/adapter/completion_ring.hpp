// A locked CQ: writing entries, arming and resizing.
#pragma once

#include "adapter/shared_fabric.hpp"

namespace softhca::adapter {

/// What is left to do once the CQ is unlocked.
enum class CqNews : std::uint8_t { none, event, overrun };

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

  /// With the entry, and even if this process dies, `receiver`'s hold becomes `hold`.
  CqNews push(const transport::Completion& completion, const CompletionContext& context,
              QpRecord* receiver = nullptr, Hold hold = {}) {
    if (cq_.room == 0 && !find_room()) [[unlikely]] {
      if (receiver != nullptr) receiver->receiving.hold.store(hold);
      return cq_.overrun.exchange(true) ? CqNews::none : CqNews::overrun;
    }
    const std::uint32_t index = cq_.produced;
    --cq_.room;
    if (receiver != nullptr) {
      cq_.intent.before = index;
      cq_.intent.hold = hold;
      cq_.intent.qp.store(adapter_.index_of(*receiver), std::memory_order_release);
    }
    std::atomic_signal_fence(std::memory_order_seq_cst);
    model_.write_completion(ring_, index, completion, context);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (receiver != nullptr) {
      receiver->receiving.hold.store(hold, std::memory_order_release);
      cq_.intent.qp.store(0, std::memory_order_release);
    }
    cq_.produced = index + 1;
    if (receiver != nullptr && cq_.room > lookahead)
      prefetch_to_write(ring_.entry(index + lookahead));

    const bool solicits = completion.solicited || completion.status != Status::success;
    if (solicits) cq_.solicited_until = cq_.produced;
    const bool fires = cq_.armed == Notify::any || (cq_.armed == Notify::solicited && solicits);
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
  /// The consumer has read the coming entries' lines, a lap ago, and getting one back takes as long
  /// as several messages. It watches only the next one.
  static constexpr std::uint32_t lookahead = 6;

  bool find_room();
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
