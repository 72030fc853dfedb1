// Checks of the faults and the capture file that a user asks for, before there is a fabric.
#pragma once

#include "base/complaint.hpp"
#include "config/description.hpp"

namespace softhca::config {

/// All that can be said without knowing the devices.
Outcome<> check_fault_grammar(std::string_view spec);
/// Of a finished description. It changes nothing, since a running fabric may be writing to the
/// file.
Outcome<> check_taps(const Description& description);

}  // namespace softhca::config
