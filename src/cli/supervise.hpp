// A strict run has the last word on its exit status, so it stays, as its program's parent.
#pragma once

#include <string>

#include "base/complaint.hpp"

namespace softhca::cli {

/// For a program that had findings, and would have exited with 0.
inline constexpr int exit_findings = 66;

/// Forks, and returns only in the child. The parent passes signals on, and then ends as the child
/// has, unless that would hide a finding.
Outcome<> supervise(const std::string& directory, const std::string& seed);

}  // namespace softhca::cli
