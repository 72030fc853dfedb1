// The fast path of SRD: its own checks and commits, compiled for a model's codec and for the QP
// that was sent to last. As in fast_path.hpp, a WQE that fails a check is left to the general way.
#pragma once

#include "engine/fast_path.hpp"
#include "link/reply_order.hpp"
#include "queues/counting.hpp"
#include "queues/receive_queue.hpp"
#include "queues/send_queue.hpp"
#include "transport/srd/requester.hpp"
#include "transport/srd/responder.hpp"

namespace softhca::engine {

/// Makes `known` hold for the QP's own queues. False if the QP has to go the general way.
bool learn_sender(const queues::Environment& environment, adapter::AdapterState& adapter,
                  adapter::QpRecord& qp, KnownConnection& known);
/// The same for the QP that a datagram is for, once that has admitted the sender.
bool learn_target(queues::LeasedExecutor& executor, const transport::DatagramTarget& target,
                  KnownConnection& known);

inline bool is_known_target(const KnownConnection& known, const transport::DatagramTarget& target) {
  return known.peer_pairing != 0 && known.receives.qp->identity.load() == raw(target.qp) &&
         target.address.global->destination ==
             adapter::closed_network_gid(known.receives.adapter->index);
}

/// The next WQE, from its checks to its CQE. `Code` is an Opcode or a constant one. False if the
/// general way has to go on. `work` grows by the WQE's share of a turn.
template <class Codec, class Code>
[[gnu::noinline, gnu::flatten, gnu::hot]] bool carry_datagram(const Codec& codec, Code opcode,
                                                              queues::LeasedExecutor& executor,
                                                              KnownConnection& known,
                                                              std::uint64_t& work) {
  namespace srd = transport::srd;
  constexpr transport::Mode mode{QpType::srd, false};
  adapter::QpRecord& qp = *known.sends.qp;
  const transport::Parameters& parameters = qp.connection.parameters;
  transport::RequesterState& state = qp.sending.state;
  const transport::OpcodeTraits& kind = transport::traits(opcode);
  const Locker& locker = executor.executor.locker;
  const queues::Tuning& tuning = known.sends.environment->tuning();

  // The requester's checks.
  transport::SendWqe wqe;
  codec.read_send(known.sends.ring, state.next, opcode, QpType::srd, wqe);
  queues::look_up_address(known.sends, wqe);
  wqe.opcode = opcode;
  const std::uint64_t length = wqe.sges.length;
  if (!check_wqe(QpType::srd, parameters, wqe, state.next) ||
      (!kind.sends && length > tuning.burst_bytes) ||
      (!is_known_target(known, wqe.target.datagram) &&
       !learn_target(executor, wqe.target.datagram, known))) [[unlikely]] {
    return false;
  }
  memory::Reach own_keys = executor.reach(*known.sends.adapter);
  const std::uint32_t packets = srd::packets_of(parameters, wqe);
  transport::Extents extents;
  transport::Burst burst;
  burst.message = state.next;
  if (!srd::build_burst(qp.connection, wqe, state.next_psn, 0, packets, own_keys, extents, burst))
      [[unlikely]] {
    return false;
  }

  // The link's part. Without its lock, the peer and its CQ may be going.
  adapter::AdapterState& there = *known.receives.adapter;
  adapter::QpRecord& peer = *known.receives.qp;
  link::DeliveryMark mark;
  if (peer.wanted.load(std::memory_order_relaxed) ||
      (kind.consumes_receive && !link::await_send_cqes(locker, peer, *known.receives.cq.record)) ||
      (kind.consumes_receive && link::needs_mark(*known.sends.cq.record, opcode, true) &&
       !mark.take(locker, *known.sends.cq.record))) [[unlikely]] {
    return false;
  }
  const Locked locked(peer.receiving.lock, locker.self, Locked::IfFree{});
  if (!locked || peer.receiving.route.pairing != known.peer_pairing || peer.identity.load() == 0 ||
      known.peer_life->may_have_ended()) [[unlikely]] {
    known.peer_pairing = 0;
    return false;
  }

  // The responder's checks and commit. A response that cannot be placed is asked for again.
  queues::ReceiveQueue<Codec> receives(codec, known.receives, executor.lease, mode);
  memory::Reach peer_keys = executor.reach(there);
  transport::Origin origin = known.origin;
  origin.lid = there.peers.name_of(peer.connection.parameters.domain, origin.adapter);
  transport::Plan plan;
  transport::Answer answer;
  if (!srd::check(mode, peer.connection, receives, peer_keys, burst, origin, plan) ||
      !srd::commit(mode, peer.connection, peer.receiving.state, receives, peer_keys, burst, origin,
                   plan, answer) ||
      (kind.fetches && !transport::rc::place_response(wqe, answer, extents))) [[unlikely]] {
    return false;
  }
  there.annex_of(peer).served.count(opcode, burst.total_length);
  const queues::Volume out = queues::volume_of(burst, QpType::srd, qp.sending.route);
  const queues::Volume back = queues::srd_volume_of(answer, qp.sending.route);
  queues::count_sent(*known.own_traffic, out);
  queues::count_received(*known.peer_traffic, out);
  queues::count_sent(*known.peer_traffic, back);
  queues::count_received(*known.own_traffic, back);
  work += kind.sends ? tuning.least_work() : tuning.work_of(length);

  // The completer's commit.
  const std::uint32_t index = state.next;
  state.pass(wqe.span, packets);
  if (queues::SendQueue<Codec>(codec, known.sends, QpType::srd)
          .push(cqe_of(wqe, index, Status::success))) [[likely]] {
    return true;
  }
  srd::keep_done(adapter::flights_of(qp.send_ring, known.sends.ring).front(), wqe, index);
  known.sends.adapter->annex_of(qp).srd.flights = 1;
  state.postpone();
  return false;
}

/// For the holder of the QP's sending lock. True once the send queue is empty.
template <class Codec>
bool carry_datagrams(const Codec& codec, const queues::Environment& environment,
                     adapter::AdapterState& adapter, adapter::QpRecord& qp,
                     KnownConnection& known) {
  const transport::RequesterState& state = qp.sending.state;
  const bool holds = known.pairing != 0 && known.pairing == qp.sending.route.pairing &&
                     known.topology == environment.topology();
  if (!state.idle() || qp.connection.state.load() != QpState::rts ||
      (!holds && !learn_sender(environment, adapter, qp, known))) [[unlikely]] {
    return false;
  }
  queues::LeasedExecutor executor(environment);
  std::uint64_t work = 0;
  while (const std::optional<Opcode> opcode = codec.posted_opcode(known.sends.ring, state.next)) {
    if (work != 0) {
      if (work >= environment.tuning().burst_bytes) return false;
      executor.renew_if_crowded();
    }
    constexpr std::integral_constant<Opcode, Opcode::send> send;
    if (*opcode == Opcode::send ? !carry_datagram(codec, send, executor, known, work)
                                : *opcode == adapter::unknown_opcode ||
                                      !carry_datagram(codec, *opcode, executor, known, work)) {
      return false;
    }
  }
  return true;
}

}  // namespace softhca::engine
