// What `softhca run` tells the preload library. It is read once, so a program may clear it.
#pragma once

#include <string_view>

namespace softhca::preload {

/// Null outside a fabric.
const char* fabric_directory();

/// True if there is no fabric only because it is another user's.
bool is_locked_out();

/// On a host, and under `--sticky`, `--allow-user` or `--no-access`, and in a run that keeps a log:
/// our variables as they were at the start, each with its null character. Otherwise empty.
std::string_view kept_variables();
/// The value of one of them.
std::string_view kept_variable(std::string_view name);

/// True under `--quiet`.
bool is_quiet();

/// The text of the DeviceSet that `--devices` has chosen.
std::string_view device_view();

/// Of the host that the program is on, with a null character after each. Empty without hosts.
std::string_view host_name();
std::string_view host_address();
/// What follows the fabric's directory in the path of the host's own.
std::string_view host_folder();
/// Whether it is on a host that has no namespaces.
bool shares_machine();

/// False under `--memory copy`.
bool may_use_pointers();

}  // namespace softhca::preload
