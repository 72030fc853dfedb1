// What a Set of PortInfo does to a port.
#pragma once

#include "fabric/subnet.hpp"

namespace softhca::subnet {

/// False, and nothing changes, if a field is invalid or the port cannot go to the state.
bool configure(fabric::Subnet& subnet, fabric::SubnetPort& port, const wire::PortInfo& wanted);

}  // namespace softhca::subnet
