// The link and network headers that a packet inside the fabric would have on a cable.
#pragma once

#include "adapter/shared_fabric.hpp"
#include "wire/frame.hpp"

namespace softhca::fabric {

/// What neighbour discovery would find; zeros if nobody has the address.
Mac mac_of(const adapter::SharedFabric& fabric, const Gid& gid);

/// Of a packet that a QP of that type sends to `address`, which leads along `route`.
wire::Envelope envelope_of(const adapter::SharedFabric& fabric, adapter::AdapterState& sender,
                           QpType type, const Address& address, const adapter::Route& route);

}  // namespace softhca::fabric
