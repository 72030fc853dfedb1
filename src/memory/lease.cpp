#include "memory/lease.hpp"

#include <sched.h>

#include <algorithm>
#include <memory>
#include <span>

namespace softhca::memory {
namespace {

bool holds(const LeaseSlot& slot, Claim claim) {
  const std::uint32_t count = slot.count.load();
  return count > slot.claims.size() || std::find(slot.claims.begin(), slot.claims.begin() + count,
                                                 claim) != slot.claims.begin() + count;
}

}  // namespace

[[gnu::cold, gnu::noinline]] void Lease::find_slot(ProcessLeases& leases) {
  for (;; ::sched_yield()) {
    for (std::uint32_t index = 0; index < leases.slots.size(); ++index) {
      std::uint32_t used = leases.slots_used.load();
      while (used <= index && !leases.slots_used.compare_exchange_weak(used, index + 1)) {
      }
      slot_ = &leases.slots[index];
      if (try_slot()) {
        preferred_slot = index;
        return;
      }
    }
  }
}

void ProcessLeases::clear() {
  const std::size_t used = std::min<std::size_t>(slots_used.exchange(0), capacity);
  for (LeaseSlot& slot : std::span(slots).first(used)) std::construct_at(&slot);
}

void ProcessLeases::await_other_threads() const {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (const LeaseSlot& slot :
       std::span(slots).first(std::min<std::size_t>(slots_used.load(), capacity))) {
    const std::uint32_t turn = slot.turn.load();
    // This thread has one only if the caller is a signal handler.
    while (turn % 2 == 1 && slot.turn.load() == turn && slot.thread != Lease::this_thread()) {
      ::sched_yield();
    }
  }
}

Grace::Grace(const ProcessTable& processes, LeaseTable& leases, Claim claim,
             const LeaseSlot* except)
    : processes_(&processes) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (std::uint32_t index = 0; index < processes.slots_used(); ++index) {
    const ProcessId process = processes.running_in(index);
    if (process == ProcessId::none) continue;
    auto& [slots_used, slots] = leases[index];
    for (std::size_t i = 0; i < std::min<std::size_t>(slots_used.load(), slots.size()); ++i) {
      if (!holds(slots[i], claim)) continue;
      slots[i].outdated.store(true);
      const std::uint32_t turn = slots[i].turn.load();
      if (turn % 2 == 1 && &slots[i] != except) users_.push_back({process, &slots[i], turn});
    }
  }
}

bool Grace::over() const {
  return std::ranges::none_of(users_, [&](const User& user) {
    return processes_->running(user.process) && user.slot->turn.load() == user.turn;
  });
}

}  // namespace softhca::memory
