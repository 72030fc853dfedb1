#include "base/shared_lock.hpp"

#include <sched.h>

#include "base/system.hpp"

namespace softhca {

Locked::Outcome Locked::contend(SharedLock& lock, const Locker& locker) {
  constexpr int spins_per_turn = 200;
  Instant give_up = never;
  for (;;) {
    for (int spin = 0; spin < spins_per_turn; ++spin) {
      ProcessId holder = lock.holder_.load(std::memory_order_relaxed);
      const bool free = holder == ProcessId::none;
      if ((free || !locker.processes->running(holder)) &&
          lock.holder_.compare_exchange_strong(holder, locker.self)) {
        return free ? Outcome::taken : Outcome::inherited;
      }
      spin_pause();
    }
    const Instant now = monotonic_now();
    if (give_up == never) give_up = now + locker.patience;
    if (now >= give_up) return Outcome::failed;
    ::sched_yield();
  }
}

}  // namespace softhca
