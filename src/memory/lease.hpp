// Publishing which keys are in use, so that deregistration can wait until nobody uses its key.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "base/process_table.hpp"

namespace softhca::memory {

/// Names a key, or another object that is reached without a lock, in the whole fabric.
enum class Claim : std::uint32_t {};

struct alignas(64) LeaseSlot {
  /// Odd while a thread holds the slot.
  std::atomic<std::uint32_t> turn;
  /// More than `claims` holds means that everything is claimed. No request needs that many.
  std::atomic<std::uint32_t> count;
  /// Tells the holder from the other threads of its process.
  std::atomic<const void*> thread;
  /// Something that is claimed has died, so the next lease starts without claims.
  std::atomic<bool> outdated;
  std::array<std::atomic<Claim>, 123> claims;
};

struct ProcessLeases {
  static constexpr std::size_t capacity = 63;

  std::atomic<std::uint32_t> slots_used;
  std::array<LeaseSlot, capacity> slots;

  /// For a new process. The last one may have died in the middle of a lease.
  void clear();
  /// For the process itself: waits until its other threads have ended or renewed their leases.
  void await_other_threads() const;
};

using LeaseTable = std::array<ProcessLeases, ProcessTable::capacity>;

/// Held while a thread executes requests. Claims stay in the slot between leases, so a key that
/// is used again and again costs no fence.
class Lease {
 public:
  explicit Lease(ProcessLeases& leases) : slot_(&leases.slots[preferred_slot]) {
    if (leases.slots_used.load(std::memory_order_relaxed) <= preferred_slot || !try_slot())
        [[unlikely]] {
      find_slot(leases);
    }
    slot_->thread.store(this_thread(), std::memory_order_relaxed);
    forget_if_due();
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    slot_->thread.store(nullptr, std::memory_order_relaxed);
    slot_->turn.store(slot_->turn.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  /// Call it before checking that the object is alive.
  void claim(Claim claim) {
    const std::uint32_t count = slot_->count.load(std::memory_order_relaxed);
    if (count > slot_->claims.size()) return;
    for (std::uint32_t i = 0; i < count; ++i) {
      if (slot_->claims[i].load(std::memory_order_relaxed) == claim) return;
    }
    if (count < slot_->claims.size()) slot_->claims[count].store(claim, std::memory_order_relaxed);
    slot_->count.store(count + 1);
  }

  /// Lets waiters go on. Whatever was resolved before must be resolved again.
  void renew() {
    slot_->turn += 2;
    forget_if_due();
  }
  /// Whether it should be renewed before the next request, so that its claims stay exact.
  [[nodiscard]] bool crowded() const {
    constexpr std::uint32_t crowd = 8;
    return slot_->count.load(std::memory_order_relaxed) > crowd;
  }

  /// Drops the claims that are made during its life.
  class Scope {
   public:
    explicit Scope(Lease& lease) : slot_(*lease.slot_), count_(slot_.count.load()) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { slot_.count.store(count_); }

   private:
    LeaseSlot& slot_;
    std::uint32_t count_;
  };

  [[nodiscard]] LeaseSlot* slot() const { return slot_; }
  [[nodiscard]] std::uint32_t index_in(const ProcessLeases& leases) const {
    return static_cast<std::uint32_t>(slot_ - leases.slots.data());
  }
  static const void* this_thread() { return &preferred_slot; }

 private:
  bool try_slot() { return (slot_->turn.fetch_or(1) & 1) == 0; }
  void find_slot(ProcessLeases& leases);
  void forget_if_due() {
    if (crowded() || slot_->outdated.load(std::memory_order_relaxed)) [[unlikely]] {
      slot_->outdated.store(false);
      slot_->count.store(0);
    }
  }

  [[gnu::tls_model("initial-exec")]] static inline thread_local std::uint32_t preferred_slot = 0;

  LeaseSlot* slot_;
};

/// The leases that may still use an object that has just been marked dead.
class Grace {
 public:
  Grace(const ProcessTable& processes, LeaseTable& leases, Claim claim,
        const LeaseSlot* except = nullptr);

  [[nodiscard]] bool over() const;

 private:
  struct User {
    ProcessId process;
    const LeaseSlot* slot;
    std::uint32_t turn;
  };

  const ProcessTable* processes_;
  std::vector<User> users_;
};

}  // namespace softhca::memory
