// A run that is strict, reports or traces: what it prepares, and what it does after its program.
#pragma once

#include "cli/commands.hpp"

namespace softhca::cli {

/// For a program that had findings, and would have exited with 0.
inline constexpr int exit_findings = 66;

/// Before anything has started, and without changing the files.
Outcome<> check_outputs(const RunOptions& options);

/// Forks, and returns only in the child. `strict_seed` is that of a strict fabric.
Outcome<> fork_supervised(const FabricDirectory& fabric, const RunOptions& options,
                          std::optional<std::uint64_t> strict_seed);

}  // namespace softhca::cli
