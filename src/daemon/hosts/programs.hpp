// Which of the machine's processes are on a host, and stopping them all.
#pragma once

#include <sys/types.h>

#include <array>
#include <functional>
#include <set>
#include <span>

namespace softhca::daemon {

/// How a host's programs are known since its last boot. Plain data.
struct HostMarks {
  /// The inode of its UTS namespace; 0 if it has none.
  ino_t uts = 0;
  /// In their environment.
  std::array<char, 37> boot_id{};
};

using Pids = std::set<pid_t>;
using HostChoice = std::function<bool(std::size_t host)>;

/// Those that live on the chosen hosts. A process with no host's marks is on its parent's host.
Pids programs_on(std::span<const HostMarks> hosts, const HostChoice& chosen);

/// Sends SIGSTOP to those that `find` gives, until it gives no new one, so that none can fork away
/// or see another end.
Pids stop_all(const std::function<Pids()>& find);
void signal_all(const Pids& programs, int signal);

}  // namespace softhca::daemon
