// The Ethernet switch, and the steering rules that hand its frames to QPs and work queues.
#pragma once

#include <functional>

#include "fabric/routing.hpp"
#include "wire/ip_headers.hpp"

namespace softhca::fabric {

/// An Ethernet frame or an IP over InfiniBand datagram, as the rules see it.
struct Frame {
  /// `start` has its first bytes, in which `headers` have been found.
  Frame(ByteView start, const wire::IpHeaders& headers, LinkLayer link_layer);

  const wire::IpHeaders& ip;
  FlowFields fields;
};

constexpr bool is_multicast(const Mac& mac) { return (mac[0] & 1) != 0; }

/// Visits each QP that gets a frame which leaves `from` through `port`.
void steer(const adapter::SharedFabric& fabric, AdapterState& from, PortNumber port,
           const Frame& frame, const std::function<void(const Recipient&)>& visit);
/// The same for a datagram to a network interface's QP, which gets what no rule takes.
void steer(const Recipient& interface, const Frame& datagram,
           const std::function<void(const Recipient&)>& visit);

}  // namespace softhca::fabric
