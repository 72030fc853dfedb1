// Links coming up and going down, and the way of a port's settings to those who use them.
#include "fabric/subnet.hpp"

#include "base/big_endian.hpp"
#include "fabric/builtin_manager.hpp"
#include "wire/rates.hpp"

namespace softhca::fabric {
namespace {

using adapter::PhysicalState;

bool willing(const SubnetPort& port) {
  return port.plugged && port.qp0_open && port.info.physical_state != PhysicalState::disabled;
}

std::uint8_t best_of(const wire::LinkOptions& a, const wire::LinkOptions& b) {
  return std::bit_floor(static_cast<std::uint8_t>(a.enabled & b.enabled));
}

/// Gives both ends the best width and speed that they share. False if there is none.
bool negotiate(wire::PortInfo& a, wire::PortInfo& b) {
  const std::uint8_t width = best_of(a.width, b.width);
  const std::uint8_t speed = best_of(a.speed, b.speed);
  if (width == 0 || speed == 0) return false;
  a.width.active = b.width.active = width;
  a.speed.active = b.speed.active = speed;
  a.extended_speed.active = b.extended_speed.active = best_of(a.extended_speed, b.extended_speed);
  return true;
}

}  // namespace

Subnet::~Subnet() {
  for (SubnetPort* port : end_ports_) {
    if (port->host != nullptr) port->host->keeper = nullptr;
  }
}

SubnetPort* Subnet::find(PortAddress at) {
  if (!at.exists() || at.node >= (at.on_switch() ? switches_ : adapters_).size()) return nullptr;
  if (at.port >= node(at).ports.size()) return nullptr;
  return at.on_switch() || port(at).host != nullptr ? &port(at) : nullptr;
}

SubnetPort* Subnet::find(std::string_view node_name, std::uint32_t number) {
  for (std::vector<SubnetNode>* nodes : {&adapters_, &switches_}) {
    const auto named = std::ranges::find(*nodes, node_name, &SubnetNode::name);
    if (named != nodes->end() && number != 0 && number < named->ports.size()) {
      return find(named->ports[number].address);
    }
  }
  return nullptr;
}

Guid Subnet::guid_of(const SubnetPort& end_port) {
  return end_port.host != nullptr ? end_port.host->record().guid
                                  : node(end_port.address).info.node_guid;
}

std::vector<Guid> Subnet::guids_of(const SubnetPort& end_port) {
  std::vector<Guid> guids{guid_of(end_port)};
  if (end_port.host == nullptr) return guids;
  for (const adapter::Adapter* function : hardware_[end_port.address.node].virtual_functions) {
    guids.push_back(function->present() ? function->state().port(end_port.address.port).guid
                                        : Guid{});
  }
  return guids;
}

Gid Subnet::gid_of(const SubnetPort& end_port) {
  return std::bit_cast<Gid>(std::array<Be64, 2>{end_port.info.gid_prefix, raw(guid_of(end_port))});
}

std::span<const Pkey> Subnet::pkeys_of(const SubnetPort& end_port) {
  return end_port.host != nullptr ? end_port.host->pkeys() : node(end_port.address).pkeys;
}

bool Subnet::hosts_manager(const SubnetPort& end_port) const {
  return manages_itself() && end_port.linked() && end_port.info.lid != Lid{} &&
         end_port.info.lid == end_port.info.manager_lid;
}

std::optional<PathLimits> Subnet::path(const SubnetPort& from, Lid to) {
  const auto rate_of = [](const wire::PortInfo& info) {
    return wire::rate_code(info.lanes(), info.lane_speed());
  };
  PathLimits limits{from.info.neighbour_mtu, rate_of(from.info)};
  const auto narrow = [&](PortAddress out, PortAddress /*in*/) {
    limits.mtu = std::min(limits.mtu, port(out).info.neighbour_mtu);
    limits.rate = wire::slower_rate(limits.rate, rate_of(port(out).info));
  };
  const bool leads_there = from.info.state == PortState::active && to != permissive_lid &&
                           follow(shared_, from.address, to, PortState::active, narrow).arrived;
  return leads_there ? std::optional(limits) : std::nullopt;
}

void Subnet::plug(SubnetPort& port, bool plugged) {
  if (std::exchange(port.plugged, plugged) == plugged) return;
  if (SubnetPort* peer = find(port.peer)) peer->plugged = plugged;
  apply(port);
}

void Subnet::plug(adapter::Port& port, bool plugged) {
  plug(this->port(port.record().place), plugged);
}

void Subnet::open_qp0(adapter::Port& port, bool open) {
  SubnetPort& own = this->port(port.record().place);
  if (std::exchange(own.qp0_open, open) != open) apply(own);
}

void Subnet::apply(SubnetPort& port) {
  reroute([&] {
    train(port);
    publish(port);
    if (manages_itself()) sweep(*this);
  });
}

void Subnet::reroute(const std::function<void()>& change) {
  update_switch_counters();
  change();
  ++shared_.state().topology;
}

void Subnet::train(SubnetPort& port) {
  const bool retrains = std::exchange(port.retrains, false);
  SubnetPort* peer = find(port.peer);
  if (peer == nullptr) return;
  const bool wanted = willing(port) && willing(*peer);
  if (port.linked() && (retrains || !wanted)) {
    enter(port, PortState::down);
    enter(*peer, PortState::down);
  }
  if (!port.linked() && wanted && negotiate(port.info, peer->info)) {
    enter(port, PortState::init);
    enter(*peer, PortState::init);
  }
}

void Subnet::enter(SubnetPort& port, PortState state) {
  port.info.state = state;
  if (port.info.physical_state != PhysicalState::disabled) {
    port.info.physical_state = port.linked() ? PhysicalState::link_up : PhysicalState::polling;
  }
  publish(port);
  if (!port.address.on_switch()) return;
  if (state == PortState::down) ++port.counts["link_downed"];
  node(port.address).switch_info.port_state_changed = true;
  if (on_trap) on_trap(port.address.end_port(), wire::Trap::link_state_changed);
}

void Subnet::publish(SubnetPort& port) {
  wire::PortInfo& info = port.info;
  if (port.is_end_port()) {
    const std::uint32_t before = info.capabilities;
    info.capabilities &= ~wire::capability::subnet_manager;
    if (port.runs_manager || hosts_manager(port)) {
      info.capabilities |= wire::capability::subnet_manager;
    }
    if (info.capabilities != before && on_trap) {
      on_trap(port.address, wire::Trap::capabilities_changed);
    }
  }
  if (port.address.on_switch()) {
    link_at(shared_, port.address).state = info.state;
    if (port.is_end_port()) switch_at(shared_, port.address).lid = info.lid;
  } else if (port.host != nullptr) {
    port.host->set_link({.state = info.state,
                         .physical_state = info.physical_state,
                         .lid = info.lid,
                         .lid_mask_count = info.lid_mask_count,
                         .manager_lid = info.manager_lid,
                         .manager_level = info.manager_level,
                         .subnet_timeout = info.subnet_timeout,
                         .gid_prefix = info.gid_prefix,
                         .mtu = info.neighbour_mtu,
                         .lanes = info.lanes(),
                         .speed = info.lane_speed(),
                         .virtual_lanes = info.lane_capability,
                         .capabilities = info.capabilities},
                        std::exchange(info.reregister, false));
  }
}

}  // namespace softhca::fabric
