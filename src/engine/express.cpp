#include "engine/express.hpp"

#include "engine/counting.hpp"
#include "engine/local_link.hpp"

namespace softhca::engine {
namespace {

using memory::CachedKey;
using memory::Segment;
using transport::PlainRequest;
using transport::ReceiveRequest;

/// The sending end. The caller holds the QP's sending lock.
struct Sender {
  const Engine& engine;
  memory::Lease& lease;
  AdapterState& adapter;
  QpRecord& qp;
  Lane& lane;
};

/// False unless the QP and its peer have proven their routes against each other.
[[gnu::noinline]] bool open_lane(const Sender& sender) {
  const auto& [engine, lease, adapter, qp, lane] = sender;
  const adapter::Site& site = engine.site();
  const adapter::Route& route = qp.sending.route;
  if (route.proven_at != site.fabric.state().topology.load()) return false;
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
  lane = {.topology = route.proven_at,
          .longest_message = std::min(engine.tuning().burst_bytes, parameters.max_message),
          .peer = &peer,
          .model = &engine.model_of(adapter),
          .near_traffic = &traffic_of(qp.sending.traffic, route.from_port),
          .far_traffic = &traffic_of(peer.receiving.traffic, route.to_port),
          .log_mtu = static_cast<std::uint8_t>(std::countr_zero(parameters.mtu)),
          .overhead = route.overhead,
          .ack_size = static_cast<std::uint8_t>(back.overhead + wire::aeth_size),
          .peer_takes_writes = allows(peer.connection.parameters.access, Access::remote_write),
          .signal_all = parameters.signal_all,
          .reports_progress = qp.send_ring.reports_progress,
          .requests = site.view(qp.owner, qp.send_ring),
          .there = &there,
          .peer_model = &engine.model_of(there),
          .origin = origin_of(qp, route, qp.path().address)};
  lane.requests.notes = &qp.sending.notes;
  lane.origin.pkey_index = peer.path().pkey_index;
  if (!peer.connection.parameters.shared_receives) {
    lane.receives = site.view(peer.owner, peer.receive_ring);
    lane.receives.notes = peer.receiving.notes.data();
  }
  if (lane.requests) lane.pairing = route.pairing;
  return lane.pairing != 0;
}

bool resolve(const Sender& sender, AdapterState& adapter, memory::Domain domain, Access access,
             const Segment& bytes, CachedKey& cache, memory::Extent& extent) {
  const adapter::Site& site = sender.engine.site();
  memory::Executor executor{site.fabric.state().commons, site.spaces, site.locker, sender.lease};
  if (!memory::Reach(executor, adapter.keys, adapter.index)
           .resolve_region(domain, raw(bytes.key), access, bytes.address, bytes.length, extent)) {
    return false;
  }
  if (extent.direct != nullptr) cache = CachedKey(bytes.key, extent);
  return true;
}

[[gnu::noinline, gnu::flatten]] bool resolve_source(const Sender& sender,
                                                    const PlainRequest& request,
                                                    memory::Extent& extent) {
  extent = memory::extent_of(pointer_to(request.data.address), request.data.length);
  return request.inlined || resolve(sender, sender.adapter, sender.qp.connection.parameters.domain,
                                    Access::none, request.data, sender.lane.source, extent);
}

/// Where a payload goes: into the peer's memory by rkey, or into a receive.
struct Target {
  Segment bytes;
  memory::Domain domain;
  bool by_rkey;
};

[[gnu::noinline, gnu::flatten]] bool copy_by_key_tables(const Sender& sender,
                                                        const PlainRequest& request,
                                                        const Target& target) {
  Lane& lane = sender.lane;
  memory::Extent from;
  memory::Extent to;
  return resolve_source(sender, request, from) &&
         resolve(sender, *lane.there, target.domain,
                 target.by_rkey ? Access::remote_write : Access::local_write, target.bytes,
                 target.by_rkey ? lane.write_target : lane.receive_target, to) &&
         memory::copy(memory::payload_of(to), memory::payload_of(from),
                      target.by_rkey ? memory::Order::last_byte_last : memory::Order::any) ==
             memory::Copied::yes;
}

bool copy_by_cached_keys(const Lane& lane, const PlainRequest& request, const CachedKey& key,
                         const Segment& target) {
  if (!key.grants(target) || !(request.inlined || lane.source.grants(request.data))) [[unlikely]] {
    return false;
  }
  const std::uint64_t source = request.data.address;
  memory::copy_with_tail_last(key.at(target.address),
                              request.inlined ? pointer_to(source) : lane.source.at(source),
                              target.length);
  return true;
}

bool copy_to_rkey(const Sender& sender, const Lane& lane, const PlainRequest& request) {
  const Segment target{raw(request.remote_address), request.data.length, Lkey{raw(request.rkey)}};
  // The key is only ever cached for a peer that takes writes.
  return copy_by_cached_keys(lane, request, lane.write_target, target) ||
         (lane.peer_takes_writes &&
          copy_by_key_tables(sender, request,
                             {target, lane.peer->connection.parameters.domain, true}));
}

bool copy_to_receive(const Sender& sender, const PlainRequest& request,
                     const ReceiveRequest& receive) {
  const Segment& first = receive.segments.entries[0];
  if (receive.segments.count == 0 || request.data.length > first.length) return false;
  const Segment target{first.address, request.data.length, first.key};
  return copy_by_cached_keys(sender.lane, request, sender.lane.receive_target, target) ||
         copy_by_key_tables(sender, request, {target, receive.domain, false});
}

[[gnu::noinline, gnu::flatten]] bool place_in_receive(const Sender& sender,
                                                      const PlainRequest& request,
                                                      std::uint32_t packets) {
  Lane& lane = sender.lane;
  // A request that fails at home must take nothing from the peer's SRQ.
  if (memory::Extent source; !request.inlined && !lane.source.grants(request.data) &&
                             !resolve_source(sender, request, source)) [[unlikely]] {
    return false;
  }
  ReceiveSide queue(sender.engine, sender.lease, *lane.there, *lane.peer_model, *lane.peer);
  ReceiveRequest receive;
  if (!queue.take_at_once(lane.receives, receive) &&
      queue.take(Srqn{}, receive) != ReceiveSide::Found::yes) {
    return false;
  }
  if (!(request.opcode == Opcode::write_with_immediate
            ? copy_to_rkey(sender, lane, request)
            : copy_to_receive(sender, request, receive))) {
    return false;
  }
  lane.peer->receiving.state.received_whole(packets);
  queue.complete_connected({.opcode = request.opcode,
                            .solicited = request.solicited,
                            .id = receive.id,
                            .length = request.data.length,
                            .immediate = request.immediate,
                            .origin = lane.origin});
  return true;
}

/// False if nothing has changed that the transport would not do again.
bool deliver(const Sender& sender, const Lane& lane, QpRecord& qp, QpRecord& peer,
             const PlainRequest& request) {
  const std::uint32_t length = request.data.length;
  // An empty message wraps round to the longest.
  if (length - 1 >= lane.longest_message ||
      !peer.receiving.state.awaits_message_at(qp.sending.state.next_psn)) [[unlikely]] {
    return false;
  }
  const std::uint32_t packets = ((length - 1) >> lane.log_mtu) + 1;
  std::uint64_t bytes = 0;
  if (request.opcode == Opcode::write) {
    if (!copy_to_rkey(sender, lane, request)) return false;
    peer.receiving.state.received_whole(packets);
    bytes = volume_of(Opcode::write, true, packets, length, lane.overhead).bytes;
  } else {
    if (!place_in_receive(sender, request, packets)) return false;
    bytes = volume_of(request.opcode, true, packets, length, lane.overhead).bytes;
  }
  count_exchange(*lane.near_traffic, *lane.far_traffic, {packets, bytes}, {1, lane.ack_size});
  qp.sending.state.sent_and_acknowledged(request.span, packets);
  return true;
}

/// False if the CQ is busy: the transport then owes the completion.
[[gnu::noinline, gnu::flatten]] bool complete(const Sender& sender, const PlainRequest& request) {
  transport::RequesterState& state = sender.qp.sending.state;
  if (SendSide(sender.engine, sender.adapter, *sender.lane.model, sender.qp, sender.lane.requests)
          .complete({.opcode = request.opcode,
                     .index = state.oldest,
                     .id = request.id,
                     .length = request.data.length})) {
    return true;
  }
  state.set_timer(transport::Timer::resume);
  return false;
}

[[gnu::cold, gnu::noinline]] void catch_up(const Sender& sender) {
  ReceiveSide(sender.engine, sender.lease, *sender.lane.there, *sender.lane.peer).catch_up();
}

void follow_lease(Lane& lane, const memory::Lease& lease) {
  const std::uint32_t era = lease.slot()->era.load();
  if (lane.era == era && lane.slot == lease.slot()) [[likely]] {
    return;
  }
  lane.source = lane.write_target = lane.receive_target = {};
  lane.slot = lease.slot();
  lane.era = era;
}

}  // namespace

[[gnu::flatten]] bool run_express(const Engine& engine, memory::Lease& lease, AdapterState& adapter,
                                  QpRecord& qp, Lane& lane) {
  using Fetched = adapter::Model::Fetched;
  transport::RequesterState& state = qp.sending.state;
  const std::uint32_t pairing = qp.sending.route.pairing;
  if (pairing == 0 || !state.idle() || qp.connection.state.load() != QpState::rts) [[unlikely]] {
    return false;
  }
  const Sender sender{engine, lease, adapter, qp, lane};
  if (lane.pairing != pairing && !open_lane(sender)) [[unlikely]] {
    return false;
  }
  const adapter::FabricState& fabric = engine.site().fabric.state();
  QpRecord& peer = *lane.peer;
  if (lane.topology != fabric.topology.load() || peer.identity.load() == 0 || peer.wanted.load())
      [[unlikely]] {
    return false;
  }
  const Locked locked(peer.receiving.lock, engine.site().locker);
  if (!locked || locked.inherited()) [[unlikely]] {
    if (locked) catch_up(sender);
    return false;
  }
  if (peer.receiving.route.pairing != pairing || peer.identity.load() != raw(qp.destination) ||
      peer.connection.state.load() == QpState::error ||
      fabric.commons.processes.may_have_ended(peer.owner)) [[unlikely]] {
    return false;
  }
  follow_lease(lane, lease);

  // The transport takes over after one burst's worth, which bounds the time that the peer is
  // locked.
  constexpr std::uint32_t least_work = 4096;
  PlainRequest request;
  for (std::uint64_t work = 0;;) {
    const Fetched fetched = lane.model->fetch_plain(lane.requests, state.next, request);
    if (fetched < Fetched::plain) [[unlikely]] {
      return fetched == Fetched::nothing;
    }
    if (!deliver(sender, lane, qp, peer, request) ||
        ((request.signaled || lane.signal_all) && !complete(sender, request))) [[unlikely]] {
      return false;
    }
    state.retire_all();
    if (lane.reports_progress) lane.model->report_progress(lane.requests, state.oldest);
    if (fetched == Fetched::last_plain) [[likely]] {
      return true;
    }
    work += std::max(request.data.length, least_work);
    if (work >= engine.tuning().burst_bytes) return false;
  }
}

}  // namespace softhca::engine
