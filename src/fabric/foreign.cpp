#include "fabric/foreign.hpp"

#include <algorithm>

namespace softhca::fabric {
namespace {

std::span<const GidEntry> rows_of(const adapter::PortRecord& port) {
  return {port.gids.data(), port.gids_used.load()};
}

bool is_unicast(const Gid& gid) {
  constexpr std::uint8_t first_ipv4_group = 224;
  if (gid.ipv4()) return gid.bytes[12] != 0 && gid.bytes[12] < first_ipv4_group;
  return !gid.empty() && !gid.multicast();
}

}  // namespace

bool is_foreign(const adapter::SharedFabric& fabric, const Gid& gid) {
  for (const adapter::AdapterState& adapter : fabric.adapters()) {
    for (const adapter::PortRecord& port : adapter.ports) {
      if (port.link_layer != LinkLayer::ethernet) continue;
      if (std::ranges::count(rows_of(port), gid, &GidEntry::gid) != 0) return false;
    }
  }
  return is_unicast(gid);
}

bool leaves_fabric(const adapter::SharedFabric& fabric, adapter::AdapterState& from,
                   const Address& address) {
  if (!fabric.state().network.listening || !address.global) return false;
  const adapter::PortRecord& port = from.port(address.port);
  const GidEntry& source = port.gids[address.global->source_gid_index % port.gids.size()];
  const Gid& destination = address.global->destination;
  return port.up && source.type == GidType::roce_v2 && source.gid.ipv4() == destination.ipv4() &&
         is_foreign(fabric, destination);
}

Reason why_not_sent(const GidEntry& source, const Gid& destination) {
  if (source.type != GidType::roce_v2) return reasons::NotRoceV2{destination};
  return reasons::NotListening{destination};
}

bool has_address(const adapter::PortRecord& port, const Gid& address) {
  return std::ranges::any_of(rows_of(port), [&](const GidEntry& row) {
    return row.type == GidType::roce_v2 && row.gid == address;
  });
}

}  // namespace softhca::fabric
