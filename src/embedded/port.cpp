// A port's link, tables and counters.
#include <algorithm>

#include "embedded/addresses.hpp"
#include "embedded/runtime.hpp"

namespace softhca {
namespace {

adapter::Port& port_of(const embedded::Handle<embedded::Device>& device, PortNumber number) {
  return device.state().adapter.ports().at(number - 1U);
}

}  // namespace

LinkLayer Port::link_layer() const { return port_of(device_, number_).record().link_layer; }
Lid Port::lid() const { return port_of(device_, number_).record().lid; }
Mac Port::mac() const { return port_of(device_, number_).record().mac; }
bool Port::up() const { return port_of(device_, number_).up(); }
void Port::set_up(bool up) const { port_of(device_, number_).set_up(up); }
Mtu Port::mtu() const { return port_of(device_, number_).mtu(); }

void Port::set_interface_mtu(std::uint32_t bytes) const {
  port_of(device_, number_).set_interface_mtu(bytes);
}

std::vector<GidEntry> Port::gids() const {
  const auto table = port_of(device_, number_).gids();
  return {table.begin(), table.end()};
}

Result<> Port::set_gids(std::span<const GidEntry> gids) const {
  adapter::Port& port = port_of(device_, number_);
  if (port.shown_link_layer() != LinkLayer::ethernet)
    return refuse(reasons::WrongLinkLayer{number_, LinkLayer::ethernet});
  if (!gids.empty()) {
    SOFTHCA_TRY(at_most(Quantity::gid_index, gids.size() - 1, port.gids().size() - 1));
  }
  const bool has_v1 = device_.state().adapter.model().identity().roce_v1;
  constexpr std::uint16_t last_vlan = 4094;
  for (std::size_t index = 0; index < gids.size(); ++index) {
    const GidEntry& entry = gids[index];
    const bool roce = (entry.type == GidType::roce_v1 && has_v1) || entry.type == GidType::roce_v2;
    if (entry.gid.empty() || !roce || (entry.vlan != no_vlan && entry.vlan > last_vlan)) {
      return refuse(reasons::InvalidValue{Quantity::gid_index, index});
    }
  }
  port.set_gids(gids);
  return {};
}

std::vector<Pkey> Port::pkeys() const {
  const auto table = port_of(device_, number_).pkeys();
  return {table.begin(), table.end()};
}

Result<> Port::set_pkey(std::uint16_t index, Pkey pkey) const {
  return port_of(device_, number_).set_pkey(index, pkey);
}

Result<> Port::map_pkey(std::uint16_t index, std::optional<std::uint16_t> physical) const {
  return port_of(device_, number_).map_pkey(index, physical);
}

Result<Address> Port::address_of(const Port& peer, std::optional<std::uint8_t> gid_index) const {
  if (peer.link_layer() != link_layer()) {
    return refuse(reasons::WrongLinkLayer{peer.number_, link_layer()});
  }
  const adapter::Port& port = port_of(device_, number_);
  Address address{.port = number_, .lid = peer.lid()};
  if (!gid_index && !port.ethernet()) return address;

  const adapter::Port& there = port_of(peer.device_, peer.number_);
  const auto common = std::ranges::find_if(port.gids(), [&](const GidEntry& own) {
    return !own.gid.empty() && embedded::find_like(there, own.gid, own.type);
  });
  const std::uint8_t index = gid_index.value_or(
      static_cast<std::uint8_t>(common == port.gids().end() ? 0 : common - port.gids().begin()));
  SOFTHCA_TRY(at_most(Quantity::gid_index, index, port.gids().size() - 1));
  const GidEntry& source = port.gids()[index];
  if (source.gid.empty()) return refuse(reasons::EmptyGidEntry{number_, index});
  const auto row = embedded::find_like(there, source.gid, source.type);
  if (!row) return refuse(reasons::InvalidValue{Quantity::gid_family, index});
  address.global = {.destination = there.gids()[*row].gid,
                    .source_gid_index = index,
                    .hop_limit = embedded::any_distance};
  return address;
}

std::map<Mac, std::uint32_t> Port::mac_references() const {
  std::map<Mac, std::uint32_t> references;
  for (const auto& [value, count] : port_of(device_, number_).macs.references()) {
    Mac mac;
    for (std::size_t i = 0; i < mac.size(); ++i) {
      mac[i] = static_cast<std::uint8_t>(value >> 8 * (mac.size() - 1 - i));
    }
    references.emplace(mac, count);
  }
  return references;
}

std::map<std::uint16_t, std::uint32_t> Port::vlan_references() const {
  const auto references = port_of(device_, number_).vlans.references();
  return {references.begin(), references.end()};
}

std::vector<Qpn> Port::steered_qps() const {
  std::vector<Qpn> numbers;
  for (const auto& [index, qp] : device_.state().adapter.qps) {
    if (qp->record().is_steered() && qp->record().port() == number_)
      numbers.push_back(qp->number());
  }
  std::ranges::sort(numbers);
  return numbers;
}

std::map<std::string, std::uint64_t> Port::counters() const {
  const adapter::PortCounters all = port_of(device_, number_).counters();
  std::map<std::string, std::uint64_t> by_name;
  for (const auto& [name, value] : all.counters) by_name.emplace(name, value);
  for (const auto& [name, value] : all.hw_counters) by_name.emplace(name, value);
  return by_name;
}

}  // namespace softhca
