// Rules that steer Ethernet frames to raw packet QPs, and IP over InfiniBand to UD QPs.
#pragma once

#include <cstdint>

#include "softhca/ids.hpp"

namespace softhca {

/// The parts of a frame that a rule can match, in host order; 0 where the frame has none.
struct FlowFields {
  Mac destination_mac{};
  Mac source_mac{};
  std::uint16_t ether_type = 0;
  std::uint16_t vlan_tag = 0;
  std::uint32_t source_ip = 0;
  std::uint32_t destination_ip = 0;
  std::uint16_t source_port = 0;
  std::uint16_t destination_port = 0;
  std::uint32_t ip_protocol = 0;
  // Not every adapter can match these.
  Gid source_ipv6{};
  Gid destination_ipv6{};
  std::uint32_t flow_label = 0;
  std::uint16_t traffic_class = 0;
  std::uint16_t hop_limit = 0;
};

enum class FlowKind : std::uint8_t {
  /// The frames that match, unless a rule of lower `priority` takes them.
  normal,
  /// The frames that no other rule takes.
  all_default,
  /// The multicast frames that no normal rule takes.
  multicast_default,
  /// A copy of every frame that the port sends or receives.
  sniffer,
};

struct FlowRule {
  FlowKind kind = FlowKind::normal;
  PortNumber port = 0;
  std::uint16_t priority = 0;
  /// Takes a copy, and leaves the frame to other rules.
  bool dont_trap = false;
  FlowFields value;
  FlowFields mask;
  /// It matches IPv6, or more of an IPv4 header than its addresses.
  bool extended = false;
};

}  // namespace softhca
