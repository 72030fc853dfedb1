// `--allow-user`: opening a fabric's files to the users that it names.
#pragma once

#include <span>

#include "abi/control/fabric_directory.hpp"

namespace softhca::cli {

/// Gives each the right to pass through the runtime directory and the fabric's, by an ACL.
Outcome<> open_to_users(const control::FabricDirectory& fabric,
                        std::span<const std::uint32_t> users);

}  // namespace softhca::cli
