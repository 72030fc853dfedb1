// Putting a program on one of a fabric's hosts.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "abi/control/fabric_directory.hpp"
#include "abi/control/hosts.hpp"
#include "config/description.hpp"

namespace softhca::cli {

/// Of a fabric that is running.
Outcome<config::Description> running_description(const control::FabricDirectory& fabric);

/// The host of the enclosing `run`, if that is in this fabric.
std::optional<std::uint32_t> enclosing_host(const control::FabricDirectory& fabric,
                                            const config::Description& description);

/// Moves this process into the host's namespaces, if it has any, and sets the environment of a
/// program there. Returns a warning for the user, or an empty text.
Outcome<std::string> enter_host(const control::FabricDirectory& fabric,
                                const config::Description& description, std::uint32_t host,
                                std::uint32_t from = control::HostRequest::from_outside);

/// As `execvp` does for a path, but past the preload library, which would put the former host's
/// variables back. Returns only if it fails.
void exec_on_host(const std::string& path, std::vector<std::string> command);

/// Where the sysfs tree of this process's host lies, by its environment.
std::string tree_directory(const control::FabricDirectory& fabric);

/// What softhca does under the name `ssh`. Returns the exit status.
int ssh(const std::vector<std::string>& words);

}  // namespace softhca::cli
