// A lock between processes that survives its holder's death and never waits for long.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>

#include "base/process_table.hpp"
#include "base/system.hpp"

namespace softhca {

inline void spin_pause() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Fetches a cache line for writing. Compilers use the x86 instruction only if told of the model.
inline void prefetch_to_write(const std::byte* line) {
#if defined(__x86_64__)
  asm volatile("prefetchw %0" : : "m"(*line));
#else
  __builtin_prefetch(line, 1);
#endif
}

/// Who takes a lock, and how long it may wait for a holder that is slow or stopped.
struct Locker {
  const ProcessTable* processes = nullptr;
  ProcessId self{};
  Duration patience{};
};

/// Polls until `done`, or for the locker's patience. False if that ran out.
template <class Done>
bool wait_until(const Locker& locker, Done done) {
  constexpr int spins_per_turn = 200;
  for (Instant give_up = never;; ::sched_yield()) {
    for (int spin = 0; spin < spins_per_turn; ++spin, spin_pause()) {
      if (done()) return true;
    }
    const Instant now = monotonic_now();
    if (give_up == never) give_up = now + locker.patience;
    if (now >= give_up) return false;
  }
}

/// It names the holder by fabric process, since thread ids repeat across PID namespaces.
/// All zero is unlocked.
class SharedLock {
 public:
  /// At this moment, and by a process that has not died.
  [[nodiscard]] bool held(const ProcessTable& processes) const {
    const ProcessId holder = holder_.load(std::memory_order_relaxed);
    return holder != ProcessId::none && processes.running(holder);
  }
  /// By a process that has died.
  [[nodiscard]] bool abandoned(const ProcessTable& processes) const {
    const ProcessId holder = holder_.load();
    return holder != ProcessId::none && !processes.running(holder);
  }

 private:
  friend class Locked;
  std::atomic<ProcessId> holder_;
};

/// One attempt at a lock. Whoever fails leaves the work to the fabric's owner.
class Locked {
 public:
  Locked(SharedLock& lock, const Locker& locker) : lock_(lock) {
    ProcessId holder = ProcessId::none;
    if (!lock.holder_.compare_exchange_strong(holder, locker.self)) [[unlikely]] {
      outcome_ = contend(lock, locker);
    }
  }
  /// It neither waits nor inherits.
  struct IfFree {};
  Locked(SharedLock& lock, ProcessId self, IfFree /*tag*/) : lock_(lock) {
    ProcessId holder = ProcessId::none;
    if (!lock.holder_.compare_exchange_strong(holder, self)) outcome_ = Outcome::failed;
  }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  /// Out of line, even on a cold path, it would keep the object out of registers.
  [[gnu::always_inline]] ~Locked() {
    if (*this) lock_.holder_.store(ProcessId::none, std::memory_order_release);
  }

  explicit operator bool() const { return outcome_ != Outcome::failed; }
  /// The last holder died with it, so what it guards may be half changed.
  [[nodiscard]] bool inherited() const { return outcome_ == Outcome::inherited; }

 private:
  enum class Outcome : std::uint8_t { taken, inherited, failed };
  static Outcome contend(SharedLock& lock, const Locker& locker);

  SharedLock& lock_;
  Outcome outcome_ = Outcome::taken;
};

}  // namespace softhca
