// What can keep a process from attaching to its fabric: getting round it, or saying what it is.
#pragma once

#include "base/system.hpp"

namespace softhca::preload {

/// /proc/self/mem, also in a process that is not dumpable.
Result<UniqueFd> open_own_memory();

/// /proc/self/maps, also after the main thread has exited.
UniqueFd open_own_maps();

/// None where there can be none: the daemon then watches the connection alone.
UniqueFd open_own_pidfd();

/// Refuses a fabric of another version.
Result<> check_version();

/// Once. rdma-core would report nothing but an errno, or no device.
void explain_failure_to_attach(const Reason& reason);
/// Once, for a process that has changed its user and looks for devices.
void explain_other_user();

}  // namespace softhca::preload
