#include "adapter/port.hpp"

#include <algorithm>

#include "adapter/adapter.hpp"
#include "adapter/qp_core.hpp"
#include "base/big_endian.hpp"

namespace softhca::adapter {
namespace {

constexpr std::size_t mac_table_size = 128;
/// The hardware keeps two rows for itself.
constexpr std::size_t vlan_table_size = 126;

constexpr std::array<std::pair<std::string_view, Count>, 23> hw_counter_names{{
    {"rq_num_dup", Count::rq_duplicate},
    {"rq_num_lle", Count::rq_local_length},
    {"rq_num_lpe", Count::rq_local_protection},
    {"rq_num_oos", Count::rq_out_of_sequence},
    {"rq_num_rae", Count::rq_access},
    {"rq_num_rire", Count::rq_invalid_request},
    {"rq_num_rnr", Count::rq_rnr},
    {"rq_num_udsdprd", Count::rq_datagram_dropped},
    {"rq_num_wrfe", Count::rq_flushed},
    {"sq_num_bre", Count::sq_bad_response},
    {"sq_num_lle", Count::sq_local_length},
    {"sq_num_lpe", Count::sq_local_protection},
    {"sq_num_lqpoe", Count::sq_local_qp_operation},
    {"sq_num_mwbe", Count::sq_window_bind},
    {"sq_num_oos", Count::sq_out_of_sequence},
    {"sq_num_rae", Count::sq_remote_access},
    {"sq_num_rire", Count::sq_remote_invalid_request},
    {"sq_num_rnr", Count::sq_rnr},
    {"sq_num_roe", Count::sq_remote_operation},
    {"sq_num_rree", Count::sq_rnr_retries_exceeded},
    {"sq_num_to", Count::sq_timeout},
    {"sq_num_tree", Count::sq_retries_exceeded},
    {"sq_num_wrfe", Count::sq_flushed},
}};

constexpr std::array<std::pair<std::string_view, Count>, 6> network_counter_names{{
    {"net_rx_malformed", Count::network_malformed},
    {"net_rx_bad_icrc", Count::network_bad_icrc},
    {"net_rx_wrong_address", Count::network_wrong_address},
    {"net_rx_no_qp", Count::network_no_qp},
    {"net_rx_qp_busy", Count::network_qp_busy},
    {"net_tx_probes", Count::network_probes},
}};

/// Faults of cables and switches, which a link made of memory does not have.
constexpr std::array<std::string_view, 9> faultless_counters{"VL15_dropped",
                                                             "excessive_buffer_overrun_errors",
                                                             "link_error_recovery",
                                                             "local_link_integrity_errors",
                                                             "port_rcv_remote_physical_errors",
                                                             "port_xmit_wait",
                                                             "port_rcv_switch_relay_errors",
                                                             "symbol_error",
                                                             "port_xmit_constraint_errors"};

}  // namespace

void TrafficTotals::add(const Traffic& traffic) {
  sent_bytes += traffic.sent_bytes.get();
  sent_packets += traffic.sent_packets.get();
  received_bytes += traffic.received_bytes.get();
  received_packets += traffic.received_packets.get();
}

Port::Port(Adapter& adapter, PortNumber number, LinkLayer link_layer)
    : macs(ObjectKind::mac_entry, mac_table_size, adapter.gate),
      vlans(ObjectKind::vlan_entry, vlan_table_size, adapter.gate),
      adapter_(adapter),
      number_(number),
      record_(adapter.state().port(number)) {
  record_.link_layer = link_layer;
  record_.guid = Guid{raw(adapter.state().guid) + number};
  const auto guid = std::bit_cast<std::array<std::uint8_t, 8>>(Be64(raw(record_.guid)));
  record_.mac = {guid[0], guid[1], guid[2], guid[5], guid[6], guid[7]};
  // A vendor id that is no OUI must not make it a group address.
  record_.mac[0] &= 0xfe;
  record_.pkeys[0] = default_pkey;
  record_.place = PortAddress::of_adapter(adapter.state().physical, number);
  if (!ethernet()) {
    record_.gids_used = 1;
    return;
  }
  const Identity& identity = adapter.model().identity();
  link_ = {
      .state = PortState::active,
      .physical_state = PhysicalState::link_up,
      .mtu = adapter.limits().mtu,
      .lanes = identity.ethernet_lanes,
      .speed = identity.ethernet_speed,
      .capabilities = wire::capability::communication_management | wire::capability::ip_based_gids};
  record_.link.state = link_.state;
  record_.mtu = mtu();
  record_.up = true;
  if (!identity.closed_network) return;
  // Its type keeps it apart from RoCE's GIDs, and off the real network.
  record_.gids[0] = {.gid = closed_network_gid(adapter.state().index), .mac = record_.mac};
  record_.gids_used = 1;
  link_.capabilities = 0;
  link_.lid_mask_count = 1;
}

LinkLayer Port::shown_link_layer() const {
  return adapter_.state().closed_network ? LinkLayer::unspecified : record_.link_layer;
}

Mtu Port::mtu() const {
  // Linux leaves room for IPv6, UDP, BTH, XRCETH, AtomicETH and ICRC.
  constexpr std::uint32_t headers = 40 + 8 + 12 + 4 + 28 + 4;
  Mtu mtu = link_.mtu;
  if (shown_link_layer() != LinkLayer::ethernet) return mtu;
  while (mtu > Mtu::bytes_256 && bytes_of(mtu) + headers > interface_mtu_) {
    mtu = static_cast<Mtu>(raw(mtu) - 1);
  }
  return mtu;
}

std::span<const GidEntry> Port::gids() const {
  return {record_.gids.data(), adapter_.limits().gids};
}

std::span<const Pkey> Port::pkeys() const {
  return {record_.pkeys.data(), ethernet() ? std::size_t{1} : adapter_.limits().pkeys};
}

PortCounters Port::counters() const {
  TrafficTotals traffic = past_traffic;
  for (const auto& [index, qp] : adapter_.qps) {
    if (!qp->is_proxy()) qp->add_traffic(number_, traffic);
  }
  for (const Adapter* function : adapter_.virtual_functions) {
    const auto proxy = function->qps.find(function->state().special_qp_index(QpType::gsi, number_));
    if (proxy != function->qps.end()) proxy->second->add_traffic(number_, traffic);
  }
  const auto count = [&](Count what) { return record_.counts[raw(what)].load(); };
  traffic.received_packets += count(Count::stray_packets);
  traffic.received_bytes += count(Count::stray_bytes);
  const auto unicast = [&](std::uint64_t all, Count multicast) {
    return all - std::min(all, count(multicast));
  };

  PortCounters result;
  result.counters = {
      {"port_xmit_data", traffic.sent_bytes / 4},
      {"port_rcv_data", traffic.received_bytes / 4},
      {"port_xmit_packets", traffic.sent_packets},
      {"port_rcv_packets", traffic.received_packets},
      {"unicast_xmit_packets", unicast(traffic.sent_packets, Count::multicast_sent)},
      {"unicast_rcv_packets", unicast(traffic.received_packets, Count::multicast_received)},
      {"multicast_xmit_packets", count(Count::multicast_sent)},
      {"multicast_rcv_packets", count(Count::multicast_received)},
      {"port_xmit_discards", count(Count::transmit_discards)},
      {"port_rcv_constraint_errors", count(Count::bad_pkey)},
      {"port_rcv_errors", count(Count::receive_errors)},
      {"link_downed", count(Count::link_downed)},
  };
  for (auto& [name, value] : result.counters) {
    const auto cleared = cleared_.find(name);
    if (cleared != cleared_.end()) value -= std::min(value, cleared->second);
  }
  for (const std::string_view name : faultless_counters) result.counters.push_back({name, 0});
  result.hw_counters = adapter_.model().hw_counters(adapter_.state(), number_, traffic);
  if (result.hw_counters.empty()) {
    for (const auto& [name, what] : hw_counter_names)
      result.hw_counters.push_back({name, count(what)});
    // A receive entry has no form that could be wrong.
    result.hw_counters.push_back({"rq_num_lqpoe", 0});
    result.hw_counters.push_back({"num_cqovf", adapter_.cq_overruns});
  }
  if (shown_link_layer() == LinkLayer::ethernet &&
      adapter_.site().fabric.state().network.listening) {
    for (const auto& [name, what] : network_counter_names)
      result.hw_counters.push_back({name, count(what)});
  }
  return result;
}

void Port::announce(EventType type) {
  ++adapter_.site().fabric.state().topology;
  adapter_.ports_changed = true;
  adapter_.broadcast(type, number_);
}

void Port::remove() {
  set_link({});
  std::vector<GidEntry> held(gids().begin(), gids().end());
  std::erase_if(held, [](const GidEntry& row) { return row.gid.empty(); });
  set_gids({});
  gids_in_store_ = std::move(held);
  gid_holds_.clear();
}

void Port::restore() {
  const auto stored = std::exchange(gids_in_store_, std::nullopt);
  if (ethernet() && stored) set_gids(*stored);
  set_up(true);
  for (auto& count : record_.counts) count = 0;
  cleared_.clear();
  for (const NamedCount& count : counters().counters) cleared_[count.name] = count.value;
}

void Port::follow_physical(bool reregister) {
  if (gids_in_store_) return;
  LinkStatus link = adapter_.physical_function->ports()[number_ - 1].link_;
  link.capabilities &= ~wire::capability::subnet_manager;
  if (held_down_) {
    link.state = PortState::down;
    link.physical_state = PhysicalState::disabled;
  }
  set_link(link, reregister);
}

void Port::set_up(bool up) {
  if (adapter_.physical_function != nullptr) {
    held_down_ = !up;
    return follow_physical();
  }
  if (keeper != nullptr) return keeper->plug(*this, up);
  LinkStatus link = link_;
  link.state = up ? PortState::active : PortState::down;
  link.physical_state = up ? PhysicalState::link_up : PhysicalState::disabled;
  set_link(link);
}

void Port::set_link(const LinkStatus& link, bool reregister) {
  if (link == link_ && !reregister) return;
  const LinkStatus before = std::exchange(link_, link);
  record_.mtu = mtu();
  record_.lid = link.lid;
  record_.lid_mask_count = link.lid_mask_count;
  record_.manager_lid = link.manager_lid;
  if (!ethernet()) {
    record_.gids[0].gid =
        std::bit_cast<Gid>(std::array<Be64, 2>{link.gid_prefix, raw(record_.guid)});
  }
  record_.link.state = link.state;
  const bool was_up = record_.up.exchange(link.state == PortState::active);
  if (link.state == PortState::down && before.state != link.state)
    record_.count(Count::link_downed);
  ++adapter_.site().fabric.state().topology;
  adapter_.ports_changed = true;

  if (link.gid_prefix != before.gid_prefix) announce(EventType::gid_change);
  if (link.lid != before.lid) announce(EventType::lid_change);
  if (link.manager_lid != before.manager_lid) announce(EventType::manager_change);
  if (reregister) ++reregistrations_;
  if (reregister) announce(EventType::client_reregister);
  if (up() != was_up) announce(up() ? EventType::port_active : EventType::port_error);
  for (Adapter* function : adapter_.virtual_functions) {
    function->ports()[number_ - 1].follow_physical(reregister);
  }
}

void Port::clear_counter(std::string_view name) {
  for (const NamedCount& count : counters().counters) {
    if (count.name == name) cleared_[count.name] += count.value;
  }
}

void Port::set_gids(std::span<const GidEntry> gids) {
  if (adapter_.state().closed_network) return;
  if (gids_in_store_) return gids_in_store_->assign(gids.begin(), gids.end());
  const std::span table(record_.gids.data(), adapter_.limits().gids);
  bool changed = false;
  for (GidEntry& row : table) {
    if (!row.gid.empty() && std::ranges::find(gids, row) == gids.end()) {
      row = {};
      changed = true;
    }
  }
  for (const GidEntry& entry : gids) {
    if (entry.type == GidType::roce_v1 && !adapter_.model().identity().roce_v1) continue;
    const auto gap = std::ranges::find_if(table, [&](const GidEntry& row) {
      return row.gid.empty() && gid_holds_[&row - table.data()].expired();
    });
    if (gap == table.end() || std::ranges::find(table, entry) != table.end()) continue;
    *gap = entry;
    record_.gids_used =
        std::max(record_.gids_used.load(), static_cast<std::uint16_t>(gap - table.begin() + 1));
    changed = true;
  }
  if (changed) announce(EventType::gid_change);
}

GidHold Port::hold_source_of(const Address& address) {
  if (!ethernet()) return {};
  GidHold::weak_type& known = gid_holds_[address.global->source_gid_index];
  GidHold hold = known.lock();
  if (!hold) known = hold = std::make_shared<bool>();
  return hold;
}

void Port::set_interface_mtu(std::uint32_t bytes) {
  if (std::exchange(interface_mtu_, bytes) != bytes) ++adapter_.site().fabric.state().topology;
  record_.mtu = mtu();
}

Result<> Port::set_pkeys(std::uint16_t first, std::span<const Pkey> pkeys) {
  SOFTHCA_TRY(at_most(Quantity::pkey_index, first + pkeys.size() - 1, this->pkeys().size() - 1));
  const std::span rows = std::span(record_.pkeys).subspan(first, pkeys.size());
  if (std::ranges::equal(rows, pkeys)) return {};
  std::ranges::copy(pkeys, rows.begin());
  announce(EventType::pkey_change);
  for (Adapter* function : adapter_.virtual_functions) {
    function->ports()[number_ - 1].follow_physical_pkeys();
  }
  return {};
}

Result<> Port::map_pkey(std::uint16_t index, std::optional<std::uint16_t> physical) {
  if (adapter_.physical_function == nullptr) {
    return refuse(reasons::InvalidValue{Quantity::pkey_index, index});
  }
  SOFTHCA_TRY(
      at_most(Quantity::pkey_index, std::max(index, physical.value_or(0)), pkeys().size() - 1));
  pkey_map_[index] = physical;
  follow_physical_pkeys();
  return {};
}

void Port::follow_physical_pkeys() {
  const std::span physical = adapter_.physical_function->ports()[number_ - 1].pkeys();
  std::vector<Pkey> view(physical.begin(), physical.end());
  for (const auto& [index, row] : pkey_map_) view[index] = row ? physical[*row] : Pkey{};
  static_cast<void>(set_pkeys(0, view));
}

}  // namespace softhca::adapter
