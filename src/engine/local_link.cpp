#include "engine/local_link.hpp"

#include "engine/express.hpp"
#include "engine/strict.hpp"

namespace softhca::engine {
namespace {

using transport::Answer;

bool serves(QpType receiver, QpType sender) {
  return receiver == (sender == QpType::xrc_initiator ? QpType::xrc_target : sender);
}

/// Whether a packet from `sender` through `port` has come by `path`.
bool came_by(const Path& path, PortNumber port, Lid sender) {
  return path.address.port == port && (path.address.lid == sender || path.address.lid == Lid{});
}

/// Applies the port check and the MigReq bit to a packet that reaches `qp`.
bool admits(QpRecord& qp, const adapter::Route& route, bool migrated) {
  if (route.to_port == qp.port() && qp.connection.migrated()) [[likely]] {
    return true;
  }
  // The peer may not know yet that this side has migrated.
  if (route.to_port != qp.port() && route.to_port != qp.alternate_path().address.port) return false;
  return qp.connection.hear(migrated, came_by(qp.alternate_path(), route.to_port, route.from_lid));
}

}  // namespace

const adapter::Route& LocalLink::refresh(Route& route, AdapterState& adapter, const QpRecord& qp) {
  const adapter::SharedFabric& shared = engine_.site().fabric;
  const std::uint32_t stamp =
      shared.state().topology.load(std::memory_order_acquire) * 2 + qp.connection.paths().path;
  if (route.stamp != stamp) [[unlikely]] {
    route = fabric::resolve(shared, adapter, qp.path(), qp.destination, qp_.sending.last_drop);
    if (route.reachable) route.stamp = stamp;
  }
  return route;
}

bool LocalLink::has_died(const QpRecord& peer) const {
  if (!executor_.commons.processes.may_have_ended(peer.owner) || peer.owner == ProcessId::none)
      [[likely]] {
    return false;
  }
  const memory::Space* space = executor_.spaces.find(peer.owner);
  return space == nullptr || space->process_gone();
}

transport::Outcome LocalLink::drop(const Reason& reason) {
  qp_.sending.last_drop = reason;
  // On Ethernet the route depends on where the peer is.
  qp_.sending.route.forget();
  return Outcome::refused;
}

transport::Outcome LocalLink::refuse_at(QpRecord& peer, const Reason& reason) {
  peer.receiving.records.last_refusal = reason;
  return Outcome::refused;
}

/// What follows an arrival, while the peer is still locked.
void LocalLink::conclude(AdapterState& there, QpRecord& peer, Receiver& receiver, Outcome outcome,
                         Answer::Kind nak) {
  if (outcome == Outcome::refused) [[unlikely]] {
    const Reason& reason = peer.receiving.records.last_refusal;
    drop(reason);
    engine_.report_drop(adapter_, qp_, name_of(there, peer), reason);
    if (nak == Answer::Kind::receiver_not_ready) {
      qp_.sending.state.unkindness.receive_was_late = is_late_with_receives(there, peer);
    }
    count_refusal(there.port(peer.port()), peer.connection.parameters.type, reason, nak);
  } else if (outcome == Outcome::duplicate) [[unlikely]] {
    there.port(peer.port()).count(adapter::Count::rq_duplicate);
    if (const auto& state = peer.receiving.state; state.message_count == 0 && state.received == 0) {
      // It repeats nothing: the two ends started at different PSNs.
      engine_.report_sparingly({.kind = Incident::Kind::dropped,
                                .qp = name_of(adapter_, qp_),
                                .reason = reasons::OutOfSequence{qp_.sending.state.next_psn.value(),
                                                                 state.expected_psn.value()},
                                .recipient = name_of(there, peer)});
    }
  }
  const transport::EventSet events = peer.connection.events.load(std::memory_order_relaxed);
  if (events != 0) [[unlikely]] {
    if ((events & transport::flush_owed) != 0) receiver.responder.flush();
    engine_.delegate(there, peer);
  }
}

bool LocalLink::report(const transport::Burst& burst, Outcome outcome, const Route& route,
                       Volume volume) {
  if (tap_ != nullptr && !tap_->note(outcome)) [[unlikely]] {
    return outcome != Outcome::busy;
  }
  if (outcome == Outcome::busy) [[unlikely]] {
    requester_.postpone();
    return false;
  }
  if (outcome == Outcome::bad_source) [[unlikely]] {
    requester_.fail_unsent(
        reasons::MemoryUnreachable{KeyUse::request, burst.payload.extents->address});
    // If earlier requests are still out, the failure must wait for them.
    requester_.postpone();
    return false;
  }
  adapter::PortRecord& port = adapter_.port(route.from_port);
  if (route.reachable || port.up) [[likely]] {
    count_sent(qp_.sending.traffic, route.from_port, volume);
  } else {
    port.count(adapter::Count::transmit_discards);
  }
  if ((std::exchange(missed_, false) || !route.reachable) && route.to_port != 0) [[unlikely]] {
    auto& counts = engine_.site().fabric.adapters()[route.to_adapter].port(route.to_port).counts;
    counts[raw(adapter::Count::stray_packets)] += volume.packets;
    counts[raw(adapter::Count::stray_bytes)] += volume.bytes;
  }
  requester_.sent(burst);
  return true;
}

transport::Outcome LocalLink::arrive(const transport::Burst& burst, const Route& route,
                                     const Route& back, QpRecord& peer, Receiver& receiver,
                                     Answer& answer) const {
  const QpType peer_type = peer.connection.parameters.type;
  const QpState peer_state = peer.connection.state.load();
  if (peer_state < QpState::rtr) return refuse_at(peer, reasons::PeerNotReady{peer_state});
  if (!serves(peer_type, type()))
    return refuse_at(peer, reasons::ServiceMismatch{type(), peer_type});
  if (!fabric::partitions_match(route.pkey, back.pkey)) {
    return refuse_at(peer, reasons::PkeyMismatch{route.pkey, back.pkey});
  }
  transport::Origin origin = origin_of(qp_, route, qp_.path().address);
  origin.pkey_index = peer.path().pkey_index;
  return receiver.responder.receive(burst, origin, answer);
}

/// The peer has accepted a burst: if its answer comes straight back, the pair may go express.
void LocalLink::prove(QpRecord& peer) {
  Route& route = qp_.sending.route;
  Route& back = peer.receiving.route;
  if (route.pairing != 0 && route.pairing == back.pairing) return;
  if (is_tapped(engine_.site().fabric, fabric::traffic_taps)) return;
  if (suits_express(qp_, peer) && back.topology() == route.topology() &&
      back.to_adapter == adapter_.index && back.to_port == route.from_port &&
      back.from_port == route.to_port) {
    route.pairing = back.pairing = ++engine_.site().fabric.state().last_pairing;
  }
}

void LocalLink::carry_connected(const transport::Burst& burst, std::uint32_t max_packets) {
  const Route& route = refresh(qp_.sending.route, adapter_, qp_);
  const Volume volume = volume_of(burst, type(), route);
  if (tap_ != nullptr && !tap_->lets_pass(burst, route, volume)) return;
  if (!route.reachable) [[unlikely]] {
    engine_.report_drop(adapter_, qp_, {}, qp_.sending.last_drop);
    report(burst, Outcome::refused, route, volume);
    return;
  }

  AdapterState& there = engine_.site().fabric.adapters()[route.to_adapter];
  Receiver receiver(engine_, executor_, there, there.qp(raw(qp_.destination)));
  Answer answer;
  Route back;
  Qpn addressee{};
  bool cut_short = false;
  const Outcome outcome =
      with_responder(there, raw(qp_.destination), receiver, [&](QpRecord& peer) {
        Outcome result{};
        if (peer.port() == 0 || admits(peer, route, burst.migrated)) [[likely]] {
          back = refresh(peer.receiving.route, there, peer);
          result = arrive(burst, route, back, peer, receiver, answer);
        } else {
          result = refuse_at(peer, reasons::PeerOnOtherPort{route.to_port, peer.port()});
        }
        if (result < Outcome::busy) count_received(peer.receiving.traffic, route.to_port, volume);
        if (answer.kind != Answer::Kind::none) {
          cut_short = answer.packets > max_packets;
          if (cut_short) answer = answer.slice(0, max_packets);
          count_sent(peer.receiving.traffic, back.from_port, volume_of(answer, back));
          addressee = peer.destination;
          if (tap_ != nullptr) tap_->note_responder(there, peer);
          if (result == Outcome::accepted) prove(peer);
        }
        // Asking for the rest of a long read is this link's doing, and no duplicate.
        if (result == Outcome::duplicate && burst.opcode == Opcode::read &&
            !qp_.sending.state.recovering) {
          result = Outcome::accepted;
        }
        conclude(there, peer, receiver, result, answer.kind);
        return result;
      });
  if (!report(burst, outcome, route, volume) || answer.kind == Answer::Kind::none) return;
  if (tap_ != nullptr) return tap_->carry_back(answer, back, addressee, cut_short);
  hear(answer, back, addressee);
  if (cut_short) requester_.resume_read();
}

/// An answer goes where the responder's own path says, which a mistake can make somewhere else.
void LocalLink::hear(const Answer& answer, const Route& back, Qpn addressee) {
  if (!back.reachable) return;
  if (back.to_adapter != adapter_.index || addressee != qp_.connection.parameters.number ||
      !admits(qp_, back, answer.migrated)) [[unlikely]] {
    drop(reasons::AnswerMisdirected{addressee});
    engine_.report_drop(adapter_, qp_, {}, qp_.sending.last_drop);
    return;
  }
  count_received(qp_.sending.traffic, back.to_port, volume_of(answer, back));
  if (answer.kind == Answer::Kind::receiver_not_ready) [[unlikely]] {
    adapter_.port(back.to_port).count(adapter::Count::sq_rnr);
  } else if (answer.kind == Answer::Kind::sequence_error) [[unlikely]] {
    adapter_.port(back.to_port).count(adapter::Count::sq_out_of_sequence);
  }
  requester_.receive(answer);
}

}  // namespace softhca::engine
