#include "fabric/builtin_manager.hpp"

#include <set>

namespace softhca::fabric {
namespace {

using adapter::SwitchRecord;

constexpr std::uint8_t subnet_timeout = 18;

/// The switches that can be reached from one, nearest first.
struct Tree {
  static constexpr std::uint16_t unreached = UINT16_MAX;

  std::vector<std::uint8_t> order;
  // By switch.
  std::vector<std::uint16_t> distance;
  std::vector<PortNumber> port_to_root;
};

bool leads_to_switch(const SubnetPort& port) { return port.linked() && port.peer.on_switch(); }

Tree tree_from(Subnet& subnet, std::uint8_t root) {
  const std::size_t count = subnet.switches().size();
  Tree tree{{root}, std::vector(count, Tree::unreached), std::vector<PortNumber>(count)};
  tree.distance[root] = 0;
  for (std::size_t next = 0; next < tree.order.size(); ++next) {
    const std::uint8_t at = tree.order[next];
    for (const SubnetPort& port : subnet.switches()[at].ports) {
      if (!leads_to_switch(port) || tree.distance[port.peer.node] != Tree::unreached) continue;
      tree.distance[port.peer.node] = tree.distance[at] + 1;
      tree.port_to_root[port.peer.node] = port.peer.port;
      tree.order.push_back(port.peer.node);
    }
  }
  return tree;
}

/// The switch port by which packets leave for an end port, if there is one.
PortAddress last_hop_to(const SubnetPort& end_port) {
  if (end_port.address.on_switch()) return end_port.address;
  return leads_to_switch(end_port) ? end_port.peer : PortAddress{};
}

/// A port keeps its LID for as long as no other has it. Returns the highest.
Lid assign_lids(Subnet& subnet) {
  std::set<Lid> taken{Lid{}};
  for (SubnetPort* port : subnet.end_ports()) {
    port->info.lid_mask_count = 0;
    if (!taken.insert(port->info.lid).second) port->info.lid = {};
  }
  std::uint16_t candidate = 0;
  for (SubnetPort* port : subnet.end_ports()) {
    while (port->linked() && port->info.lid == Lid{}) {
      if (taken.insert(Lid{++candidate}).second) port->info.lid = Lid{candidate};
    }
  }
  return *taken.rbegin();
}

void assign_managers(Subnet& subnet) {
  std::vector<Lid> managers(subnet.switches().size());
  for (std::size_t first = 0; first < managers.size(); ++first) {
    if (managers[first] != Lid{}) continue;
    for (const std::uint8_t reached : tree_from(subnet, static_cast<std::uint8_t>(first)).order) {
      managers[reached] = subnet.switches()[first].ports[0].info.lid;
    }
  }
  for (SubnetPort* port : subnet.end_ports()) {
    if (!port->linked()) continue;
    const PortAddress hop = last_hop_to(*port);
    port->info.manager_lid = hop.exists()
                                 ? managers[hop.node]
                                 : subnet.port(std::min(port->address, port->peer)).info.lid;
    port->info.subnet_timeout = subnet_timeout;
  }
}

/// Of the ports that lead one hop nearer to a destination, it takes the least used.
class Router {
 public:
  Router(Subnet& subnet, Lid top)
      : subnet_(subnet),
        tables_(subnet.switches().size(), std::vector(raw(top) + 1U, SwitchRecord::no_port)),
        loads_(subnet.switches().size()) {}

  /// For the end ports that hang on one switch.
  void route_to(std::uint8_t target) {
    std::vector<std::pair<Lid, PortNumber>> destinations;
    for (const SubnetPort* port : subnet_.end_ports()) {
      const PortAddress hop = last_hop_to(*port);
      if (hop.exists() && hop.node == target) destinations.emplace_back(port->info.lid, hop.port);
    }
    for (const auto& [lid, port] : destinations) tables_[target][raw(lid)] = port;
    const Tree tree = tree_from(subnet_, target);
    for (const std::uint8_t at : std::span(tree.order).subspan(1)) {
      const std::vector<PortNumber> nearer = ports_towards_root(tree, at);
      const auto load = [&](PortNumber port) { return loads_[at][port]; };
      for (const auto& [lid, last_port] : destinations) {
        const PortNumber port = std::ranges::min(nearer, {}, load);
        tables_[at][raw(lid)] = port;
        // Switches themselves get next to no traffic.
        if (last_port != 0) ++loads_[at][port];
      }
    }
  }

  /// Row by row, so that a route which stays is never gone for a moment.
  void install() const {
    for (std::size_t index = 0; index < tables_.size(); ++index) {
      SwitchRecord& record = switch_at(subnet_.shared(), PortAddress::of_switch(index));
      for (std::size_t lid = 0; lid < tables_[index].size(); ++lid) {
        record.set_row(static_cast<Lid>(lid), tables_[index][lid]);
      }
      wire::SwitchInfo& info = subnet_.switches()[index].switch_info;
      info.unicast_top = record.top = static_cast<Lid>(tables_[index].size() - 1);
      info.port_state_changed = false;
    }
  }

 private:
  [[nodiscard]] std::vector<PortNumber> ports_towards_root(const Tree& tree,
                                                           std::uint8_t at) const {
    std::vector<PortNumber> nearer;
    for (const SubnetPort& port : subnet_.switches()[at].ports) {
      if (leads_to_switch(port) && tree.distance[port.peer.node] < tree.distance[at]) {
        nearer.push_back(port.address.port);
      }
    }
    return nearer;
  }

  Subnet& subnet_;
  std::vector<std::vector<PortNumber>> tables_;
  std::vector<std::array<std::uint16_t, 256>> loads_;
};

void activate(Subnet& subnet, SubnetPort& port) {
  if (port.linked()) port.info.state = PortState::active;
  subnet.publish(port);
}

}  // namespace

void sweep(Subnet& subnet) {
  Router router(subnet, assign_lids(subnet));
  assign_managers(subnet);
  for (std::size_t index = 0; index < subnet.switches().size(); ++index) {
    router.route_to(static_cast<std::uint8_t>(index));
  }
  router.install();
  for (const auto& [group, members] : subnet.groups) route_group(subnet, group);
  // The adapters last: their programs hear of it, and may send at once.
  for (SubnetNode& node : subnet.switches()) {
    for (SubnetPort& port : node.ports) activate(subnet, port);
  }
  for (SubnetPort* port : subnet.end_ports()) activate(subnet, *port);
}

void route_group(Subnet& subnet, Lid group) {
  const auto mask = [&](std::size_t index) -> SwitchRecord::PortMask& {
    return switch_at(subnet.shared(), PortAddress::of_switch(index))
        .multicast.at(raw(group) - raw(first_multicast_lid));
  };
  const auto add = [&](PortAddress port) {
    mask(port.node)[port.port / 16] |= static_cast<std::uint16_t>(1U << (port.port % 16));
  };
  for (std::size_t index = 0; index < subnet.switches().size(); ++index) mask(index) = {};
  const auto members = subnet.groups.find(group);
  if (members == subnet.groups.end()) return;

  // Each member's way to the switch of the first one that it can reach.
  std::vector<Tree> trees;
  for (const PortAddress member : members->second) {
    PortAddress at = last_hop_to(subnet.port(member));
    if (!at.exists()) continue;
    auto tree = std::ranges::find_if(
        trees, [&](const Tree& known) { return known.distance[at.node] != Tree::unreached; });
    if (tree == trees.end()) tree = trees.insert(tree, tree_from(subnet, at.node));
    for (add(at); tree->distance[at.node] != 0; add(at)) {
      at.port = tree->port_to_root[at.node];
      add(at);
      at = subnet.port(at).peer;
    }
  }
}

}  // namespace softhca::fabric
