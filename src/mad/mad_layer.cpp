// Moving datagrams between the agents and the ports, and describing the ports.
#include "mad/mad_layer.hpp"

#include "embedded/runtime.hpp"
#include "engine/wire.hpp"
#include "wire/mad_classes.hpp"
#include "wire/rates.hpp"

namespace softhca::mad {
namespace {

/// So that a flood of datagrams holds the daemon's other work up for a few milliseconds only.
constexpr std::uint32_t datagrams_per_step = 2048;

PortInfo describe(const adapter::Adapter& adapter, const adapter::Port& port) {
  const auto gids = port.gids().first(port.record().gids_used.load());
  return {.id = {adapter.state().index, port.number()},
          .node_guid = adapter.state().guid,
          .kernel_index = adapter.kernel_index,
          .link_layer = port.record().link_layer,
          .present = adapter.present(),
          .active = port.up(),
          .lid = port.record().lid,
          .manager_lid = port.subnet_manager(),
          .mtu = port.mtu(),
          .rate = wire::rate_code(port.lanes(), port.speed()),
          .ack_delay = adapter.limits().ack_delay,
          .flushes = adapter.limits().placement,
          .gids = {gids.begin(), gids.end()},
          .pkeys = {port.pkeys().begin(), port.pkeys().end()}};
}

}  // namespace

Result<std::unique_ptr<MadLayer>> MadLayer::open(const Fabric& fabric) {
  auto layer = std::make_unique<MadLayer>(fabric);
  SOFTHCA_TRY(layer->follow_adapters());
  return layer;
}

Result<> MadLayer::follow_adapters() {
  std::erase_if(gsi_ports_, [&](const GsiPort& open) { return !port(open.id()).present; });
  for (const Adapter& adapter : fabric_.adapters()) {
    if (!adapter.state().adapter.limits().has(QpType::gsi)) continue;
    for (const adapter::Port& hardware : adapter.state().adapter.ports()) {
      const PortId id{adapter.state().adapter.state().index, hardware.number()};
      const auto place = adapter::PortAddress::of_adapter(id.adapter, id.number);
      for (const QpType type : {QpType::gsi, QpType::smi}) {
        const bool needed =
            type == QpType::gsi || fabric_.state().core().subnet().find(place) != nullptr;
        if (!needed || find(id, type) != nullptr) continue;
        SOFTHCA_LET(opened, GsiPort::open(adapter, id, type, [this] { has_work_ = true; }));
        gsi_ports_.push_back(std::move(opened));
      }
    }
  }
  return {};
}

GsiPort* MadLayer::find(PortId id, QpType type) {
  const auto found = std::ranges::find_if(
      gsi_ports_, [&](const GsiPort& open) { return open.id() == id && open.type() == type; });
  return found != gsi_ports_.end() ? &*found : nullptr;
}

void MadLayer::serve(wire::MadClass management_class, Agent agent) {
  agents_[management_class] = std::move(agent);
}

std::span<const PortInfo> MadLayer::ports() const {
  engine::Core& core = fabric_.state().core();
  const std::uint32_t topology = core.fabric().state().topology.load();
  if (std::exchange(seen_topology_, topology) != topology) {
    ports_.clear();
    for (adapter::Adapter& adapter : core.adapters()) {
      if (!adapter.limits().has(QpType::gsi)) continue;
      for (const adapter::Port& port : adapter.ports()) ports_.push_back(describe(adapter, port));
    }
  }
  return ports_;
}

const fabric::Uplink* MadLayer::uplink() const {
  const engine::Wire* wire = fabric_.state().core().engine().wire();
  return wire != nullptr ? &wire->uplink() : nullptr;
}

void MadLayer::send(const MadRoute& route, const wire::Mad& mad) {
  const bool smp = wire::is_smp(wire::header_of(mad).management_class);
  GsiPort* port = find(route.port(), smp ? QpType::smi : QpType::gsi);
  if (port == nullptr) return;
  port->queue({route, mad});
  has_work_ = true;
}

bool MadLayer::fit_to_route(PortId from, PortId to, wire::PathRecord& path) const {
  engine::Core& core = fabric_.state().core();
  for (const auto& [sender, lid] : {std::pair(from, port(to).lid), std::pair(to, port(from).lid)}) {
    const adapter::PortAddress place =
        core.fabric().adapters()[sender.adapter].port(sender.number).place;
    const auto limits = core.subnet().path(core.subnet().port(place), lid);
    if (!limits) return false;
    path.mtu = std::min(path.mtu, limits->mtu);
    path.rate = wire::slower_rate(path.rate, limits->rate);
  }
  return true;
}

Instant MadLayer::step(Instant now) {
  if (!has_work_) return never;
  // A local datagram arrives during its post, and is dropped if it finds no receive. So no port
  // sends more than a receive queue holds before all have been emptied again.
  static_assert(GsiPort::send_depth <= GsiPort::receive_depth);
  std::uint32_t moved = receive_all();
  for (bool progress = true; progress;) {
    if (moved >= datagrams_per_step) return now;
    progress = false;
    for (GsiPort& port : gsi_ports_) {
      const std::uint32_t posted = port.post_queued();
      if (posted == 0) continue;
      sent_ += posted;
      moved += posted + receive_all();
      progress = true;
    }
  }
  // What is still queued waits for a send to complete, which notifies.
  has_work_ = false;
  for (const GsiPort& port : gsi_ports_) port.arm();
  return never;
}

std::uint32_t MadLayer::receive_all() {
  std::uint32_t received = 0;
  for (GsiPort& port : gsi_ports_) {
    for (std::uint32_t taken = 0; taken < GsiPort::receive_depth; ++taken, ++received) {
      auto datagram = port.poll();
      if (!datagram) break;
      dispatch(*datagram);
    }
  }
  return received;
}

void MadLayer::dispatch(Datagram& datagram) {
  wire::MadHeader header = wire::header_of(datagram.mad);
  const auto agent = agents_.find(header.management_class);
  if (other_classes_ && (agent == agents_.end() || wire::is_response(header))) {
    other_classes_(datagram.route, datagram.mad);
  } else if (agent != agents_.end()) {
    agent->second(datagram.route, datagram.mad);
  } else if (header.method == wire::MadMethod::get || header.method == wire::MadMethod::set) {
    header.method = wire::MadMethod::get_response;
    header.status = wire::mad_status_unsupported;
    wire::set_header(datagram.mad, header);
    send(datagram.route, datagram.mad);
  }
}

}  // namespace softhca::mad
