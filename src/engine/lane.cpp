#include "engine/lane.hpp"

#include "engine/counting.hpp"
#include "engine/local_link.hpp"

namespace softhca::engine {

[[gnu::noinline]] bool open_lane(const Engine& engine, memory::Lease& lease, AdapterState& adapter,
                                 QpRecord& qp, Lane& lane) {
  const adapter::Site& site = engine.site();
  const adapter::Route& route = qp.sending.route;
  if (route.topology() != engine.topology()) return false;
  AdapterState& there = site.fabric.adapters()[route.to_adapter];
  QpRecord& peer = there.qp(raw(qp.destination));
  if (peer.identity.load() != raw(qp.destination) || peer.wanted.load()) return false;
  const Locked locked(peer.receiving.lock, site.locker);
  if (!locked) return false;
  if (locked.inherited()) ReceiveSide(engine, lease, there, peer).catch_up();
  const adapter::Route& back = peer.receiving.route;
  if (locked.inherited() || peer.identity.load() != raw(qp.destination) ||
      back.pairing != route.pairing || peer.destination != qp.connection.parameters.number) {
    return false;
  }

  const transport::Parameters& parameters = qp.connection.parameters;
  lane = {.topology = route.topology(),
          .longest_message = std::min({engine.tuning().burst_bytes, parameters.max_message,
                                       peer.connection.parameters.max_message}),
          .peer = &peer,
          .peer_life = &site.fabric.processes().life_of(peer.owner),
          .near_traffic = &traffic_of(qp.sending.traffic, route.from_port),
          .far_traffic = &traffic_of(peer.receiving.traffic, route.to_port),
          .log_mtu = static_cast<std::uint8_t>(std::countr_zero(parameters.mtu)),
          .overhead = route.overhead,
          .ack_size = static_cast<std::uint8_t>(back.overhead + wire::aeth_size),
          .peer_takes_writes = allows(peer.connection.parameters.access, Access::remote_write),
          .signal_all = parameters.signal_all,
          .peer_is_same_model = there.model == adapter.model,
          .engine = &engine,
          .qp = &qp,
          .requests = site.view(qp.owner, qp.send_ring),
          .send_cq = {&adapter.cq(qp.send_cq)},
          .here = &adapter,
          .there = &there,
          .receives = site.view(peer.owner, peer.receive_ring),
          .receive_cq = {&there.cq(peer.receive_cq)},
          .origin = origin_of(qp, route, qp.path().address)};
  lane.requests.notes = &qp.sending.notes;
  lane.receives.notes = peer.receiving.notes.data();
  lane.peer_has_own_receives = lane.receives && !peer.connection.parameters.shared_receives;
  lane.origin.pkey_index = peer.path().pkey_index;
  if (!lane.requests || (!lane.receives && peer.receive_ring.count != 0)) return false;
  lane.pairing = route.pairing;
  return true;
}

[[gnu::cold, gnu::noinline]] bool KnownCq::look_again(const adapter::Site& site) {
  view = site.view(record->owner, record->ring);
  view.notes = &record->notes;
  if (view) resizes = record->resizes;
  return static_cast<bool>(view);
}

}  // namespace softhca::engine
