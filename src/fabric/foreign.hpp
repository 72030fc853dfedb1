// Which paths leave the fabric for another machine.
#pragma once

#include "adapter/shared_fabric.hpp"

namespace softhca::fabric {

/// Whether it could be one machine's, and no Ethernet port of the fabric has it, up or down.
bool is_foreign(const adapter::SharedFabric& fabric, const Gid& gid);

/// Whether packets for `address` go to the network, from a port that can send them.
bool leaves_fabric(const adapter::SharedFabric& fabric, adapter::AdapterState& from,
                   const Address& address);

/// Why a packet for a foreign GID that does not leave the fabric goes nowhere.
Reason why_not_sent(const GidEntry& source, const Gid& destination);

/// Whether the port answers to this address over RoCE v2.
bool has_address(const adapter::PortRecord& port, const Gid& address);

}  // namespace softhca::fabric
