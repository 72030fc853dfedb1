// `Codec` is a model's own type, or adapter::Model where calls go by its table. What is rare lies
// out of line and takes its arguments by value, so that the rest stays in registers.
#include "engine/express.hpp"

#include "engine/counting.hpp"
#include "engine/express_payload.hpp"
#include "engine/plain_request.hpp"
#include "engine/queues.hpp"
#include "model/concrete.hpp"

namespace softhca::engine {
namespace express {
namespace {

using Fetched = adapter::Model::Fetched;
using memory::Segment;
using transport::PlainRequest;
using transport::ReceiveRequest;

// Completions.

/// Whether a locked CQ needs nothing but the entry written.
template <class Codec>
bool takes_entry_quietly(const Codec& codec, const adapter::Site& site, KnownCq& cq) {
  return cq.record->armed == Notify::none && !cq.record->timestamps &&
         (cq.resizes == cq.record->resizes || cq.look_again(site)) &&
         adapter::has_room(codec, *cq.record, cq.view);
}

[[gnu::noinline]] void complete_receive_in_any_state(Sender sender,
                                                     transport::Completion completion) {
  sender.peers_queue().complete(completion);
}

template <class Codec>
void complete_receive(const Codec& codec, const Sender& sender, const PlainRequest& request,
                      std::uint64_t id) {
  Lane& lane = sender.lane;
  QpRecord& peer = *lane.peer;
  const adapter::Site& site = sender.engine().site();
  const adapter::Hold held = peer.receiving.hold.load(std::memory_order_relaxed);
  const auto completion = [&] {
    return transport::Completion{.opcode = request.opcode,
                                 .solicited = request.solicited,
                                 .index = held.position,
                                 .id = id,
                                 .length = request.data.length,
                                 .immediate = request.immediate,
                                 .origin = lane.origin};
  };
  if (const Locked locked(lane.receive_cq.record->lock, site.locker.self, Locked::IfFree{});
      locked && takes_entry_quietly(codec, site, lane.receive_cq)) [[likely]] {
    if (peer.receive_ring.reports_progress) codec.report_progress(lane.receives, held.position + 1);
    adapter::append(codec, *lane.receive_cq.record, lane.receive_cq.view, completion(),
                    {.qp = sender.qp().destination,
                     .handle = peer.completion_handle,
                     .from_srq = held.from_srq},
                    &peer, held.after_completion());
    lane.watched_line.set(
        address_of(codec.watched_for(lane.receive_cq.view, lane.receive_cq.record->produced)));
    return;
  }
  complete_receive_in_any_state(sender, completion());
}

/// False if the CQ is busy: the transport then owes the completion.
[[gnu::noinline]] bool complete_send_in_any_state(Sender sender, transport::Completion completion) {
  if (SendSide(sender.engine(), sender.adapter(), sender.qp()).complete(completion)) return true;
  sender.qp().sending.state.set_timer(transport::Timer::resume);
  return false;
}

template <class Codec>
bool complete_send(const Codec& codec, const Sender& sender, const PlainRequest& request) {
  Lane& lane = sender.lane;
  const QpRecord& qp = sender.qp();
  const adapter::Site& site = sender.engine().site();
  const auto completion = [&, index = qp.sending.state.oldest] {
    return transport::Completion{
        .opcode = request.opcode, .index = index, .id = request.id, .length = request.data.length};
  };
  if (const Locked locked(lane.send_cq.record->lock, site.locker.self, Locked::IfFree{});
      locked && takes_entry_quietly(codec, site, lane.send_cq)) [[likely]] {
    // Whoever sees the completion must find its entry free.
    if (qp.send_ring.reports_progress) codec.report_progress(lane.requests, completion().index + 1);
    adapter::append(
        codec, *lane.send_cq.record, lane.send_cq.view, completion(),
        {.qp = qp.connection.parameters.number, .is_send = true, .handle = qp.completion_handle});
    return true;
  }
  return complete_send_in_any_state(sender, completion());
}

// Messages.

template <class Codec>
bool take_own_receive(const Codec& codec, const Lane& lane, ReceiveRequest& receive) {
  QpRecord::Receiving& receiving = lane.peer->receiving;
  const adapter::Hold held = receiving.hold.load(std::memory_order_relaxed);
  if (!lane.peer_has_own_receives || held.parked ||
      (receiving.posted == held.position &&
       !receiving.note_posted(held.position, codec.receives_posted(lane.receives, held.position))))
      [[unlikely]] {
    return false;
  }
  fetch_own_receive(codec, *lane.peer, lane.receives, held.position, receive);
  return true;
}

[[gnu::noinline]] bool take_any_receive(Sender sender, Segment data, bool inlined,
                                        ReceiveRequest& receive) {
  // A request that fails at home must take nothing from the peer's SRQ.
  return (inlined || may_send(sender, data)) &&
         sender.peers_queue().take(Srqn{}, receive) == ReceiveSide::Found::yes;
}

/// `codec` is the peer's.
template <class Codec>
bool place_in_receive(const Codec& codec, const Sender& sender, const PlainRequest& request,
                      std::uint32_t packets) {
  ReceiveRequest receive;
  if (!(take_own_receive(codec, sender.lane, receive) ||
        take_any_receive(sender, request.data, request.inlined, receive)) ||
      !(request.opcode == Opcode::write_with_immediate ? copy_to_rkey(sender, request)
                                                       : copy_to_receive(sender, request, receive)))
      [[unlikely]] {
    return false;
  }
  sender.lane.peer->receiving.state.received_whole(packets);
  complete_receive(codec, sender, request, receive.id);
  return true;
}

[[gnu::noinline, gnu::flatten]] bool place_in_other_model(Sender sender, PlainRequest request,
                                                          std::uint32_t packets) {
  return place_in_receive(sender.engine().model_of(*sender.lane.there), sender, request, packets);
}

bool read_from_peer(const Sender& sender, const PlainRequest& request, std::uint32_t packets) {
  const Lane& lane = sender.lane;
  if (request.inlined || !copy_from_rkey(sender, remote_bytes_of(request), request.data)) {
    return false;
  }
  lane.peer->receiving.state.received_whole(packets);
  count_exchange(*lane.near_traffic, *lane.far_traffic,
                 volume_of(Opcode::read, true, 1, 0, lane.overhead),
                 volume_of({.kind = transport::Answer::Kind::read_data,
                            .packets = packets,
                            .payload = {.length = request.data.length}},
                           lane.peer->receiving.route));
  return true;
}

template <class Codec>
bool deliver(const Codec& codec, const Sender& sender, const PlainRequest& request,
             std::uint32_t packets) {
  const Lane& lane = sender.lane;
  if (request.opcode == Opcode::write) {
    if (!copy_to_rkey(sender, request)) [[unlikely]] {
      return false;
    }
    lane.peer->receiving.state.received_whole(packets);
  } else if (!(lane.peer_is_same_model ? place_in_receive(codec, sender, request, packets)
                                       : place_in_other_model(sender, request, packets)))
      [[unlikely]] {
    return false;
  }
  count_exchange(*lane.near_traffic, *lane.far_traffic,
                 plain_volume_of(request.opcode, packets, request.data.length, lane.overhead),
                 {1, lane.ack_size});
  return true;
}

/// False if the transport has to go on. Nothing has then changed that it would not do again.
template <class Codec>
bool carry(const Codec& codec, const Sender& sender, const PlainRequest& request) {
  const Lane& lane = sender.lane;
  transport::RequesterState& state = sender.qp().sending.state;
  const std::uint32_t length = request.data.length;
  // An empty message wraps round to the longest.
  if (length - 1 >= lane.longest_message ||
      !lane.peer->receiving.state.awaits_message_at(state.next_psn)) [[unlikely]] {
    return false;
  }
  const std::uint32_t packets = ((length - 1) >> lane.log_mtu) + 1;
  if (!(request.opcode == Opcode::read ? read_from_peer(sender, request, packets)
                                       : deliver(codec, sender, request, packets))) [[unlikely]] {
    return false;
  }
  state.sent_and_acknowledged(request.span, packets);
  if ((request.signaled || lane.signal_all) && !complete_send(codec, sender, request)) return false;
  state.retire_all();
  if (sender.qp().send_ring.reports_progress) codec.report_progress(lane.requests, state.oldest);
  return true;
}

/// The transport takes over after one burst's worth, which bounds the time that the peer is locked.
template <class Codec>
[[gnu::noinline, gnu::flatten]] bool carry_chain(const Codec& codec, Sender sender,
                                                 transport::InlineRoom& room) {
  constexpr std::uint32_t least_work = 4096;
  const adapter::RingView& ring = sender.lane.requests;
  for (std::uint64_t work = 0; work < sender.engine().tuning().burst_bytes;) {
    const std::uint32_t index = sender.qp().sending.state.next;
    PlainRequest request;
    Fetched fetched = codec.fetch_plain(ring, index, request, room);
    if (fetched == Fetched::other) fetched = fetch_and_condense(codec, ring, index, request, room);
    if (fetched < Fetched::plain) return fetched == Fetched::nothing;
    if (!carry(codec, sender, request)) return false;
    if (fetched == Fetched::last_plain) return true;
    work += std::max(request.data.length, least_work);
  }
  return false;
}

[[gnu::cold, gnu::noinline]] void catch_up(Sender sender) { sender.peers_queue().catch_up(); }

void follow_lease(Lane& lane, const memory::Lease& lease) {
  const std::uint32_t era = lease.slot()->era.load();
  if (lane.era == era && lane.slot == lease.slot()) [[likely]] {
    return;
  }
  lane.source = lane.write_target = lane.receive_target = {};
  lane.slot = lease.slot();
  lane.era = era;
}

/// The peer is not locked yet. True if the send queue is now empty.
template <class Codec>
bool run(const Codec& codec, const Engine& engine, AdapterState& adapter, QpRecord& qp,
         const Sender& sender) {
  const auto& [lane, lease] = sender;
  const std::uint32_t pairing = qp.sending.route.pairing;
  if (pairing == 0 || !qp.sending.state.idle() || qp.connection.state.load() != QpState::rts ||
      (lane.pairing != pairing && !open_lane(engine, lease, adapter, qp, lane))) [[unlikely]] {
    return false;
  }
  QpRecord& peer = *lane.peer;
  if (lane.topology != engine.topology() || peer.identity.load() == 0 || peer.wanted.load())
      [[unlikely]] {
    return false;
  }
  const Locked locked(peer.receiving.lock, engine.site().locker);
  if (!locked || locked.inherited()) [[unlikely]] {
    if (locked) catch_up(sender);
    return false;
  }
  if (peer.receiving.route.pairing != pairing || peer.identity.load() != raw(qp.destination) ||
      peer.connection.state.load() == QpState::error || lane.peer_life->may_have_ended())
      [[unlikely]] {
    return false;
  }
  follow_lease(lane, lease);

  PlainRequest request;
  transport::InlineRoom room;
  if (codec.fetch_plain(lane.requests, qp.sending.state.next, request, room) == Fetched::last_plain)
      [[likely]] {
    // The same call twice, so that each is compiled for its own opcode.
    if (request.opcode == Opcode::write) return carry(codec, sender, request);
    if (request.opcode == Opcode::send) return carry(codec, sender, request);
  }
  return carry_chain(codec, sender, room);
}

}  // namespace
}  // namespace express

template <class Codec>
[[gnu::flatten]] void Engine::ring_express(Engine& engine, AdapterState& adapter, QpRecord& qp,
                                           Lane& lane) {
  if (!qp.wanted.load(std::memory_order_relaxed)) [[likely]] {
    const Locked locked(qp.sending.lock, engine.site_.locker.self, Locked::IfFree{});
    if (locked) [[likely]] {
      memory::Lease lease(engine.leases_, lane.slot);
      if (!express::run(std::get<Codec>(model::concrete), engine, adapter, qp, {lane, lease}))
          [[unlikely]] {
        engine.run_and_announce(lease, adapter, qp);
      }
      return;
    }
  }
  ring_transport(engine, adapter, qp, lane);
}

Engine::Doorbell Engine::express_doorbell(adapter::ModelId model) {
  constexpr auto doorbells = std::apply(
      []<class... Codecs>(const Codecs&...) {
        return std::array<Doorbell, sizeof...(Codecs)>{&ring_express<Codecs>...};
      },
      model::concrete);
  return doorbells[raw(model) % doorbells.size()];
}

}  // namespace softhca::engine
