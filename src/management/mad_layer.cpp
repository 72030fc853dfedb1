// Moving datagrams between the agents and the ports, and describing the ports.
#include "management/mad_layer.hpp"

#include "driver/host.hpp"
#include "engine/wire.hpp"

namespace softhca::management {
namespace {

/// So that a flood of datagrams holds the daemon's other work up for a few milliseconds only.
constexpr std::uint32_t datagrams_per_step = 2048;

/// From the speed of one of four lanes to a path record's code.
std::uint8_t rate_code(std::uint8_t speed) {
  switch (speed) {
    case 1: return 3;    // 10 Gb/s
    case 2: return 6;    // 20
    case 4:              // 40
    case 8: return 7;    // 40
    case 16: return 12;  // 56
    default: return 16;  // 100
  }
}

/// 25 Gb/s, the only port that has a single lane.
constexpr std::uint8_t one_edr_lane = 15;

PortInfo describe(const adapter::Adapter& adapter, const adapter::Port& port) {
  const auto gids = port.gids().first(port.record().gids_used.load());
  return {.id = {adapter.state().index, port.number()},
          .node_guid = adapter.state().guid,
          .link_layer = port.record().link_layer,
          .active = port.up(),
          .lid = port.record().lid,
          .mtu = port.mtu(),
          .rate = port.lanes() == 1 ? one_edr_lane : rate_code(port.speed()),
          .ack_delay = adapter.limits().ack_delay,
          .gids = {gids.begin(), gids.end()},
          .pkeys = {port.pkeys().begin(), port.pkeys().end()}};
}

}  // namespace

Result<std::unique_ptr<MadLayer>> MadLayer::open(const Fabric& fabric) {
  auto layer = std::make_unique<MadLayer>(fabric);
  const std::vector<Adapter> adapters = fabric.adapters();
  const auto note_work = [self = layer.get()] { self->has_work_ = true; };
  for (const PortInfo& info : layer->ports()) {
    SOFTHCA_LET(port, GsiPort::open(adapters[info.id.adapter], info.id, note_work));
    layer->gsi_ports_.push_back(std::move(port));
  }
  return layer;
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
  std::ranges::find(gsi_ports_, route.port(), &GsiPort::id)->queue({route, mad});
  has_work_ = true;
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
  if (const auto agent = agents_.find(header.management_class); agent != agents_.end()) {
    agent->second(datagram.route, datagram.mad);
  } else if (header.method == wire::MadMethod::get || header.method == wire::MadMethod::set) {
    header.method = wire::MadMethod::get_response;
    header.status = wire::mad_status_unsupported;
    wire::set_header(datagram.mad, header);
    send(datagram.route, datagram.mad);
  }
}

}  // namespace softhca::management
