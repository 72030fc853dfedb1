// `Codec` is a model's own type, or adapter::Model where calls go by its table. What is rare lies
// out of line and takes its arguments by value, so that the rest stays in registers.
#include "engine/express.hpp"

#include "engine/counting.hpp"
#include "engine/express_completion.hpp"
#include "engine/plain_request.hpp"
#include "engine/queues.hpp"
#include "model/concrete.hpp"

namespace softhca::engine {
namespace express {
namespace {

using Fetched = adapter::Model::Fetched;

[[gnu::noinline, gnu::flatten]] bool place_in_other_model(Sender sender,
                                                          const PlainRequest& request,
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
  } else if (!(lane.peer_is_same_model
                   ? place_in_receive(codec, sender, request, packets)
                   // A copy, so that the request itself can stay in registers.
                   : place_in_other_model(sender, PlainRequest(request), packets))) [[unlikely]] {
    return false;
  }
  count_exchange(*lane.near_traffic, *lane.far_traffic,
                 plain_volume_of(request.opcode, packets, request.data.length, lane.overhead),
                 {1, lane.ack_size});
  return true;
}

/// False if the transport has to go on. Nothing has then changed that it would not do again.
template <class Codec>
bool carry(const Codec& codec, const Sender& sender, const PlainRequest& request,
           std::uint32_t packets) {
  const Lane& lane = sender.lane;
  transport::RequesterState& state = sender.qp().sending.state;
  if (!lane.peer->receiving.state.awaits_message_at(state.next_psn)) [[unlikely]] {
    return false;
  }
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
[[gnu::noinline, gnu::flatten]] bool carry_chain(const Codec& codec, Sender sender) {
  transport::InlineRoom room;
  constexpr std::uint32_t least_work = 4096;
  const adapter::RingView& ring = sender.lane.requests;
  for (std::uint64_t work = 0; work < sender.engine().tuning().burst_bytes;) {
    const std::uint32_t index = sender.qp().sending.state.next;
    PlainRequest request;
    Fetched fetched = codec.fetch_plain(ring, index, request, room);
    if (fetched == Fetched::other) fetched = fetch_and_condense(codec, ring, index, request, room);
    if (fetched < Fetched::plain) return fetched == Fetched::nothing;
    // An empty message wraps round to the longest.
    const std::uint32_t last_byte = request.data.length - 1;
    if (last_byte >= sender.lane.longest_message ||
        !carry(codec, sender, request, (last_byte >> sender.lane.log_mtu) + 1)) {
      return false;
    }
    if (fetched == Fetched::last_plain) return true;
    work += std::max(request.data.length, least_work);
  }
  return false;
}

/// Whether the QP has nothing under way, and a lane that still holds as far as this end can tell.
bool is_ready(const Engine& engine, const QpRecord& qp, const Lane& lane) {
  const std::uint32_t pairing = qp.sending.route.pairing;
  if (pairing == 0 || lane.pairing != pairing) [[unlikely]] {
    return false;
  }
  const QpRecord& peer = *lane.peer;
  return qp.sending.state.idle() && qp.connection.state.load() == QpState::rts &&
         lane.topology == engine.topology() && peer.identity.load() != 0 && !peer.wanted.load();
}

/// With the peer's receiving lock.
bool has_same_peer(const QpRecord& qp, const Lane& lane) {
  const QpRecord& peer = *lane.peer;
  return peer.receiving.route.pairing == lane.pairing &&
         peer.identity.load() == raw(qp.destination) &&
         peer.connection.state.load() != QpState::error && !lane.peer_life->may_have_ended();
}

/// The QP is ready, and the peer not locked yet. True if the send queue is now empty.
template <class Codec>
bool run(const Codec& codec, ProcessId self, const QpRecord& qp, const Sender& sender) {
  Lane& lane = sender.lane;
  const Locked locked(lane.peer->receiving.lock, self, Locked::IfFree{});
  if (!locked || !has_same_peer(qp, lane)) [[unlikely]] {
    return false;
  }

  PlainRequest request;
  transport::InlineRoom room;
  if (codec.fetch_plain(lane.requests, qp.sending.state.next, request, room) ==
          Fetched::last_plain &&
      request.data.length - 1 < lane.longest_packet) [[likely]] {
    // The same call twice, so that each is compiled for its own opcode.
    if (request.opcode == Opcode::write) return carry(codec, sender, request, 1);
    if (request.opcode == Opcode::send) return carry(codec, sender, request, 1);
  }
  return carry_chain(codec, sender);
}

}  // namespace
}  // namespace express

[[gnu::noinline]] void Engine::run_and_open_lane(memory::Lease& lease, AdapterState& adapter,
                                                 QpRecord& qp, Lane& lane) {
  run_and_announce(lease, adapter, qp);
  const std::uint32_t pairing = qp.sending.route.pairing;
  if (pairing != 0 && lane.pairing != pairing) open_lane(*this, lease, adapter, qp, lane);
}

template <class Codec>
[[gnu::flatten]] void Engine::ring_express(Engine& engine, AdapterState& adapter, QpRecord& qp,
                                           Lane& lane) {
  if (!qp.wanted.load(std::memory_order_relaxed)) [[likely]] {
    const ProcessId self = engine.site_.locker.self;
    const Locked locked(qp.sending.lock, self, Locked::IfFree{});
    if (locked) [[likely]] {
      memory::Lease lease(engine.leases_);
      if (!express::is_ready(engine, qp, lane) ||
          !express::run(std::get<Codec>(model::concrete), self, qp, {lane, lease})) [[unlikely]] {
        engine.run_and_open_lane(lease, adapter, qp, lane);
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
