// What a DC initiator's burst needs besides an RC one's. DC never leaves the fabric.
#include "link/local/local_link.hpp"
#include "transport/dc/responder.hpp"

namespace softhca::link {
namespace {

/// A target's `destination` is the last initiator that sent to it.
bool is_taken(const adapter::SharedFabric& fabric, const QpRecord& target, const QpRecord& asker) {
  AdapterState* adapter = fabric.adapter_of(target.destination);
  if (adapter == nullptr || target.destination == asker.connection.parameters.number) return false;
  const QpRecord& last = adapter->qp(raw(target.destination));
  const QpState state = last.connection.state.load();
  return last.identity.load() == raw(target.destination) &&
         (state == QpState::rts || state == QpState::sqd) &&
         last.destination == target.connection.parameters.number &&
         last.receiving.rc.message == transport::rc::Sequence::Message::send;
}

}  // namespace

Outcome LocalLink::receive_at_dc_target(const Burst& burst, const Route& route, Receiver& receiver,
                                        Answer& answer) {
  QpRecord& dct = receiver.qp;
  const transport::dc::Gate gate{dct.dc_key, target().dc_key,
                                 is_taken(environment_.fabric(), dct, qp_)};
  if (!transport::dc::lets_in(gate, qp_.receiving.rc, dct.receiving.records, burst, answer)) {
    return Outcome::refused;
  }
  if (!gate.taken && transport::traits(burst.opcode).sends) {
    dct.destination = qp_.connection.parameters.number;
  }
  receiver.use_sequence_of(adapter_, qp_);
  return receiver.receive(burst, origin_of(qp_, route), nullptr, answer);
}

/// A target has no path of its own: its answers go back the way that the request came.
void LocalLink::address_to_initiator(const Route& route, const Receiver& receiver, Return& back) {
  const Address& there = qp_.path().address;
  const adapter::PortRecord& port = receiver.adapter.port(route.to_port);
  back.addressee = qp_.connection.parameters.number;
  back.address = {
      route.to_port, route.from_lid, there.service_level, port.path_bits_of(raw(route.to_lid)), 0,
      there.global};
  if (there.global) {
    const GidEntry& own = adapter_.port(route.from_port).gids[there.global->source_gid_index];
    const auto* row = std::ranges::find_if(port.gids, [&](const GidEntry& entry) {
      return entry.gid == there.global->destination && entry.type == own.type;
    });
    back.address.global->destination = own.gid;
    back.address.global->source_gid_index =
        static_cast<std::uint8_t>(row != port.gids.end() ? row - port.gids.begin() : 0);
  }
  back.route = fabric::resolve(environment_.fabric(), receiver.adapter,
                               {back.address, receiver.qp.path().pkey_index}, back.addressee,
                               qp_.sending.last_drop);
}

/// Each burst may go elsewhere, so the switches hear of it at once, as of a datagram.
void LocalLink::count_for_switches(AdapterState& from, const Route& route, Volume volume) const {
  const adapter::PortRecord& port = from.port(route.from_port);
  if (port.link_layer == LinkLayer::infiniband && !port.has_lid(route.to_lid)) {
    environment_.fabric()
        .destinations_of(port.place)
        .count(route.to_lid, volume.packets, volume.bytes);
  }
}

}  // namespace softhca::link
