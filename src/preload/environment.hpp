// What `softhca run` tells the preload library. It is read once, so a program may clear it.
#pragma once

#include <string_view>

namespace softhca::preload {

/// Null outside a fabric.
const char* fabric_directory();

/// True under `--quiet`.
bool is_quiet();

/// The text of the DeviceSet that `--devices` has chosen.
std::string_view device_view();

/// False under `--memory copy`.
bool may_use_pointers();

}  // namespace softhca::preload
