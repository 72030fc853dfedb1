// A packet's way through the switches of the InfiniBand subnet, by their forwarding tables.
#pragma once

#include <bitset>

#include "adapter/shared_fabric.hpp"

namespace softhca::fabric {

using adapter::PortAddress;
using adapter::PortState;

/// Where a packet has got to.
struct Journey {
  /// On a switch, the port that it came in by.
  PortAddress end;
  bool arrived = false;
  /// If it has not: the port that it should have left by.
  PortNumber exit = adapter::SwitchRecord::no_port;
};

inline adapter::SwitchRecord& switch_at(const adapter::SharedFabric& fabric, PortAddress port) {
  return fabric.state().switches[port.node];
}

inline adapter::PortRecord& adapter_port_at(const adapter::SharedFabric& fabric, PortAddress port) {
  return fabric.adapters()[port.node].port(port.port);
}

inline adapter::LinkRecord& link_at(const adapter::SharedFabric& fabric, PortAddress port) {
  return port.on_switch() ? switch_at(fabric, port).links[port.port]
                          : adapter_port_at(fabric, port).link;
}

/// The far end of the port's cable, if both ends are at least in state `least`.
inline PortAddress across(const adapter::SharedFabric& fabric, PortAddress port, PortState least) {
  const adapter::LinkRecord& link = link_at(fabric, port);
  const bool carries =
      link.peer.exists() && link.state >= least && link_at(fabric, link.peer).state >= least;
  return carries ? link.peer : PortAddress{};
}

/// Follows a unicast packet, and calls `cross(out, in)` for each cable on its way. The permissive
/// LID is that of the next port, whichever it is.
template <class Crossing>
Journey follow(const adapter::SharedFabric& fabric, PortAddress from, Lid lid, PortState least,
               Crossing cross) {
  PortAddress at = from;
  // Any more, and the tables send it in circles.
  for (std::size_t hops = 0; hops <= max_switches + 1; ++hops) {
    if (hops > 0 && lid == permissive_lid) return {at, true};
    PortAddress out = at;
    if (at.on_switch()) {
      const adapter::SwitchRecord& node = switch_at(fabric, at);
      const bool own = adapter::covers(node.lid, 0, lid);
      out.port = hops == 0 && own ? 0 : node.port_for(lid);
      if (out.port == 0) return {at, own};
      if (out.port > node.port_count || (hops > 0 && out == at)) return {at};
    } else if (const bool own = adapter_port_at(fabric, at).has_lid(lid); own || hops > 0) {
      return {at, own};
    }
    const PortAddress in = across(fabric, out, least);
    if (!in.exists()) return {at, false, out.port};
    cross(out, in);
    at = in;
  }
  return {at};
}

inline Journey follow(const adapter::SharedFabric& fabric, PortAddress from, Lid lid,
                      PortState least) {
  return follow(fabric, from, lid, least, [](PortAddress /*out*/, PortAddress /*in*/) {});
}

/// Follows every copy of a multicast packet. No switch forwards it twice.
template <class Crossing>
// NOLINTNEXTLINE(misc-no-recursion): no deeper than there are switches.
void flood(const adapter::SharedFabric& fabric, PortAddress out, Lid group,
           std::bitset<max_switches>& passed, const Crossing& cross) {
  const PortAddress in = across(fabric, out, PortState::active);
  if (!in.exists()) return;
  cross(out, in);
  if (!in.on_switch() || passed[in.node]) return;
  passed.set(in.node);
  const adapter::SwitchRecord& node = switch_at(fabric, in);
  for (unsigned number = 1; number <= node.port_count; ++number) {
    const auto port = static_cast<PortNumber>(number);
    if (port != in.port && node.copies_to(group, port)) {
      flood(fabric, in.sibling(port), group, passed, cross);
    }
  }
}

/// The adapter ports that a multicast packet reaches.
class Audience {
 public:
  Audience(const adapter::SharedFabric& fabric, const adapter::PortRecord& sender, Lid group);

  [[nodiscard]] bool includes(const adapter::PortRecord& port) const;

 private:
  static std::size_t bit_of(PortAddress port) {
    return port.node * adapter::max_ports + (port.port - 1U) % adapter::max_ports;
  }

  const adapter::PortRecord& sender_;
  /// Under the built-in manager nobody has to join: it reaches all that share the sender's manager.
  bool open_to_all_;
  std::bitset<adapter::max_adapters * adapter::max_ports> reached_;
};

}  // namespace softhca::fabric
