// `run --devices`: a copy of the fabric's part of /sys and /dev that lacks the other devices.
#pragma once

#include "abi/control/fabric_directory.hpp"
#include "base/complaint.hpp"

namespace softhca::cli {

/// Makes the view of the devices in `list`, unless the fabric in `directory` has it already, and
/// returns its name: the text of a DeviceSet.
Outcome<std::string> make_view(const control::FabricDirectory& fabric, std::string_view list);

}  // namespace softhca::cli
