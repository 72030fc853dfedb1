// Making this process a user of a fabric, whose daemon is started if there is none.
#pragma once

#include <climits>
#include <string>
#include <vector>

#include "abi/control/fabric_directory.hpp"
#include "config/options.hpp"

namespace softhca::cli {

struct FabricChoice {
  control::FabricDirectory fabric;
  config::Wanted wanted;
  bool is_private = false;
  bool until_down = false;
  /// It neither starts a fabric nor replaces an idle one.
  bool only_joins = false;
};

/// `executable` is softhca itself. Returns the daemon's pid.
Outcome<int> join(const FabricChoice& choice, const std::string& executable);

struct Installation {
  std::string executable;
  std::string library;
};

Outcome<Installation> find_installation();

struct RunOptions;
/// Joins, and sets this process's environment to that of a program in the fabric.
Outcome<> enter_fabric(const FabricChoice& choice, const RunOptions& options);

/// Also where the kernel or a sandbox has no `close_range`.
void close_descriptors(int first, int last = INT_MAX);

/// A null-terminated array for `exec`, pointing into `words`.
std::vector<char*> exec_arguments(const std::vector<std::string>& words);

}  // namespace softhca::cli
