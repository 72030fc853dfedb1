// The options that name some of a fabric's devices: `--devices` and `--no-access`.
#pragma once

#include "abi/control/fabric_directory.hpp"
#include "base/complaint.hpp"
#include "base/device_set.hpp"
#include "config/description.hpp"

namespace softhca::cli {

/// Those in a list with commas. `option` is for the complaint.
Outcome<DeviceSet> find_devices(const config::Description& description, const std::string& option,
                                std::string_view list);

/// Has the running fabric make the view of these devices, and returns the text that names it.
Outcome<std::string> make_view(const control::FabricDirectory& fabric,
                               const config::Description& description, std::string_view list);

}  // namespace softhca::cli
