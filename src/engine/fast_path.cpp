#include "engine/fast_path.hpp"

#include "engine/engine.hpp"
#include "link/local/local_link.hpp"
#include "model/concrete.hpp"
#include "queues/send_queue.hpp"
#include "transport/rc/responder_checks.hpp"
#include "transport/rc/responder_commit.hpp"

namespace softhca::engine {
namespace {

constexpr transport::Mode plain_rc{QpType::rc, false};

template <class Codec>
constexpr Codec codec_of_type{};

bool still_holds(const Engine& engine, const QpRecord& qp, const KnownConnection& known) {
  return known.pairing != 0 && known.pairing == qp.sending.route.pairing &&
         known.topology == engine.topology() && qp.sending.state.idle() &&
         qp.connection.state.load() == QpState::rts;
}

/// With the peer's receiving lock.
bool has_same_peer(const KnownConnection& known) {
  const QpRecord& peer = *known.receives.qp;
  return peer.receiving.route.pairing == known.pairing && peer.identity.load() != 0 &&
         !known.peer_life->may_have_ended();
}

/// What is known of a WQE when its way is compiled.
struct AnyWqe {
  static constexpr bool one_packet = false;
  Opcode opcode;
};
/// Of one SGE or one piece of inline data, too.
template <Opcode code>
struct OnePacket {
  static constexpr bool one_packet = true;
  static constexpr Opcode opcode = code;
};

/// The next WQE, from its checks to its CQE. False if a more general way has to go on: nothing has
/// then changed that it would not do again. `work` grows by the WQE's share of a turn.
template <class Codec, class PeerCodec, class Shape>
[[gnu::noinline, gnu::flatten, gnu::hot]] bool carry(const PeerCodec& peer_codec, Shape shape,
                                                     queues::LeasedExecutor& executor,
                                                     KnownConnection& known, std::uint64_t& work) {
  namespace rc = transport::rc;
  QpRecord& qp = *known.sends.qp;
  QpRecord& peer = *known.receives.qp;
  const transport::Parameters& parameters = qp.connection.parameters;
  transport::RequesterState& state = qp.sending.state;
  const transport::OpcodeTraits& kind = transport::traits(shape.opcode);
  const Locker& locker = executor.executor.locker;
  const queues::Tuning& tuning = known.sends.environment->tuning();

  transport::SendWqe wqe;
  codec_of_type<Codec>.read_send(known.sends.ring, state.next, shape.opcode, QpType::rc, wqe);
  const std::uint64_t length = wqe.sges.length;
  if (Shape::one_packet && (wqe.malformed || wqe.sges.count != 1 || length - 1 >= parameters.mtu))
      [[unlikely]] {
    return false;
  }
  if (!Shape::one_packet && (kind.local() || length > tuning.burst_bytes)) return false;
  // The compiler loses sight of this in the codec's loops, and again at each atomic access.
  wqe.opcode = shape.opcode;

  // The requester's checks.
  memory::Reach own_keys = executor.reach(*known.sends.adapter);
  transport::Extents extents;
  transport::Burst burst;
  if (!check_wqe(QpType::rc, parameters, wqe, state.next) ||
      !rc::build_message(qp.connection, wqe, state.next_psn, own_keys, extents, burst) ||
      (kind.fetches && !rc::check_scatter(parameters, wqe, 0, burst.total_length, own_keys,
                                          extents))) [[unlikely]] {
    return false;
  }
  if (Shape::one_packet) burst.packets = 1;

  // The link's part. Without its lock, the peer and its CQ may be going.
  const bool signaled = is_signaled(parameters, wqe);
  const bool marks = link::needs_mark(*known.sends.cq.record, shape.opcode, signaled);
  if (!Shape::one_packet && marks && length > link::longest_marked_burst) return false;
  if (peer.identity.load() == 0 || peer.wanted.load(std::memory_order_relaxed) ||
      (kind.consumes_receive && !link::await_send_cqes(locker, peer, *known.receives.cq.record)))
      [[unlikely]] {
    return false;
  }
  link::DeliveryMark mark;
  if (marks && !mark.take(locker, *known.sends.cq.record)) [[unlikely]] {
    return false;
  }
  const Locked locked(peer.receiving.lock, locker.self, Locked::IfFree{});
  if (!locked || !has_same_peer(known)) [[unlikely]] {
    return false;
  }

  // The responder's checks and commit. A response that cannot be placed is asked for again.
  queues::ReceiveQueue<PeerCodec> receives(peer_codec, known.receives, executor.lease, plain_rc);
  memory::Reach peer_keys = executor.reach(*known.receives.adapter);
  rc::Responder responder = link::responder_of(plain_rc, *known.receives.adapter, peer, peer_keys);
  transport::Plan plan;
  transport::Answer answer;
  if (!responder.check(receives, burst, plan) ||
      !responder.commit(receives, burst, known.origin, plan, answer) ||
      (kind.fetches && !(rc::check_response(parameters, wqe, answer, 0) &&
                         rc::place_response(answer, extents)))) [[unlikely]] {
    return false;
  }
  const queues::Volume out = queues::volume_of(burst, QpType::rc, qp.sending.route);
  const queues::Volume back = queues::volume_of(answer, peer.receiving.route);
  adapter::Traffic& near = *known.own_traffic;
  adapter::Traffic& far = *known.peer_traffic;
  count_sent(near, out);
  count_received(far, out);
  count_sent(far, back);
  count_received(near, back);
  work += Shape::one_packet ? tuning.least_work() : tuning.work_of(length);

  // The requester's commit, and the completer's.
  queues::SendQueue<Codec> sends(codec_of_type<Codec>, known.sends, QpType::rc);
  state.sent_whole(wqe.span, kind.fetches ? answer.packets : burst.packets);
  const Psn end = state.unacknowledged_psn = state.unsent_psn;
  if (signaled && !sends.push(cqe_of(wqe, state.oldest, Status::success))) [[unlikely]] {
    state.postpone();
    return false;
  }
  mark.release();
  state.retire_oldest(wqe.span, end);
  sends.release(state.oldest);
  return true;
}

/// True once the send queue is empty. The general way takes over after one burst's worth, since it
/// knows when to pause.
template <class Codec>
bool carry_posted(const Engine& engine, KnownConnection& known) {
  constexpr const Codec& codec = codec_of_type<Codec>;
  const transport::RequesterState& state = known.sends.qp->sending.state;
  queues::LeasedExecutor executor(engine);
  std::uint64_t work = 0;
  std::optional<Opcode> opcode = codec.posted_opcode(known.sends.ring, state.next);
  while (opcode) {
    const std::uint32_t index = state.next;
    bool done = false;
    if (*opcode == Opcode::write) {
      done = carry<Codec>(codec, OnePacket<Opcode::write>{}, executor, known, work);
    } else if (*opcode == Opcode::send && known.peer_has_same_codec) {
      done = carry<Codec>(codec, OnePacket<Opcode::send>{}, executor, known, work);
    } else if (*opcode == Opcode::read) {
      done = carry<Codec>(codec, OnePacket<Opcode::read>{}, executor, known, work);
    }
    if (!done && (state.next != index || *opcode == adapter::unknown_opcode ||
                  !carry<Codec>(engine.codec_of(*known.receives.adapter), AnyWqe{*opcode}, executor,
                                known, work))) {
      return false;
    }
    opcode = codec.posted_opcode(known.sends.ring, state.next);
    if (!opcode) [[likely]] {
      break;
    }
    if (work >= engine.tuning().burst_bytes) return false;
    executor.renew_if_crowded();
  }
  return true;
}

}  // namespace

template <class Codec>
[[gnu::flatten]] void Engine::ring_with(Engine& engine, AdapterState& adapter, QpRecord& qp,
                                        KnownConnection* all) {
  KnownConnection& known = all[raw(qp.connection.parameters.number) % adapter::qp_capacity];
  if (!qp.wanted.load(std::memory_order_relaxed)) [[likely]] {
    const Locked locked(qp.sending.lock, engine.site().locker.self, Locked::IfFree{});
    if (locked && still_holds(engine, qp, known) && carry_posted<Codec>(engine, known)) [[likely]] {
      return;
    }
  }
  ring_in_general(engine, adapter, qp, &known);
}

Engine::Ring Engine::ring_for(adapter::ModelId model) {
  constexpr auto rings = std::apply(
      []<class... Devices>(const Devices&...) {
        return std::array<Ring, sizeof...(Devices)>{&ring_with<typename Devices::OwnCodec>...};
      },
      model::concrete);
  return rings[raw(model) % rings.size()];
}

void KnownConnection::learn(const queues::Environment& environment, AdapterState& adapter,
                            QpRecord& qp) {
  const adapter::Route& route = qp.sending.route;
  if (route.pairing == 0 || route.pairing == pairing) return;
  queues::LeasedExecutor executor(environment);
  AdapterState& there = environment.fabric().adapters()[route.to_adapter];
  link::with_receiver(environment, executor, there, raw(qp.destination), [&](link::Receiver& peer) {
    if (peer.qp.receiving.route.pairing != route.pairing) return;
    *this = {.topology = route.topology(),
             .peer_life = &environment.fabric().processes().life_of(peer.qp.owner),
             .own_traffic = &queues::traffic_of(qp.sending.traffic, route.from_port),
             .peer_traffic = &queues::traffic_of(peer.qp.receiving.traffic, route.to_port),
             .sends = queues::send_view(environment, adapter, qp),
             .receives = queues::receive_view(environment, there, peer.qp),
             .origin = link::origin_of(qp, route),
             .peer_has_same_codec = there.model == adapter.model};
    origin.pkey_index = peer.qp.path().pkey_index;
    if (sends.ring && (receives.ring || peer.qp.receive_ring.count == 0)) pairing = route.pairing;
  });
}

}  // namespace softhca::engine
