#include "engine/datagram_path.hpp"

#include "fabric/faults/table.hpp"
#include "link/local/local_link.hpp"

namespace softhca::engine {
namespace {

/// An SRD QP has many peers, so each half has a pairing by itself. Any modify takes it away.
std::uint32_t pairing_of(const queues::Environment& environment, adapter::Route& route) {
  if (route.pairing == 0) route.pairing = ++environment.fabric().state().last_pairing;
  return route.pairing;
}

}  // namespace

[[gnu::noinline]] bool learn_sender(const queues::Environment& environment,
                                    adapter::AdapterState& adapter, adapter::QpRecord& qp,
                                    KnownConnection& known) {
  const transport::Parameters& parameters = qp.connection.parameters;
  const std::uint32_t topology = environment.topology();
  if (parameters.type != QpType::srd || parameters.strict ||
      environment.tuning().burst_bytes == 0 ||
      is_tapped(environment.fabric(), fabric::traffic_taps)) {
    return false;
  }
  known = {.topology = topology,
           .own_traffic = &queues::traffic_of(qp.sending.traffic, qp.port()),
           .sends = queues::send_view(environment, adapter, qp)};
  if (known.sends.ring) known.pairing = pairing_of(environment, qp.sending.route);
  return known.pairing != 0;
}

[[gnu::noinline]] bool learn_target(queues::LeasedExecutor& executor,
                                    const transport::DatagramTarget& target,
                                    KnownConnection& known) {
  const queues::Environment& environment = *known.sends.environment;
  adapter::AdapterState& adapter = *known.sends.adapter;
  adapter::QpRecord& qp = *known.sends.qp;
  Reason unused;
  adapter::Route route =
      fabric::resolve(environment.fabric(), adapter, {target.address}, target.qp, unused);
  adapter::AdapterState& there = environment.fabric().adapters()[route.to_adapter];
  known.peer_pairing = 0;
  if (!route.reachable || there.model != adapter.model) return false;
  link::with_receiver(environment, executor, there, raw(target.qp), [&](link::Receiver& peer) {
    known.receives = queues::receive_view(environment, there, peer.qp);
    if (!known.receives.ring ||
        !peer.admit({QpType::srd, route.pkey, true, route.to_port, &adapter, route.from_port})) {
      return;
    }
    route.pairing = known.pairing;
    qp.sending.route = route;
    known.peer_life = &environment.fabric().processes().life_of(peer.qp.owner);
    known.peer_traffic = &queues::traffic_of(peer.qp.receiving.traffic, route.to_port);
    known.origin = link::origin_of(qp, route);
    known.origin.adapter = adapter.index;
    known.peer_pairing = pairing_of(environment, peer.qp.receiving.route);
    adapter.annex_of(qp).srd.note_answer(target.address.global->destination);
    known.receives.cq.record->takes_receives.store(true);
  });
  return known.peer_pairing != 0;
}

}  // namespace softhca::engine
