#include "base/shared_lock.hpp"

namespace softhca {

Locked::Outcome Locked::contend(SharedLock& lock, const Locker& locker) {
  ProcessId holder{};
  const bool taken = wait_until(locker, [&] {
    holder = lock.holder_.load(std::memory_order_relaxed);
    return (holder == ProcessId::none || !locker.processes->running(holder)) &&
           lock.holder_.compare_exchange_strong(holder, locker.self);
  });
  if (!taken) return Outcome::failed;
  return holder == ProcessId::none ? Outcome::taken : Outcome::inherited;
}

}  // namespace softhca
