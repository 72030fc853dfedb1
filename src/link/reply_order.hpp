// A request completes before any reply to it. On hardware that follows from the ACK leaving first.
// Here the peer can see a request, and reply, before the sender's thread has written its CQE.
//
// So the sender holds its CQ's `request_in_delivery` from before the request can be seen until that
// CQE is written, and a message that takes a receive first waits for the holder at its target's CQ.
// It waits before it takes its own mark or any responder's lock, so no two wait for each other.
#pragma once

#include <optional>

#include "adapter/shared_fabric.hpp"

namespace softhca::link {

/// A longer request's last packet goes by itself, so that nobody waits for the copy of the rest.
inline constexpr std::uint32_t longest_marked_burst = 64U << 10;

/// False if that takes too long: present the message again later.
inline bool await_send_cqes(const Locker& locker, const adapter::QpRecord& receiver,
                            adapter::CqRecord& receive_cq) {
  if (receive_cq.request_in_delivery.held(*locker.processes)) [[unlikely]] {
    if (!Locked(receive_cq.request_in_delivery, locker)) return false;
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  return !receiver.send_cqe_owed.load(std::memory_order_relaxed);
}

/// The same for a QP that may not exist. `srq` matters for XRC only.
inline bool await_send_cqes(const Locker& locker, adapter::AdapterState& adapter,
                            std::uint32_t identity, Srqn srq) {
  const adapter::QpRecord& qp = adapter.qp(identity);
  if (identity == 0 || qp.identity.load() != identity) return true;
  const bool xrc = qp.connection.parameters.type == QpType::xrc_target;
  return await_send_cqes(locker, qp, adapter.cq(xrc ? adapter.srq(srq).cq : qp.receive_cq));
}

/// No program sees a read arrive.
inline bool needs_mark(const adapter::CqRecord& send_cq, Opcode opcode, bool signaled) {
  return signaled && opcode != Opcode::read &&
         send_cq.takes_receives.load(std::memory_order_relaxed);
}

class DeliveryMark {
 public:
  /// False if another thread keeps it too long.
  bool take(const Locker& locker, adapter::CqRecord& send_cq) {
    return static_cast<bool>(locked_.emplace(send_cq.request_in_delivery, locker));
  }
  void release() { locked_.reset(); }

 private:
  std::optional<Locked> locked_;
};

}  // namespace softhca::link
