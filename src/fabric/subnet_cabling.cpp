// Building the subnet: its nodes as they leave the factory, and the cables between them.
#include "base/result.hpp"
#include "fabric/builtin_manager.hpp"
#include "fabric/subnet.hpp"

namespace softhca::fabric {
namespace {

namespace capability = wire::capability;

// The switches are SwitchX-2, which is FDR.
constexpr std::uint32_t switch_vendor = 0x02c9;
constexpr std::uint16_t switch_part = 0xc738;
constexpr std::uint8_t fdr = 16;
/// Below those of the adapters, so that no manager on one of them outranks the built-in one.
constexpr std::uint64_t first_switch_guid = 0x0002c90300400000;
constexpr std::size_t switch_pkeys = 8;

/// `speed` is the best that a lane can do.
wire::PortInfo fresh_port(std::uint8_t speed, Mtu mtu) {
  constexpr std::uint8_t widths = wire::width_1x | wire::width_4x;
  constexpr std::uint8_t eight_lanes = 4;
  const auto up_to = [](unsigned best) {
    const auto all = static_cast<std::uint8_t>(best == 0 ? 0 : best * 2 - 1);
    return wire::LinkOptions{all, all, static_cast<std::uint8_t>(best)};
  };
  return {.width = {widths, widths, wire::width_4x},
          .speed = up_to(std::min(speed, std::uint8_t{4})),
          .extended_speed = up_to(speed / fdr),
          .neighbour_mtu = mtu,
          .mtu_capability = mtu,
          .lane_capability = eight_lanes,
          .operational_lanes = eight_lanes,
          .arbitration_rows = 8};
}

void make_end_port(wire::PortInfo& info, std::uint32_t capabilities) {
  info.gid_prefix = wire::link_local_prefix;
  info.guids = 1;
  info.response_time = 16;
  info.capabilities = capabilities | capability::traps | capability::lane_mapping |
                      capability::system_image_guid | capability::capability_notices |
                      (info.extended_speed.supported != 0 ? capability::extended_speeds : 0);
}

/// One switch, or if that has too few ports, one above several.
Topology star_of(const std::vector<CableEnd>& hosts) {
  constexpr std::size_t usual_ports = 36, hosts_per_leaf = 240, uplinks = 8;
  const auto end = [](std::size_t index, std::size_t port) {
    return CableEnd{"switch" + std::to_string(index), static_cast<PortNumber>(port)};
  };
  Topology star;
  if (hosts.empty()) return star;
  const bool flat = hosts.size() <= max_switch_ports;
  star.switches.push_back(
      {"switch0", static_cast<PortNumber>(std::max(usual_ports, flat ? hosts.size() : 0))});
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    const std::size_t leaf = i / hosts_per_leaf;
    star.cables.push_back({hosts[i], flat ? end(0, i + 1) : end(leaf + 1, i % hosts_per_leaf + 1)});
    if (flat || i % hosts_per_leaf != 0) continue;
    star.switches.push_back({end(leaf + 1, 0).node, hosts_per_leaf + uplinks});
    for (std::size_t link = 1; link <= uplinks; ++link) {
      star.cables.push_back({end(leaf + 1, hosts_per_leaf + link), end(0, leaf * uplinks + link)});
    }
  }
  return star;
}

}  // namespace

Result<std::unique_ptr<Subnet>> Subnet::create(adapter::SharedFabric& shared,
                                               std::deque<adapter::Adapter>& adapters,
                                               const Topology& topology) {
  auto subnet = std::make_unique<Subnet>(shared, adapters);
  shared.state().subnet_manager = topology.subnet_manager;
  subnet->adapters_.reserve(adapters.size());
  for (adapter::Adapter& adapter : adapters) subnet->add_adapter(adapter);
  std::vector<CableEnd> hosts;
  for (const SubnetPort* port : subnet->end_ports_) {
    hosts.push_back({subnet->node(port->address).name, port->address.port});
  }
  const bool described = !topology.switches.empty() || !topology.cables.empty();
  SOFTHCA_TRY(subnet->build(described ? topology : star_of(hosts)));
  return subnet;
}

void Subnet::add_adapter(adapter::Adapter& adapter) {
  const adapter::Identity& identity = adapter.model().identity();
  const adapter::AdapterState& state = adapter.state();
  SubnetNode& added = adapters_.emplace_back();
  added.name = adapter.name();
  added.info = {.type = wire::NodeType::adapter,
                .port_count = state.port_count,
                .system_guid = state.guid,
                .node_guid = state.guid,
                .pkeys = adapter.limits().pkeys,
                .device_id = identity.pci_device,
                .revision = identity.hardware_revision,
                .vendor_id = identity.vendor_id};
  added.ports.resize(state.port_count + 1U);
  for (adapter::Port& host : adapter.ports()) {
    SubnetPort& own = added.ports[host.number()];
    own.address = PortAddress::of_adapter(state.index, host.number());
    own.info = fresh_port(identity.infiniband_speed, adapter.limits().mtu);
    if (host.ethernet() || host.record().place != own.address) {
      own.info.physical_state = adapter::PhysicalState::disabled;
      continue;
    }
    make_end_port(own.info, capability::automatic_migration | capability::communication_management |
                                capability::client_reregistration);
    own.info.guids += state.virtual_functions;
    own.host = &host;
    host.keeper = this;
    end_ports_.push_back(&own);
  }
}

Result<> Subnet::add_switch(const SwitchSpec& spec) {
  const auto named = [&](const SubnetNode& other) { return other.name == spec.name; };
  if (spec.name.empty() || spec.name.size() > max_switch_name || spec.ports == 0 ||
      spec.ports > max_switch_ports || std::ranges::any_of(switches_, named) ||
      std::ranges::any_of(adapters_, named)) {
    return refuse(reasons::InvalidValue{Quantity::switch_index, switches_.size()});
  }
  const PortAddress address = PortAddress::of_switch(switches_.size());
  const Guid guid{first_switch_guid + ((address.node + 1ULL) << 8)};
  SubnetNode& added = switches_.emplace_back();
  added.name = spec.name;
  added.info = {.type = wire::NodeType::switch_node,
                .port_count = spec.ports,
                .system_guid = guid,
                .node_guid = guid,
                .pkeys = switch_pkeys,
                .device_id = switch_part,
                .revision = 0xa2,
                .vendor_id = switch_vendor};
  added.switch_info = {.unicast_capacity = adapter::SwitchRecord::unicast_capacity,
                       .multicast_capacity = adapter::SwitchRecord::multicast_capacity};
  added.pkeys.resize(switch_pkeys);
  added.pkeys[0] = default_pkey;
  // It holds no adapter back.
  std::uint8_t speed = fdr;
  for (const adapter::Adapter& adapter : hardware_) {
    speed = std::max(speed, adapter.model().identity().infiniband_speed);
  }
  for (unsigned number = 0; number <= spec.ports; ++number) {
    added.ports.push_back({.address = address.sibling(static_cast<PortNumber>(number)),
                           .info = fresh_port(speed, Mtu::bytes_4096)});
  }
  // A base port 0 has no link to wait for.
  wire::PortInfo& own = added.ports[0].info;
  make_end_port(own, 0);
  own.state = PortState::active;
  own.physical_state = adapter::PhysicalState::link_up;
  end_ports_.push_back(added.ports.data());
  switch_at(shared_, address).port_count = spec.ports;
  return {};
}

Result<> Subnet::add_cable(const Cable& cable, std::size_t index) {
  SubnetPort* a = find(cable.from.node, cable.from.port);
  SubnetPort* b = find(cable.to.node, cable.to.port);
  if (a == nullptr || b == nullptr || a == b || a->peer.exists() || b->peer.exists()) {
    return refuse(reasons::InvalidValue{Quantity::cable_index, index});
  }
  link_at(shared_, a->address).peer = a->peer = b->address;
  link_at(shared_, b->address).peer = b->peer = a->address;
  a->info.neighbour_mtu = b->info.neighbour_mtu =
      std::min(a->info.mtu_capability, b->info.mtu_capability);
  train(*a);
  return {};
}

Result<> Subnet::build(const Topology& topology) {
  SOFTHCA_TRY(at_most(Quantity::switches, topology.switches.size(), max_switches));
  for (const SwitchSpec& spec : topology.switches) SOFTHCA_TRY(add_switch(spec));
  for (std::size_t index = 0; index < topology.cables.size(); ++index) {
    SOFTHCA_TRY(add_cable(topology.cables[index], index));
  }
  for (SubnetPort* end_port : end_ports_) publish(*end_port);
  if (manages_itself()) sweep(*this);
  return {};
}

}  // namespace softhca::fabric
