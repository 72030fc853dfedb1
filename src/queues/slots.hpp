// Receive slots: a short send to a process that is polling waits in shared memory, together with
// its CQE, and that process's next poll puts both in place. That saves the system call.
//
// Nobody may notice. The CQE is written only after the bytes, so no poll finds it early. Whatever
// touches the process's memory, writes a receive's CQE, arms a CQ or ends a QP or a key first has
// the slots emptied (Space::place_waiting). If the process does not come, the fabric's owner does
// that, within two of its looks. No other process ever does, since it might be stopped half way.
#pragma once

#include <map>

#include "queues/queue_view.hpp"

namespace softhca::queues {

/// Longer messages gain nothing by being copied twice.
inline constexpr std::uint32_t longest_slot_message = 16U << 10;

/// For the holder of the QP's receiving lock. Takes over the bytes for `target`, and the CQE of the
/// receive that the QP holds. `header` goes just before the target. If false, nothing has changed.
bool put_in_slot(const QueueView& view, const memory::Extent& target, ByteView header,
                 const memory::Payload& payload, const transport::Cqe& cqe);
/// Finishes the step of a sender that has died in that call. False while a lock is busy.
bool recover_slots(const Environment& environment, ProcessId receiver);

/// For the receiver and the fabric's owner. True once all that were filled before are empty.
bool empty_slots(const Environment& environment, ProcessId receiver);
/// For anybody else: waits a moment for the receiver to do so.
bool await_empty_slots(const Environment& environment, ProcessId receiver);

/// For a process that keeps finding its CQ empty.
void offer_slots(const Environment& environment, adapter::CqRecord& cq);
/// For a CQ that has been armed and has lost its `takes_slots`: its consumer may be about to sleep.
void withdraw_slots(const Environment& environment, const adapter::CqRecord& cq);

/// The fabric's owner's look at the slots that are in use.
class SlotWatch {
 public:
  static constexpr Duration period = std::chrono::milliseconds(5);

  /// Returns when to call it again.
  Instant step(const Environment& environment, Instant now);

 private:
  struct Seen {
    std::uint32_t filled;
    unsigned quiet_looks;
  };

  std::map<ProcessId, Seen> watched_;
  Instant next_look_{};
};

}  // namespace softhca::queues
