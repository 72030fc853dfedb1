#include "fabric/routing.hpp"

#include <algorithm>

#include "fabric/foreign.hpp"
#include "wire/headers.hpp"

namespace softhca::fabric {
namespace {

using adapter::PortRecord;

constexpr std::uint32_t vlan_tag_size = 4;

struct Endpoint {
  AdapterState* adapter = nullptr;
  PortNumber port = 0;
  /// False if the port has the address, and no QP can be there.
  bool serves = true;
};

/// Subnet management needs a link, and everything else an active one.
PortState state_for(Qpn destination) {
  return destination == Qpn{0} ? PortState::init : PortState::active;
}

std::uint8_t overhead_of(const PortRecord& port, const GidEntry* source) {
  std::uint32_t size = wire::bth_size + wire::icrc_size;
  size += port.link_layer == LinkLayer::ethernet ? wire::ethernet_header_size : wire::lrh_size;
  if (source != nullptr && source->vlan != no_vlan) size += vlan_tag_size;
  if (source != nullptr && source->type == GidType::roce_v2) {
    size += wire::udp_header_size + (source->gid.ipv4() ? wire::ipv4_header_size : wire::grh_size);
  } else if (source != nullptr) {
    size += wire::grh_size;
  }
  return static_cast<std::uint8_t>(size);
}

/// RoCE v2 is routed from one VLAN to another, and v1 is not.
bool has_gid(const PortRecord& port, const Gid& gid, const GidEntry& source) {
  const auto reached = [&](const GidEntry& row) {
    return row.type == source.type && row.gid == gid &&
           (row.type != GidType::roce_v1 || row.vlan == source.vlan);
  };
  return port.up &&
         std::any_of(port.gids.begin(), port.gids.begin() + port.gids_used.load(), reached);
}

/// The first active InfiniBand port that `fits`.
const PortRecord* find_port(const adapter::SharedFabric& fabric, auto fits) {
  for (AdapterState& adapter : fabric.adapters()) {
    for (PortNumber number = 1; number <= adapter.port_count; ++number) {
      const PortRecord& port = adapter.port(number);
      if (port.link_layer == LinkLayer::infiniband && port.up && fits(port)) return &port;
    }
  }
  return nullptr;
}

/// By GID alone if there is no LID, which a real subnet would not do, but programs written for RoCE
/// expect.
Lid lid_of(const adapter::SharedFabric& fabric, const Address& address) {
  if (address.lid != Lid{} || !address.global) return address.lid;
  const PortRecord* port = find_port(fabric, [&](const PortRecord& candidate) {
    return has_gid(candidate, address.global->destination, {.type = GidType::infiniband});
  });
  return port != nullptr ? port->lid : Lid{};
}

/// The adapter's port at which the switches deliver packets for `lid`. They are walked once for
/// each topology, whatever the QP.
PortAddress arrival_of(const adapter::SharedFabric& fabric, PortAddress from, Lid lid,
                       PortState least, Reason& why) {
  const std::uint32_t stamp = fabric.state().topology.load();
  auto& known = fabric.destinations_of(from).rows[raw(lid)].arrival;
  if (const auto arrival = known.load(); arrival.stamp == stamp) return arrival.port;
  const Journey journey = follow(fabric, from, lid, least);
  if (journey.arrived && !journey.end.on_switch()) {
    if (least == PortState::active) known.store({stamp, journey.end});
    return journey.end;
  }
  if (find_port(fabric, [&](const PortRecord& port) { return port.has_lid(lid); }) != nullptr) {
    why = reasons::RouteBroken{
        lid, journey.end.on_switch() ? switch_at(fabric, journey.end).lid : Lid{}, journey.exit};
  }
  return {};
}

/// The functions of an SR-IOV adapter share its LIDs. A GID names one, and else a QP's number does.
/// Management datagrams without a GID go to the physical function's QP1, which sorts them.
AdapterState* function_for(const adapter::SharedFabric& fabric, PortAddress to,
                           const Address& address, Qpn destination) {
  AdapterState& physical = fabric.adapters()[to.node];
  for (AdapterState& function :
       fabric.adapters().subspan(to.node, 1U + physical.virtual_functions)) {
    const PortRecord& port = function.port(to.port);
    if (address.global) {
      if (has_gid(port, address.global->destination, {.type = GidType::infiniband}))
        return &function;
    } else if (fabric.adapter_of(destination) == &function) {
      return port.up ? &function : nullptr;
    }
  }
  return address.global ? nullptr : &physical;
}

Endpoint find_on_infiniband(const adapter::SharedFabric& fabric, const PortRecord& from,
                            const Address& address, Lid lid, Qpn destination, Reason& why) {
  if (lid == permissive_lid && destination != Qpn{0}) return {};
  const PortAddress to = from.has_lid(lid)
                             ? from.place
                             : arrival_of(fabric, from.place, lid, state_for(destination), why);
  if (!to.exists()) return {};
  AdapterState* function = function_for(fabric, to, address, destination);
  return function != nullptr ? Endpoint{function, to.port} : Endpoint{};
}

/// Many ports may have the same address, so the QP's number picks one: the sender's own first.
Endpoint find_on_ethernet(const adapter::SharedFabric& fabric, Endpoint from, const Gid& gid,
                          const GidEntry& source, Qpn destination, Reason& why) {
  const std::span<AdapterState> adapters = fabric.adapters();
  Endpoint first{.serves = false};
  for (std::size_t step = 0; step < adapters.size(); ++step) {
    AdapterState& adapter = adapters[(from.adapter->index + step) % adapters.size()];
    for (PortNumber turn = 0; turn < adapter.port_count; ++turn) {
      const auto number = static_cast<PortNumber>((from.port - 1 + turn) % adapter.port_count + 1);
      if (!has_gid(adapter.port(number), gid, source)) continue;
      if (first.adapter == nullptr) first = {&adapter, number, false};
      const std::uint32_t identity = adapter.identity_of(destination, number);
      const bool its_number = fabric.adapter_of(Qpn{identity}) == &adapter;
      if (!its_number || adapter.qp(identity).identity.load() != identity) {
        if (why.is<reasons::NoRoute>()) why = reasons::NoSuchQp{destination};
        continue;
      }
      const PortNumber expected = adapter.qp(identity).port();
      if (expected == number) return {&adapter, number};
      why = expected == 0 ? Reason(reasons::PeerNotReady{QpState::reset})
                          : Reason(reasons::PeerOnOtherPort{number, expected});
    }
  }
  return first;
}

/// The GID alone names the adapter, which answers for a QP that it does not have.
Endpoint find_on_closed_network(const adapter::SharedFabric& fabric, const Gid& gid) {
  const auto index = adapter::closed_network_index(gid);
  if (!index || *index >= fabric.adapters().size()) return {};
  AdapterState& adapter = fabric.adapters()[*index];
  return adapter.closed_network && adapter.port(1).up ? Endpoint{&adapter, 1} : Endpoint{};
}

}  // namespace

Route depart(AdapterState& from, const Path& path, Reason& why, PortState least) {
  const Address& address = path.address;
  const PortRecord& port = from.port(address.port);
  const std::uint8_t gid_index = address.global ? address.global->source_gid_index : 0;
  const GidEntry* source = address.global ? &port.gids[gid_index % port.gids.size()] : nullptr;
  Route route{
      .from_port = address.port,
      .pkey = port.pkeys[path.pkey_index % port.pkeys.size()],
      .from_lid = static_cast<Lid>(raw(port.lid) | port.path_bits_of(address.source_path_bits)),
      .overhead = overhead_of(port, source)};
  if (port.link_layer == LinkLayer::infiniband) {
    route.service_level = address.service_level % 16;
  } else if (source != nullptr && source->vlan != no_vlan) {
    route.service_level = address.service_level % 8;
  }
  if (address.lid == permissive_lid && port.link_layer == LinkLayer::infiniband)
    route.from_lid = permissive_lid;
  if (from.is_silent()) {
    why = from.silence();
  } else if (port.link.state < least) {
    why = reasons::PortDown{address.port};
  } else if (source != nullptr && (source->gid.empty() || gid_index >= port.gids.size())) {
    why = reasons::EmptyGidEntry{address.port, gid_index};
  } else if (source == nullptr && port.link_layer == LinkLayer::ethernet) {
    why = reasons::GrhRequired{address.port};
  } else {
    route.reachable = true;
  }
  return route;
}

Route resolve(const adapter::SharedFabric& fabric, AdapterState& from, const Path& path,
              Qpn destination, Reason& why) {
  Route route = depart(from, path, why, state_for(destination));
  if (!route.reachable) return route;
  const Address& address = path.address;
  const PortRecord& port = from.port(address.port);
  Reason failure =
      reasons::NoRoute{address.lid, address.global ? address.global->destination : Gid{}};
  if (port.link_layer == LinkLayer::infiniband) route.to_lid = lid_of(fabric, address);
  const Endpoint to =
      from.closed_network ? find_on_closed_network(fabric, address.global->destination)
      : port.link_layer == LinkLayer::infiniband
          ? find_on_infiniband(fabric, port, address, route.to_lid, destination, failure)
          : find_on_ethernet(fabric, {&from, address.port}, address.global->destination,
                             port.gids[address.global->source_gid_index], destination, failure);
  if (to.adapter != nullptr && to.adapter->is_silent()) {
    route.reachable = false;
    why = to.adapter->silence();
    return route;
  }
  route.reachable = to.adapter != nullptr && to.serves;
  if (!route.reachable) why = failure;
  if (to.adapter == nullptr && !from.closed_network && port.link_layer == LinkLayer::ethernet &&
      is_foreign(fabric, address.global->destination)) {
    why = why_not_sent(port.gids[address.global->source_gid_index], address.global->destination);
  }
  if (to.adapter != nullptr) route.to_adapter = to.adapter->index;
  route.to_port = to.port;
  return route;
}

}  // namespace softhca::fabric
