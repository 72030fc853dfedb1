// How a doorbell that no hook hears wakes the daemon. The program's mapping of the doorbell page
// has a userfaultfd. Before the daemon sleeps it takes the page away, so that the next store
// faults.
//
// The store waits until somebody puts a page back. The program keeps no copy of the descriptor, so
// the daemon's death releases it; and while the daemon is stopped, its watcher answers instead.
#pragma once

#include <functional>
#include <map>

#include "base/system.hpp"

namespace softhca::control {

/// For the program. Empty where the kernel or a sandbox has no userfaultfd for it.
UniqueFd make_alarm(std::uint64_t page);

class DoorbellAlarms {
 public:
  /// The daemon has one, which it makes before its watcher starts.
  static DoorbellAlarms& of_daemon();

  /// `page` is in the program's addresses. The caller keeps `alarm` open until it has removed it.
  /// `on_ring` runs while the store still waits: once that goes on, its thread may spin, and take
  /// the daemon's core for a whole time slice.
  bool add(int alarm, std::uint64_t page, std::function<void()> on_ring);
  void remove(int alarm);

  /// Readable while a store waits.
  [[nodiscard]] int rung() const { return rung_.get(); }
  /// The same for the watcher, which must still see a store when the daemon stops in `on_ring`.
  [[nodiscard]] int rung_for_watcher() const { return rung_for_watcher_.get(); }
  /// Readable once the watcher has let a store go on.
  [[nodiscard]] int answered() const { return answered_.get(); }

  /// For the daemon, when either is readable.
  void serve();
  /// For the watcher, which shares the daemon's descriptors and not its memory.
  void answer_for_daemon() const;

 private:
  DoorbellAlarms();
  void answer_each(int ring, const std::function<void(int)>& first) const;

  UniqueFd rung_, rung_for_watcher_, answered_;
  std::map<int, std::function<void()>> listeners_;
};

}  // namespace softhca::control
