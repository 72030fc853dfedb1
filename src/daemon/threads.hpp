// What the kernel says of another process's threads.
#pragma once

namespace softhca::daemon {

/// Whether no thread of the process was running or in an uninterruptible call when it was looked
/// at. False if that cannot be seen.
bool is_stopped(int pid);

}  // namespace softhca::daemon
