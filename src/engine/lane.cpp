#include "engine/lane.hpp"

#include "engine/counting.hpp"
#include "engine/express.hpp"
#include "engine/local_link.hpp"
#include "engine/wire_link.hpp"

namespace softhca::engine {
namespace {

struct LaneEnd {
  AdapterState& adapter;
  QpRecord& qp;
};

/// False if a ring cannot be mapped.
bool lay_out(Lane& lane, const Engine& engine, const adapter::Route& route, LaneEnd from,
             LaneEnd to) {
  const adapter::Site& site = engine.site();
  QpRecord& qp = from.qp;
  QpRecord& peer = to.qp;
  const transport::Parameters& parameters = qp.connection.parameters;
  lane = {.topology = route.topology(),
          .peer = &peer,
          .peer_life = &site.fabric.processes().life_of(peer.owner),
          .near_traffic = &traffic_of(qp.sending.traffic, route.from_port),
          .log_mtu = static_cast<std::uint8_t>(std::countr_zero(parameters.mtu)),
          .overhead = route.overhead,
          .peer_takes_writes = allows(peer.connection.parameters.access, Access::remote_write),
          .signal_all = parameters.signal_all,
          .peer_is_same_model = to.adapter.model == from.adapter.model,
          .engine = &engine,
          .qp = &qp,
          .requests = site.view(qp.owner, qp.send_ring),
          .send_cq = {&from.adapter.cq(qp.send_cq)},
          .here = &from.adapter,
          .there = &to.adapter,
          .receives = site.view(peer.owner, peer.receive_ring),
          .receive_cq = {&to.adapter.cq(peer.receive_cq)},
          .origin = origin_of(qp, route, qp.path().address)};
  lane.longest_message = std::min({engine.tuning().burst_bytes, parameters.max_message,
                                   peer.connection.parameters.max_message});
  lane.longest_packet = std::min(parameters.mtu, lane.longest_message);
  lane.requests.notes = &qp.sending.notes;
  lane.receives.notes = peer.receiving.notes.data();
  lane.peer_has_own_receives = lane.receives && !peer.connection.parameters.shared_receives;
  lane.origin.pkey_index = peer.path().pkey_index;
  return lane.requests && (lane.receives || peer.receive_ring.count == 0);
}

}  // namespace

[[gnu::noinline]] bool open_lane(const Engine& engine, memory::Lease& lease, AdapterState& adapter,
                                 QpRecord& qp, Lane& lane) {
  const adapter::Site& site = engine.site();
  const adapter::Route& route = qp.sending.route;
  if (route.foreign || route.topology() != engine.topology()) return false;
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

  if (!lay_out(lane, engine, route, {adapter, qp}, {there, peer})) return false;
  lane.far_traffic = &traffic_of(peer.receiving.traffic, route.to_port);
  lane.ack_size = static_cast<std::uint8_t>(back.overhead + wire::aeth_size);
  lane.pairing = route.pairing;
  return true;
}

[[gnu::noinline]] bool open_foreign_lane(const Engine& engine, AdapterState& adapter, QpRecord& qp,
                                         adapter::Route& route, Lane& lane) {
  const adapter::SharedFabric& shared = engine.site().fabric;
  if (!suits_express(qp, qp) || !leads_abroad(engine, adapter, qp, route) ||
      is_tapped(shared, fabric::traffic_taps) ||
      !lay_out(lane, engine, route, {adapter, qp}, {adapter, qp})) {
    return false;
  }
  lane.origin.qp = qp.destination;
  if (route.pairing == 0) route.pairing = ++shared.state().last_pairing;
  lane.foreign_pairing = route.pairing;
  return true;
}

[[gnu::cold, gnu::noinline]] bool KnownCq::look_again(const adapter::Site& site) {
  view = site.view(record->owner, record->ring);
  view.notes = &record->notes;
  if (view) resizes = record->resizes;
  return static_cast<bool>(view);
}

}  // namespace softhca::engine
