#include "engine/fast_path.hpp"

#include "engine/datagram_path.hpp"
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

/// With the peer's receiving lock.
bool has_same_peer(const KnownConnection& known) {
  const QpRecord& peer = *known.receives.qp;
  return peer.receiving.route.pairing == known.pairing && peer.identity.load() != 0 &&
         !known.peer_life->may_have_ended();
}

bool is_one_packet(const transport::SendWqe& wqe, std::uint32_t mtu) {
  return !wqe.malformed && wqe.sges.count == 1 && wqe.sges.length - 1 < mtu;
}

/// The requester's checks. `extents` gets the WQE's own memory.
bool check_request(const QpRecord& qp, const transport::SendWqe& wqe, memory::Reach& own_keys,
                   transport::Extents& extents, transport::Burst& burst) {
  namespace rc = transport::rc;
  const transport::Parameters& parameters = qp.connection.parameters;
  const bool fetches = transport::traits(wqe.opcode).fetches;
  return check_wqe(QpType::rc, parameters, wqe, qp.sending.state.next) &&
         rc::build_message(qp.connection, wqe, qp.sending.state.next_psn, own_keys, extents,
                           burst) &&
         (!fetches || rc::check_scatter(parameters, wqe, 0, burst.total_length, own_keys, extents));
}

/// The link's part, up to the peer's lock. Without that lock, the peer and its CQ may be going.
bool approach(const Locker& locker, const KnownConnection& known, bool consumes_receive, bool marks,
              link::DeliveryMark& mark) {
  const QpRecord& peer = *known.receives.qp;
  return peer.identity.load() != 0 && !peer.wanted.load(std::memory_order_relaxed) &&
         (!consumes_receive || link::await_send_cqes(locker, peer, *known.receives.cq.record)) &&
         (!marks || mark.take(locker, *known.sends.cq.record));
}

/// The requester's commit: the message has left, and has had its answer.
void note_answered(KnownConnection& known, const transport::Burst& burst,
                   const transport::Answer& answer, std::uint32_t span, bool fetches) {
  const queues::Volume out = queues::volume_of(burst, QpType::rc, known.sends.qp->sending.route);
  const queues::Volume back = queues::volume_of(answer, known.receives.qp->receiving.route);
  adapter::Traffic& near = *known.own_traffic;
  adapter::Traffic& far = *known.peer_traffic;
  count_sent(near, out);
  count_received(far, out);
  count_sent(far, back);
  count_received(near, back);
  transport::RequesterState& state = known.sends.qp->sending.state;
  state.sent_whole(span, fetches ? answer.packets : burst.packets);
  state.unacknowledged_psn = state.unsent_psn;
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
  if (Shape::one_packet && !is_one_packet(wqe, parameters.mtu)) [[unlikely]] {
    return false;
  }
  if (!Shape::one_packet && (kind.local() || length > tuning.burst_bytes)) return false;
  // The compiler loses sight of this in the codec's loops, and again at each atomic access.
  wqe.opcode = shape.opcode;

  memory::Reach own_keys = executor.reach(*known.sends.adapter);
  transport::Extents extents;
  transport::Burst burst;
  if (!check_request(qp, wqe, own_keys, extents, burst)) [[unlikely]] {
    return false;
  }
  if (Shape::one_packet) burst.packets = 1;

  const bool signaled = is_signaled(parameters, wqe);
  const bool marks = link::needs_mark(*known.sends.cq.record, shape.opcode, signaled);
  if (!Shape::one_packet && marks && length > link::longest_marked_burst) return false;
  link::DeliveryMark mark;
  if (!approach(locker, known, kind.consumes_receive, marks, mark)) [[unlikely]] {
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
                         rc::place_response(wqe, answer, extents)))) [[unlikely]] {
    return false;
  }
  note_answered(known, burst, answer, wqe.span, kind.fetches);
  work += Shape::one_packet ? tuning.least_work() : tuning.work_of(length);
  if (Shape::one_packet && !kind.sends && memory::CopyBatch::suits(plan.memory[0])) {
    known.stream.costly = true;
  }

  // The completer's commit.
  queues::SendQueue<Codec> sends(codec_of_type<Codec>, known.sends, QpType::rc);
  const Psn end = state.unsent_psn;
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

/// Nothing that these commit has a bearing on the checks of the next, so all are checked first.
[[gnu::flatten]] std::uint32_t Batch::carry(queues::LeasedExecutor& executor,
                                            KnownConnection& known) {
  QpRecord& qp = *known.sends.qp;
  QpRecord& peer = *known.receives.qp;
  const transport::Parameters& parameters = qp.connection.parameters;
  transport::RequesterState& state = qp.sending.state;
  const adapter::Codec& codec = known.sends.environment->codec_of(*known.sends.adapter);
  const adapter::RingView& ring = known.sends.ring;
  const Locker& locker = executor.executor.locker;

  const std::optional<Opcode> opcode = codec.posted_opcode(ring, state.next);
  const bool reads = opcode == Opcode::read;
  if (!reads && opcode != Opcode::write) return 0;
  codec.read_send(ring, state.next, *opcode, QpType::rc, wqe_);
  link::DeliveryMark mark;
  if (codec.posted_opcode(ring, state.next + wqe_.span) != opcode ||
      !copies_.start(executor.executor,
                     reads ? memory::Direction::read : memory::Direction::write) ||
      !approach(locker, known, false, link::needs_mark(*known.sends.cq.record, *opcode, true),
                mark)) {
    return 0;
  }
  const Locked locked(peer.receiving.lock, locker.self, Locked::IfFree{});
  if (!locked || !has_same_peer(known) || peer.connection.parameters.mtu != parameters.mtu)
    return 0;

  queues::ReceiveQueue<> receives(known.sends.environment->codec_of(*known.receives.adapter),
                                  known.receives, executor.lease, plain_rc);
  memory::Reach own_keys = executor.reach(*known.sends.adapter);
  memory::Reach peer_keys = executor.reach(*known.receives.adapter);
  transport::rc::Responder responder =
      link::responder_of(plain_rc, *known.receives.adapter, peer, peer_keys);
  std::uint32_t index = state.next;
  for (Checked& next : checked_) {
    if (!is_one_packet(wqe_, parameters.mtu) ||
        !check_request(qp, wqe_, own_keys, extents_, next.burst) ||
        !responder.check(receives, next.burst, plan_) ||
        !copies_.add(extents_[0], plan_.memory[0])) {
      break;
    }
    next.cqe = cqe_of(wqe_, index, Status::success);
    next.span = wqe_.span;
    next.signaled = is_signaled(parameters, wqe_);
    index += wqe_.span;
    if (codec.posted_opcode(ring, index) != opcode) break;
    codec.read_send(ring, index, *opcode, QpType::rc, wqe_);
  }

  const std::span copied = std::span(checked_).first(copies_.run());
  for (const Checked& one : copied) {
    transport::Burst placed = one.burst;
    placed.psn = state.next_psn;
    placed.payload = {};
    transport::Answer answer;
    // With no bytes left to copy, it cannot refuse.
    static_cast<void>(responder.commit(receives, placed, known.origin, plan_, answer));
    note_answered(known, one.burst, answer, one.span, reads);
  }
  queues::SendQueue<> sends(codec, known.sends, QpType::rc);
  for (const Checked& one : copied) {
    if (one.signaled && !sends.push(one.cqe)) {
      state.postpone();
      break;
    }
    state.retire_oldest(one.span, state.oldest_psn + 1);
  }
  sends.release(state.oldest);
  return static_cast<std::uint32_t>(copied.size());
}

template <class Codec>
[[gnu::flatten]] void Engine::ring_with(Engine& engine, AdapterState& adapter, QpRecord& qp,
                                        KnownConnection* all) {
  KnownConnection& known = all[raw(qp.connection.parameters.number) % adapter::qp_capacity];
  if (!qp.wanted.load(std::memory_order_relaxed)) [[likely]] {
    const Locked locked(qp.sending.lock, engine.site().locker.self, Locked::IfFree{});
    if constexpr (Codec::fast_type == QpType::srd) {
      if (locked && carry_datagrams(codec_of_type<Codec>, engine, adapter, qp, known)) return;
    } else if (locked && known.holds(engine, qp) &&
               (known.stream.costly ? engine.ring_stream(known, carry_posted<Codec>)
                                    : carry_posted<Codec>(engine, known))) [[likely]] {
      return;
    }
  }
  ring_in_general(engine, adapter, qp, Codec::fast_type == QpType::rc ? &known : nullptr);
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
