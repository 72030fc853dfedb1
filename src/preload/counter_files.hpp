// Keeping the counters in sysfs fresh, also for a reader who holds a file open.
#pragma once

namespace softhca::preload {

/// Asks the daemon to bring the files up to date. If it cannot be asked, they keep the last values.
/// Keeps errno.
void refresh_counters();

/// From now on, going back to the start of this file refreshes it. `fd` may be -1.
void note_counter_file(int fd);

}  // namespace softhca::preload
