// What the kernel says of another process's threads.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>

namespace softhca::daemon {

struct TaskStatus {
  /// As `ps` shows it.
  char state = 0;
  pid_t parent = 0;
};

/// From a process's or a thread's folder in /proc. Nothing if it has gone.
std::optional<TaskStatus> read_task_status(const std::filesystem::path& folder);

/// Whether no thread of the process was running or in an uninterruptible call when it was looked
/// at. False if that cannot be seen.
bool is_stopped(int pid);

}  // namespace softhca::daemon
