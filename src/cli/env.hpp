// `softhca env`: the variables with which a program joins a fabric without `run`.
#pragma once

#include "cli/commands.hpp"

namespace softhca::cli {

/// The fabric, which is started if need be, then stays until `down`.
int print_environment(const RunOptions& options, const std::string& format);

}  // namespace softhca::cli
