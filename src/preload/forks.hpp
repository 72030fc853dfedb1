// Noticing that this process is the child of a fork, of _Fork or of a raw clone.
//
// No lock is held across a fork, since the program's own handlers may call verbs, or wait for a
// thread that does. So the child trusts only what can be read without a lock, and starts afresh.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

namespace softhca::preload {
namespace forks {

/// Points at a word that reads as 0 in a child.
extern std::atomic<std::atomic<long>*> marker;

void start_child();
void start_watching();

inline void notice() {
  if (marker.load(std::memory_order_relaxed)->load(std::memory_order_relaxed) == 0) [[unlikely]] {
    start_child();
  }
}
/// From now on the child of `fork` notices before the call returns, and not at its first verb.
void notice_at_once();

/// As it was at the last fork; negative before the first lock is taken. The child of a vfork
/// shares it with its parent.
inline long own_pid() {
  notice();
  return marker.load()->load();
}

}  // namespace forks

/// A mutex of the whole process, which the child of a fork resets.
class ProcessMutex {
 public:
  void lock() {
    if (forks::own_pid() < 0) forks::start_watching();
    mutex_.lock();
  }
  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }
  void reset() { std::construct_at(&mutex_); }

 private:
  std::mutex mutex_;
};

}  // namespace softhca::preload
