// The built-in subnet manager. It needs no packets to see the subnet, and so acts at once.
#pragma once

#include "fabric/subnet.hpp"

namespace softhca::fabric {

/// Gives every linked port a LID, fills the switches' tables with shortest paths, and makes all
/// links active. Each part of the subnet that hangs together has a manager of its own: in its first
/// switch, or without one in its first port.
void sweep(Subnet& subnet);

/// Fills the switches' multicast tables for one of `Subnet::groups`, or empties them.
void route_group(Subnet& subnet, Lid group);

}  // namespace softhca::fabric
