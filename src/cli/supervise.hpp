// Staying as a program's parent, for a run that has the last word.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "base/complaint.hpp"

namespace softhca::cli {

struct Ending {
  /// As from waitpid.
  int status = 0;
  /// This process was sent a signal that asks it to end.
  bool interrupted = false;
};

/// Forks, and returns nothing in the child. The parent passes signals on until the child has ended,
/// and keeps them blocked afterwards. With `kept`, it first closes all other descriptors but its
/// standard error, so that the program's end of a pipe is the last one.
Outcome<std::optional<Ending>> supervise(std::optional<std::span<const int>> kept);

/// Ends this process as one with that status has ended.
[[noreturn]] void end_as(int status);

/// As in "SIGSEGV".
std::string signal_name(int number);
/// As in "exited with 3".
std::string ending_of(int status);

}  // namespace softhca::cli
