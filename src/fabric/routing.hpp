// Where an address leads: on InfiniBand through the subnet's switches, while all Ethernet ports
// hang on one of their own.
#pragma once

#include "fabric/forwarding.hpp"

namespace softhca::fabric {

using adapter::AdapterState;
using adapter::Route;

/// The sender's side of a route: `reachable` if a packet can leave the port at all.
/// Otherwise `why` is set, here and below.
Route depart(AdapterState& from, const Path& path, Reason& why,
             PortState least = PortState::active);

/// The whole route to QP `destination`.
Route resolve(const adapter::SharedFabric& fabric, AdapterState& from, const Path& path,
              Qpn destination, Reason& why);

/// At least one must be a full member of the partition.
constexpr bool partitions_match(Pkey a, Pkey b) {
  constexpr std::uint16_t full_member = 0x8000;
  return ((raw(a) ^ raw(b)) & ~full_member) == 0 && (raw(a) & ~full_member) != 0 &&
         ((raw(a) | raw(b)) & full_member) != 0;
}

/// A QP that gets a copy of a multicast packet or of a frame.
struct Recipient {
  AdapterState* adapter;
  std::uint32_t identity;
  PortNumber port;
  /// The one by which RSS has picked it.
  std::uint32_t receive_hash = 0;
};

template <class Visitor>
void for_each_member(const adapter::SharedFabric& fabric, const Audience& audience,
                     const Gid& group, Visitor visit) {
  for (AdapterState& adapter : fabric.adapters()) {
    adapter::MulticastTable& table = adapter.multicast;
    for (std::uint32_t row = 0; row < table.used.load(); ++row) {
      if (table.groups[row] != group) continue;
      for (std::uint32_t i = 0; i < table.members[row].used.load(); ++i) {
        const std::uint32_t identity = table.members[row].qps[i].load();
        const PortNumber port = identity == 0 ? 0 : adapter.qp(identity).port();
        if (port != 0 && audience.includes(adapter.port(port))) {
          visit(Recipient{&adapter, identity, port});
        }
      }
    }
  }
}

}  // namespace softhca::fabric
