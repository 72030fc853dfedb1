// `--mount-sysfs`: the fabric's entries in /sys itself, for programs that bypass libc.
#pragma once

#include <string>

#include "base/complaint.hpp"

namespace softhca::cli {

/// Moves this process into a mount namespace of its own; without privileges, into a user namespace
/// too. `root` is the fabric's stand-in for "/".
Outcome<> mount_sysfs(const std::string& root);

}  // namespace softhca::cli
