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

/// One WQE, from its checks to its CQE. False if the general way has to go on: nothing has then
/// changed that it would not do again.
template <class Codec, class PeerCodec>
bool carry(queues::SendQueue<Codec>& sends, const PeerCodec& peer_codec,
           queues::LeasedExecutor& executor, KnownConnection& known,
           const transport::SendWqe& wqe) {
  namespace rc = transport::rc;
  QpRecord& qp = *known.sends.qp;
  QpRecord& peer = *known.receives.qp;
  const transport::Parameters& parameters = qp.connection.parameters;
  transport::RequesterState& state = qp.sending.state;
  const transport::OpcodeTraits& kind = transport::traits(wqe.opcode);
  const Locker& locker = executor.executor.locker;
  const bool signaled = is_signaled(parameters, wqe);
  const bool marks = link::needs_mark(*known.sends.cq.record, wqe.opcode, signaled);

  // The requester's checks.
  memory::Reach own_keys = executor.reach(*known.sends.adapter);
  transport::Extents extents;
  transport::Burst burst;
  if (kind.local() || !check_wqe(QpType::rc, parameters, wqe, state.next) ||
      wqe.sges.length > (marks ? link::longest_marked_burst : UINT32_MAX) ||
      wqe.sges.length > known.sends.environment->tuning().burst_bytes ||
      !rc::build_message(qp.connection, wqe, state.next_psn, own_keys, extents, burst) ||
      (kind.fetches && !rc::check_scatter(parameters, wqe, 0, burst.total_length, own_keys,
                                          extents))) [[unlikely]] {
    return false;
  }

  // The link's part. Without its lock, the peer and its CQ may be going.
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
  count_sent(*known.own_traffic, out);
  count_received(*known.peer_traffic, out);
  count_sent(*known.peer_traffic, back);
  count_received(*known.own_traffic, back);

  // The requester's commit, and the completer's.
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

/// Any opcodes, to any model. True once the send queue is empty. The general way takes over after
/// one burst's worth, since it knows when to pause.
template <class Codec>
[[gnu::noinline, gnu::flatten]] bool carry_all(const Codec& codec, queues::LeasedExecutor& executor,
                                               KnownConnection& known) {
  const queues::Environment& environment = *known.sends.environment;
  queues::SendQueue<Codec> sends(codec, known.sends, QpType::rc);
  for (std::uint64_t work = 0; work < environment.tuning().burst_bytes;) {
    transport::SendWqe wqe;
    if (!sends.fetch(known.sends.qp->sending.state.next, wqe)) return true;
    executor.renew_if_crowded();
    if (wqe.malformed ||
        !carry(sends, environment.codec_of(*known.receives.adapter), executor, known, wqe)) {
      return false;
    }
    work += environment.tuning().work_of(wqe.sges.length);
  }
  return false;
}

/// The same for the first WQE, compiled once for each of the two commonest opcodes.
template <class Codec>
bool carry_posted(const Codec& codec, queues::LeasedExecutor& executor, KnownConnection& known) {
  const transport::RequesterState& state = known.sends.qp->sending.state;
  queues::SendQueue<Codec> sends(codec, known.sends, QpType::rc);
  transport::SendWqe wqe;
  if (!sends.fetch(state.next, wqe)) return true;
  if (!wqe.malformed && wqe.sges.count == 1) [[likely]] {
    // NOLINTBEGIN(bugprone-branch-clone)
    if (wqe.opcode == Opcode::write) {
      if (!carry(sends, codec, executor, known, wqe)) return false;
    } else if (wqe.opcode == Opcode::send && known.peer_has_same_codec) {
      if (!carry(sends, codec, executor, known, wqe)) return false;
    }
    // NOLINTEND(bugprone-branch-clone)
  }
  return !codec.is_posted(known.sends.ring, state.next) || carry_all(codec, executor, known);
}

}  // namespace

template <class Codec>
[[gnu::flatten]] void Engine::ring_with(Engine& engine, AdapterState& adapter, QpRecord& qp,
                                        KnownConnection* all) {
  static constexpr Codec codec{};
  KnownConnection& known = all[raw(qp.connection.parameters.number) % adapter::qp_capacity];
  if (!qp.wanted.load(std::memory_order_relaxed)) [[likely]] {
    const Locked locked(qp.sending.lock, engine.site().locker.self, Locked::IfFree{});
    if (locked && still_holds(engine, qp, known)) [[likely]] {
      queues::LeasedExecutor executor(engine);
      if (carry_posted(codec, executor, known)) [[likely]] {
        return;
      }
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
