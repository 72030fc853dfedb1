// Wakes the programs that sleep on an event descriptor when the daemon ends, however it ends.
//
// A completion channel's pipe would not hang up, since every program that has sent to it keeps a
// writing end. So a second process shares the daemon's descriptors, sleeps until the daemon has
// gone, and leaves tokens in each pipe. Their readers then find the daemon dead.
// Until then it answers the doorbell alarms that a stopped daemon leaves ringing.
#pragma once

#include <functional>

#include "base/system.hpp"

namespace softhca::daemon {

/// Has another such process do `work`, with the daemon's memory as it is now.
void run_after_exit(const std::function<void()>& work);

/// For the main thread. If there can be no such process, the daemon does without.
class ExitWatcher {
 public:
  ExitWatcher();

  /// Readable when a child of the daemon has ended.
  [[nodiscard]] int descriptor() const { return endings_.get(); }
  void replace_if_killed();

 private:
  void start();

  UniqueFd endings_;
  pid_t process_ = -1;
};

}  // namespace softhca::daemon
