// The counters of the subnet's ports. A switch's are worked out from what the adapters have sent,
// before anybody reads them and before a route changes, so that they cost the data path nothing.
#include "adapter/qp_core.hpp"
#include "fabric/subnet.hpp"

namespace softhca::fabric {
namespace {

struct Load {
  std::uint64_t packets, bytes;
  bool multicast = false;
};

void count_sent(SubnetPort& port, const Load& load) {
  port.counts["port_xmit_data"] += load.bytes / 4;
  port.counts["port_xmit_packets"] += load.packets;
  port.counts[load.multicast ? "multicast_xmit_packets" : "unicast_xmit_packets"] += load.packets;
}

void count_received(SubnetPort& port, const Load& load) {
  port.counts["port_rcv_data"] += load.bytes / 4;
  port.counts["port_rcv_packets"] += load.packets;
  port.counts[load.multicast ? "multicast_rcv_packets" : "unicast_rcv_packets"] += load.packets;
}

}  // namespace

void Subnet::count_packet(PortAddress out, PortAddress in, std::uint32_t bytes) {
  if (adapter::Port* sender = port(out).host) {
    ++sender->past_traffic.sent_packets;
    sender->past_traffic.sent_bytes += bytes;
  } else {
    count_sent(port(out), {1, bytes});
  }
  if (adapter::Port* receiver = port(in).host) {
    ++receiver->past_traffic.received_packets;
    receiver->past_traffic.received_bytes += bytes;
  } else {
    count_received(port(in), {1, bytes});
  }
}

void Subnet::update_switch_counters() {
  if (switches_.empty()) return;
  for (adapter::Adapter& adapter : hardware_) {
    for (const auto& [index, qp] : adapter.qps) qp->report_traffic();
  }
  for (const SubnetPort* sender : end_ports_) {
    if (sender->host == nullptr) continue;
    adapter::DestinationTable& table = shared_.destinations_of(sender->address);
    table.uncounted.drain([&](std::uint32_t lid) {
      const std::uint64_t packets = table.rows[lid].packets.exchange(0);
      count_on_the_way(sender->address, static_cast<Lid>(lid), packets,
                       table.rows[lid].bytes.exchange(0));
    });
  }
}

void Subnet::count_on_the_way(PortAddress from, Lid lid, std::uint64_t packets,
                              std::uint64_t bytes) {
  const Load load{packets, bytes, lid >= first_multicast_lid && lid != permissive_lid};
  const auto cross = [&](PortAddress out, PortAddress in) {
    if (out.on_switch()) count_sent(port(out), load);
    if (in.on_switch()) count_received(port(in), load);
  };
  if (load.multicast) {
    std::bitset<max_switches> passed;
    flood(shared_, from, lid, passed, cross);
    return;
  }
  const Journey journey = follow(shared_, from, lid, PortState::active, cross);
  if (journey.arrived || !journey.end.on_switch()) return;
  if (SubnetPort* exit = find(journey.end.sibling(journey.exit))) {
    exit->counts["port_xmit_discards"] += packets;
  } else {
    port(journey.end).counts["port_rcv_switch_relay_errors"] += packets;
  }
}

}  // namespace softhca::fabric
