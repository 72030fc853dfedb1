// Making this process a user of a fabric, whose daemon is started if there is none.
#pragma once

#include <string>
#include <vector>

#include "abi/control/fabric_directory.hpp"
#include "config/options.hpp"

namespace softhca::cli {

struct Wish {
  control::FabricDirectory fabric;
  config::Wanted wanted;
  bool is_private = false;
  bool until_down = false;
  /// It neither starts a fabric nor replaces an idle one.
  bool only_joins = false;
};

/// `executable` is softhca itself. Returns the daemon's pid.
Outcome<int> join(const Wish& wish, const std::string& executable);

struct Installation {
  std::string executable;
  std::string library;
};

Outcome<Installation> find_installation();

struct RunOptions;
/// Joins, and sets this process's environment to that of a program in the fabric.
Outcome<> enter_fabric(const Wish& wish, const RunOptions& options);

void close_from(int first);

/// A null-terminated array for `exec`, pointing into `words`.
std::vector<char*> exec_arguments(const std::vector<std::string>& words);

}  // namespace softhca::cli
