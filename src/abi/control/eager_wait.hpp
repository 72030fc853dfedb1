// Polling for a moment before sleeping. A sleep and its wake-up cost several times what a verb
// does, and programs send verbs in runs. It backs off while polling fails, as when the other end
// waits for a processor.
#pragma once

#include <algorithm>

#include "base/shared_lock.hpp"
#include "base/system.hpp"

namespace softhca::control {

class EagerWait {
 public:
  /// False if the caller has to sleep.
  template <class Ready>
  bool poll(Ready ready) {
    if (skips_left_ != 0) {
      --skips_left_;
      return false;
    }
    for (const Instant end = monotonic_now() + patience; !ready(); spin_pause()) {
      if (monotonic_now() < end) continue;
      skips_left_ = penalty_;
      penalty_ = std::min(2 * penalty_ + 1, most_skips);
      return false;
    }
    penalty_ = 0;
    return true;
  }

 private:
  /// Longer than an idle processor takes to wake up, so that two sleepers find back to polling.
  static constexpr Duration patience = std::chrono::microseconds(100);
  static constexpr unsigned most_skips = 63;

  unsigned penalty_ = 0;
  unsigned skips_left_ = 0;
};

}  // namespace softhca::control
