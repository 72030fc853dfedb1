// Finding the user's program, and telling whether the preload library can get into it.
#pragma once

#include <optional>
#include <string>

#include "abi/control/program_file.hpp"
#include "softhca/reason.hpp"

namespace softhca::cli {

/// The file that a shell would execute for `name`.
Result<std::string> find_program(const std::string& name);

/// Why the program, or its interpreter, will not see the adapters. With the place of the fabric's
/// sysfs, it also says how to show that to the program.
std::optional<std::string> obstacle_to_serving(const std::string& path,
                                               const control::ProgramFile& file,
                                               const std::optional<std::string>& unmounted_sysfs);

}  // namespace softhca::cli
