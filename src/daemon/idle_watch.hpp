// Decides when a fabric has been without users for long enough to end.
#pragma once

#include <string>
#include <vector>

#include "base/system.hpp"

namespace softhca::daemon {

/// Looks for the users that the event loop cannot see: processes that hold the lease, and those
/// that joined on a kernel without pidfds.
class IdleWatch {
 public:
  IdleWatch(const std::string& directory, Duration linger);

  void add_unwatched_process(int pid) { unwatched_.push_back(pid); }
  bool has_unseen_users();

  /// Call one of these two on each turn of the loop.
  void note_users() { idle_since_ = never; }
  /// Returns when to call again.
  Instant note_no_known_users(Instant now);

  [[nodiscard]] bool expired() const { return expired_ && idle_since_ != never; }

 private:
  UniqueFd lease_;
  Duration linger_;
  std::vector<int> unwatched_;
  Instant idle_since_ = never;
  Instant next_look_{};
  bool expired_ = false;
};

}  // namespace softhca::daemon
