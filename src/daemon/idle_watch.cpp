#include "daemon/idle_watch.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <csignal>

namespace softhca::daemon {
namespace {

/// A process lets go of the lease during `exec`, so one look proves nothing.
constexpr int looks_per_linger = 8;
constexpr Duration look_interval_in_use = std::chrono::milliseconds(250);

}  // namespace

IdleWatch::IdleWatch(const std::string& directory, Duration linger)
    : lease_(open_file((directory + "/lease").c_str(), O_RDONLY)), linger_(linger) {}

bool IdleWatch::has_unseen_users() {
  std::erase_if(unwatched_, [](int pid) { return ::kill(pid, 0) != 0 && errno == ESRCH; });
  if (!unwatched_.empty()) return true;
  if (::flock(lease_.get(), LOCK_EX | LOCK_NB) != 0) return errno == EWOULDBLOCK;
  ::flock(lease_.get(), LOCK_UN);
  return false;
}

Instant IdleWatch::note_no_known_users(Instant now) {
  if (now < next_look_) return next_look_;
  if (has_unseen_users()) {
    note_users();
    next_look_ = now + look_interval_in_use;
  } else {
    idle_since_ = std::min(idle_since_, now);
    expired_ = now - idle_since_ >= linger_;
    next_look_ = now + linger_ / looks_per_linger;
  }
  return next_look_;
}

}  // namespace softhca::daemon
