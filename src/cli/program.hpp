// Finding the user's program, and telling whether the preload library can get into it.
#pragma once

#include <optional>
#include <string>

#include "softhca/reason.hpp"

namespace softhca::cli {

/// The file that a shell would execute for `name`.
Result<std::string> find_program(const std::string& name);

/// The interpreter that a script names; nothing for other files.
std::optional<std::string> interpreter_of(const std::string& path);

/// Why the program, or its interpreter, will not see the adapters.
std::optional<std::string> obstacle_to_preloading(const std::string& path);

}  // namespace softhca::cli
