// The Ethernet switch, and the steering rules that hand its frames to raw packet QPs.
#pragma once

#include <functional>

#include "fabric/routing.hpp"

namespace softhca::fabric {

/// Enough for a VLAN tag, an IPv4 header with options, and two ports.
inline constexpr std::size_t steering_bytes = 96;

/// `headers` is the start of a frame, and has at least its Ethernet header.
FlowFields fields_of(ByteView headers);

constexpr bool is_multicast(const Mac& mac) { return (mac[0] & 1) != 0; }

/// Visits each QP that gets a frame which leaves `from` through `port`.
void steer(const adapter::SharedFabric& fabric, AdapterState& from, PortNumber port,
           const FlowFields& frame, const std::function<void(const Recipient&)>& visit);

}  // namespace softhca::fabric
