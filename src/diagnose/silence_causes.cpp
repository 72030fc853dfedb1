// Why a reliable QP gets no answer.
#include "diagnose/causes.hpp"
#include "fabric/routing.hpp"
#include "link/admission.hpp"

namespace softhca::daemon {
namespace {

using namespace reasons;

/// Bounds a search of all QPs, since thousands may fail at once.
constexpr std::size_t most_searched = 4096;

Lines psn_cause(const Scene& scene, const Qp& qp, const Qp& peer) {
  const Psn sent = qp.record().sending.state.unacknowledged_psn;
  const Psn expected = peer.record().receiving.rc.expected_psn;
  return {say("{} sends from sq_psn {}, and {} expects rq_psn {}",
              {qp.number(), sent, scene.who(peer), expected}),
          say("the peer discards the packets as {}: each side's rq_psn must be the other's sq_psn",
              {sent < expected ? "duplicates" : "out of sequence"})};
}

/// The QP that takes this one for its peer, if this one does not take it.
Lines one_sided_peer_of(const Scene& scene, const Qp& qp) {
  for (adapter::Adapter& adapter : scene.core().adapters()) {
    std::size_t searched = 0;
    for (const auto& [index, core] : adapter.qps) {
      if (++searched > most_searched) break;
      const Qp other(adapter, *core);
      if (other.record().destination != qp.number() || other.number() == qp.record().destination ||
          other.name() == qp.name()) {
        continue;
      }
      return {say("{} is connected to this QP, so dest_qp_num should be {}, not {}",
                  {scene.who(other), hex(raw(other.number())), hex(raw(qp.record().destination))})};
    }
  }
  return {};
}

}  // namespace

Lines way_back_cause(const Scene& scene, const Qp& qp, const Qp& peer) {
  const adapter::QpRecord& theirs = peer.record();
  if (is_dc(qp.type())) return {};
  if (theirs.destination != qp.number()) {
    Lines lines{say("{} has dest_qp_num {}, so its answers miss {}",
                    {scene.who(peer), hex(raw(theirs.destination)), qp.number()})};
    const Lines other = one_sided_peer_of(scene, qp);
    append(lines,
           other.empty() ? Lines{"each side's dest_qp_num must be the other's qp_num"} : other);
    return lines;
  }
  Reason why;
  const adapter::Route back = fabric::resolve(scene.core().fabric(), peer.adapter().state(),
                                              theirs.path(), theirs.destination, why);
  if (back.reachable && back.to_adapter == qp.name().adapter &&
      back.to_port == qp.record().port()) {
    return {};
  }
  Lines lines{say("the packets reach {}, but its own address does not lead back to {} on {}",
                  {scene.who(peer), qp.number(), port_name(qp.adapter(), qp.record().port())})};
  append(lines, address_cause(scene, peer.adapter(), theirs.path().address, why, qp.number()));
  return lines;
}

bool psns_differ(const Qp& sender, const Qp& receiver) {
  return !is_dc(sender.type()) && !receiver.record().has_heard_peer() &&
         receiver.record().receiving.rc.expected_psn !=
             sender.record().sending.state.unacknowledged_psn;
}

bool has_left(const Scene& scene, Qpn number) {
  if (const auto qp = scene.find(number)) {
    const bool dying = scene.core().fabric().processes().may_have_ended(qp->owner());
    return (scene.notes(qp->name()).moved_to_error || dying) && qp->has_received();
  }
  const Scene::Departure* gone = scene.former_qp(number);
  return gone != nullptr && gone->had_received;
}

Lines absence_cause(const Scene& scene, Qpn number) {
  if (const auto qp = scene.find(number)) {
    const PortNumber port = qp->record().port();
    if (scene.core().fabric().processes().may_have_ended(qp->owner())) {
      return {say("{} belonged to {}, which has just ended", {number, scene.who(qp->owner())})};
    }
    return {
        say("the address leads to another adapter than that of {}, which is on {}",
            {scene.who(*qp), port == 0 ? qp->adapter().name() : port_name(qp->adapter(), port)})};
  }
  if (const Scene::Departure* gone = scene.former_qp(number)) {
    const Scene::Program* owner = scene.program(gone->owner);
    const bool died = gone->closed && owner != nullptr && owner->ended;
    return {say("{} belonged to {}, which {} {}", {number, scene.who(gone->owner),
                                                   died           ? "ended"
                                                   : gone->closed ? "closed its device"
                                                                  : "destroyed it",
                                                   scene.ago(gone->when)})};
  }
  Lines lines{say("there is no {} at that address", {number})};
  // The top byte of a swapped number is lost.
  for (adapter::Adapter& adapter : scene.core().adapters()) {
    std::size_t searched = 0;
    for (const auto& [index, core] : adapter.qps) {
      if (++searched > most_searched) break;
      if ((__builtin_bswap32(raw(core->number())) & raw(multicast_qpn)) != raw(number) ||
          is_special(core->type()) || number == Qpn{}) {
        continue;
      }
      lines.push_back(say("it looks like {} byte-swapped", {scene.who(Qp(adapter, *core))}));
      return lines;
    }
  }
  return lines;
}

Lines silence_cause(const Scene& scene, const Qp& qp) {
  const adapter::QpRecord& record = qp.record();
  if (record.sending.route.foreign) {
    const Reason& lost = record.sending.last_drop;
    return lost.is<Injected>() ? injected_cause(scene, lost) : Lines{describe(lost)};
  }
  Reason why;
  const adapter::Route route = fabric::resolve(scene.core().fabric(), qp.adapter().state(),
                                               record.path(), record.destination, why);
  if (!route.reachable && route.to_port == 0) {
    // Another machine counts its QPs alike, so the peer's number may be this QP's own.
    const Qpn target = record.destination != qp.number() ? record.destination : Qpn{};
    const Lines lines = address_cause(scene, qp.adapter(), record.path().address, why, target);
    return lines.empty() ? Lines{describe(why)} : lines;
  }
  const auto peer = scene.peer_of(qp);
  if (!peer || scene.core().fabric().processes().may_have_ended(peer->owner())) {
    Lines lines = absence_cause(scene, record.destination);
    if (!has_left(scene, record.destination)) append(lines, one_sided_peer_of(scene, qp));
    return lines;
  }
  const Reason& dropped = record.sending.last_drop;
  // Another port has the address, and the peer's own does not.
  if (!route.reachable && peer->state() >= QpState::init && !dropped.is<Injected>() &&
      why.is<NoSuchQp>()) {
    return address_cause(scene, qp.adapter(), record.path().address, NoRoute{}, peer->number());
  }
  if (dropped.is<Injected>()) return injected_cause(scene, dropped);
  if (peer->state() < QpState::rtr || peer->state() == QpState::error) {
    Lines lines = refusal_cause(scene, *peer, qp, PeerNotReady{peer->state()}, {});
    if (!peer->has_received()) append(lines, one_sided_peer_of(scene, qp));
    return lines;
  }
  if (link::is_not_admitted(dropped) && !dropped.is<WrongSender>()) {
    return refusal_cause(scene, *peer, qp, dropped, {});
  }
  if (peer->name() == qp.name()) {
    if (Lines lines = one_sided_peer_of(scene, qp); !lines.empty()) return lines;
  }
  if (Lines lines = way_back_cause(scene, qp, *peer); !lines.empty()) return lines;
  if (psns_differ(qp, *peer)) return psn_cause(scene, qp, *peer);
  if (const auto early = dropped.as<PeerNotReady>(); early && !peer->has_received()) {
    return {say("{} was still in {} when the last packet came", {scene.who(*peer), early->state})};
  }
  Lines lines{say("the cause is not known: {} is ready now, and the addresses lead there and back",
                  {scene.who(*peer)})};
  if (!dropped.is<None>())
    lines.push_back("the last packet that was dropped: " + describe(dropped));
  return lines;
}

}  // namespace softhca::daemon
