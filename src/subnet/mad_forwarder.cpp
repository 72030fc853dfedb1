#include "subnet/mad_forwarder.hpp"

#include "base/big_endian.hpp"
#include "base/result.hpp"
#include "fabric/routing.hpp"
#include "fabric/tunnel.hpp"
#include "wire/headers.hpp"
#include "wire/mad_classes.hpp"

namespace softhca::subnet {
namespace {

using adapter::PortState;
using wire::DirectedRoute;

constexpr std::uint32_t packet_size =
    wire::lrh_size + wire::bth_size + wire::deth_size + wire::mad_size + wire::icrc_size;

Lid lid_at(const wire::Mad& mad, std::size_t offset) { return Lid{load<Be16>(&mad[offset]).get()}; }

}  // namespace

PortAddress MadForwarder::end_port_of(PortAddress local) const {
  return local.on_switch() ? local.end_port()
                           : fabric::adapter_port_at(subnet_.shared(), local).place;
}

Result<> MadForwarder::send(const MadAddress& mad_address, const wire::Mad& mad) {
  if (wire::header_of(mad).management_class == wire::MadClass::directed) {
    return send_directed(mad_address, mad);
  }
  send_by_lid(mad_address, mad);
  return {};
}

std::optional<AddressedMad> MadForwarder::take() {
  const auto is_unheard = [&](PortAddress at) {
    return !at.on_switch() && subnet_.shared().adapters()[at.node].is_silent();
  };
  while (!arrived_.empty() && is_unheard(arrived_.front().mad_address.local)) arrived_.pop_front();
  if (arrived_.empty()) return std::nullopt;
  const AddressedMad addressed = arrived_.front();
  arrived_.pop_front();
  return addressed;
}

void MadForwarder::send_by_lid(const MadAddress& mad_address, const wire::Mad& mad) {
  if (mad_address.local.on_switch()) return carry_by_lid(mad_address, mad);
  const wire::MadClass kind = wire::header_of(mad).management_class;
  const adapter::PortRecord& port = fabric::adapter_port_at(subnet_.shared(), mad_address.local);
  const Lid lid = mad_address.address.lid;
  // The port's own agents answer whatever its state, and its counters do not move.
  if (port.has_lid(lid) && (wire::is_smp(kind) || kind == wire::MadClass::performance)) {
    record(mad_address, mad, false);
    MadAddress back = mad_address;
    back.qp = wire::is_smp(kind) ? Qpn{0} : wire::gsi_qpn;
    arrived_.push_back({back, mad});
    return;
  }
  const fabric::Journey journey =
      fabric::follow(subnet_.shared(), port.place, lid, PortState::init);
  if (journey.arrived && journey.end.on_switch()) return carry_by_lid(mad_address, mad);
  mads_.send({mad_address.local.node, mad_address.address, mad_address.pkey_index, mad_address.qp,
              mad_address.qkey},
             mad);
}

bool MadForwarder::leave_adapter(PortAddress from, wire::Mad& mad) const {
  adapter::AdapterState& sender = subnet_.shared().adapters()[from.node];
  const fabric::Tunnel tunnel(subnet_.shared(), sender, from.port);
  return sender.port(from.port).up && tunnel.can_send() && tunnel.mark(mad, sender);
}

bool MadForwarder::enter_adapter(PortAddress& at, wire::Mad& mad) const {
  const fabric::Tunnel tunnel(subnet_.shared(), subnet_.shared().adapters()[at.node], at.port);
  adapter::AdapterState& addressee = tunnel.sort(mad, nullptr);
  at.node = addressee.index;
  return tunnel.can_receive() && addressee.port(at.port).up;
}

void MadForwarder::carry_by_lid(const MadAddress& mad_address, wire::Mad mad) {
  const bool smp = wire::is_smp(wire::header_of(mad).management_class);
  if (!smp && !mad_address.local.on_switch() && !leave_adapter(mad_address.local, mad)) return;
  record(mad_address, mad, false);
  const fabric::SubnetPort& from = subnet_.port(end_port_of(mad_address.local));
  const Address& address = mad_address.address;
  const fabric::Journey journey = fabric::follow(
      subnet_.shared(), from.address, address.lid, smp ? PortState::init : PortState::active,
      [&](PortAddress out, PortAddress in) { subnet_.count_packet(out, in, packet_size); });
  const Qpn qp = smp ? Qpn{0} : wire::gsi_qpn;
  if (!journey.arrived || mad_address.qp != qp) return;

  const fabric::SubnetPort& to = subnet_.port(journey.end.end_port());
  const auto path_bits = [](const fabric::SubnetPort& port, std::uint16_t bits) {
    return static_cast<std::uint8_t>(bits & ((1U << port.info.lid_mask_count) - 1));
  };
  const auto sender =
      static_cast<Lid>(raw(from.info.lid) | path_bits(from, address.source_path_bits));
  MadAddress back{.local = journey.end,
                  .address = {.port = journey.end.port,
                              .lid = address.lid == permissive_lid ? permissive_lid : sender,
                              .service_level = address.service_level,
                              .source_path_bits = path_bits(to, raw(address.lid))},
                  .qp = qp};
  if (!smp) {
    const auto sent = subnet_.pkeys_of(from);
    const auto held = subnet_.pkeys_of(to);
    if (mad_address.pkey_index >= sent.size() || (raw(mad_address.qkey) & raw(own_qkey)) == 0)
      return;
    const auto row = std::ranges::find_if(held, [&](Pkey pkey) {
      return fabric::partitions_match(pkey, sent[mad_address.pkey_index]);
    });
    if (row == held.end()) return;
    back.pkey_index = static_cast<std::uint16_t>(row - held.begin());
  }
  if (mad_address.local.on_switch()) record(back, mad, true);
  if (!smp && !back.local.on_switch() && !enter_adapter(back.local, mad)) return;
  arrived_.push_back({back, mad});
}

bool MadForwarder::go_by_lid(Position& position, Lid lid) {
  if (lid == permissive_lid) return true;
  const Lid sender = subnet_.port(position.at.end_port()).info.lid;
  const fabric::Journey journey = fabric::follow(
      subnet_.shared(), position.at.end_port(), lid, PortState::init,
      [&](PortAddress out, PortAddress in) { subnet_.count_packet(out, in, packet_size); });
  position = {journey.end, sender};
  return journey.arrived;
}

/// Only a switch passes an SMP on.
bool MadForwarder::go_through(Position& position, PortNumber port, bool first) {
  const PortAddress out = position.at.sibling(port);
  if (subnet_.find(out) == nullptr || !(out.on_switch() || (first && out == position.at))) {
    return false;
  }
  const PortAddress in = fabric::across(subnet_.shared(), out, PortState::init);
  if (!in.exists()) return false;
  subnet_.count_packet(out, in, packet_size);
  position = {in};
  return true;
}

/// The route may have a part by LID before its directed part, and one after it.
Result<> MadForwarder::send_directed(const MadAddress& mad_address, wire::Mad mad) {
  const auto byte_at = [&](std::size_t at) { return std::to_integer<std::uint8_t>(mad[at]); };
  const std::uint8_t hops = byte_at(DirectedRoute::hop_count);
  const bool returning = (wire::header_of(mad).status & wire::returning_bit) != 0;
  const Lid source = lid_at(mad, DirectedRoute::source_lid);
  const Lid destination = lid_at(mad, DirectedRoute::destination_lid);
  const auto port_for = [&](std::size_t hop) {
    return returning ? byte_at(DirectedRoute::return_path + hops + 1 - hop)
                     : byte_at(DirectedRoute::initial_path + hop);
  };
  SOFTHCA_TRY(at_most(Quantity::hop_count, hops, DirectedRoute::max_hops));
  const Lid before = (returning ? destination : source) == permissive_lid ? permissive_lid
                                                                          : mad_address.address.lid;
  if (subnet_.find(mad_address.local) == nullptr ||
      (hops > 0 && before == permissive_lid && !mad_address.local.on_switch() &&
       port_for(1) != mad_address.local.port)) {
    return refuse(reasons::InvalidValue{Quantity::port, port_for(1)});
  }

  record(mad_address, mad, false);
  Position position{mad_address.local};
  if (!go_by_lid(position, before)) return {};
  for (std::size_t hop = 1; hop <= hops; ++hop) {
    if (!go_through(position, port_for(hop), hop == 1)) return {};
    if (!returning) mad[DirectedRoute::return_path + hop] = std::byte{position.at.port};
  }
  if (!go_by_lid(position, returning ? source : destination)) return {};
  mad[DirectedRoute::hop_pointer] = static_cast<std::byte>(returning ? 0 : hops + 1);
  arrived_.push_back(
      {{.local = position.at, .address = {.port = position.at.port, .lid = position.sender}}, mad});
  if (mad_address.local.on_switch()) record(arrived_.back().mad_address, mad, true);
  return {};
}

}  // namespace softhca::subnet
