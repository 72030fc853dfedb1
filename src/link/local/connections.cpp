// Requests and their answers between connected QPs of one fabric.
#include "fabric/faults/table.hpp"
#include "link/local/local_link.hpp"
#include "queues/send_queue.hpp"

namespace softhca::link {

void LocalLink::send_on_connection(const Burst& burst) {
  const Route& route =
      refresh(qp_.sending.route, environment_, adapter_, qp_, qp_.sending.last_drop);
  const Volume volume = volume_of(burst, type(), route);
  AdapterState& there = environment_.fabric().adapters()[route.to_adapter];
  const std::uint32_t identity = raw(qp_.destination);
  const bool may_be_reply = route.reachable && transport::traits(burst.opcode).consumes_receive;
  DeliveryMark marked;
  if ((may_be_reply && !await_send_cqes(environment_.site().locker, there, identity, burst.srq)) ||
      !mark(burst, marked)) {
    return postpone();
  }
  if (!lets_pass(burst, route, volume)) return;
  if (!route.reachable) {
    if (route.foreign && is_dc(type())) qp_.sending.last_drop = reasons::DcLeavesFabric{};
    queues::report_drop(environment_, adapter_, qp_, {}, qp_.sending.last_drop);
    report(burst, Outcome::refused, route, volume);
    return;
  }
  const Outcome outcome = deliver_to(there, identity, [&](Receiver& receiver) {
    exchange(burst, route, volume, receiver);
    // Before the receiver's CQ wakes anybody.
    marked.release();
    return Outcome::accepted;
  });
  if (outcome != Outcome::accepted) report(burst, outcome, route, volume);
}

void LocalLink::exchange(const Burst& burst, const Route& route, Volume volume,
                         Receiver& receiver) {
  QpRecord& peer = receiver.qp;
  const bool dc = is_dc(type());
  Return back;
  Answer& answer = back.answer;
  Outcome outcome = Outcome::refused;
  if (receiver.admit(
          {type(), route.pkey, burst.migrated, route.to_port, &adapter_, route.from_port})) {
    outcome = dc ? receive_at_dc_target(burst, route, receiver, answer)
                 : receiver.receive(burst, origin_of(qp_, route), nullptr, answer);
  }
  if (outcome < Outcome::busy) count_received(peer.receiving.traffic, route.to_port, volume);
  if (dc && outcome < Outcome::busy) count_for_switches(adapter_, route, volume);
  if (answer.kind != Answer::Kind::none) {
    answer.cut_short = false;
    if (answer.packets > max_packets_) {
      answer = answer.slice(0, max_packets_);
      answer.cut_short = true;
    }
    if (dc) {
      address_to_initiator(route, receiver, back);
      count_for_switches(receiver.adapter, back.route, volume_of(answer, back.route));
    } else {
      back.route = refresh(peer.receiving.route, environment_, receiver.adapter, peer,
                           qp_.sending.last_drop);
      back.addressee = peer.destination;
      back.address = peer.path().address;
    }
    back.from_adapter = receiver.adapter.index;
    back.responder = peer.connection.parameters.number;
    count_sent(peer.receiving.traffic, back.route.from_port, volume_of(answer, back.route));
  }
  // Asking for the rest of a long read is this link's doing, and no duplicate.
  if (outcome == Outcome::duplicate && burst.opcode == Opcode::read && !qp_.sending.rc.recovering) {
    outcome = Outcome::accepted;
  }
  conclude(receiver, outcome, answer.kind);
  if (report(burst, outcome, route, volume) && answer.kind != Answer::Kind::none &&
      carry_back(back) && answer.kind <= Answer::Kind::atomic_data) {
    pair_with(peer);
  }
}

bool LocalLink::hear(const Return& back) {
  const Route& route = back.route;
  if (!route.reachable || qp_.connection.state.load() == QpState::error) return false;
  adapter::SharedFabric& shared = environment_.fabric();
  const Source source{type() == QpType::xrc_initiator ? QpType::xrc_target
                      : is_dc(type())                 ? QpType::dc_target
                                                      : type(),
                      route.pkey,
                      back.answer.migrated,
                      route.to_port,
                      &shared.adapters()[back.from_adapter],
                      route.from_port};
  if (route.to_adapter != adapter_.index || back.addressee != qp_.connection.parameters.number ||
      !admit(shared, adapter_, qp_, source)) {
    drop({}, reasons::AnswerMisdirected{back.addressee});
    return false;
  }
  count_received(qp_.sending.traffic, route.to_port, volume_of_answer(back));
  queues::count_nak(adapter_.port(route.to_port), back.answer.kind);
  requester_.receive(back.answer);
  return true;
}

/// Each has admitted the other's packet. That holds until either QP or the fabric changes.
void LocalLink::pair_with(QpRecord& peer) {
  Route& route = qp_.sending.route;
  Route& back = peer.receiving.route;
  if ((route.pairing == 0 || route.pairing != back.pairing) && type() == QpType::rc &&
      !qp_.connection.parameters.strict && qp_.connection.migrated() &&
      peer.connection.migrated() && route.stamp != 0 && back.topology() == route.topology() &&
      !is_tapped(environment_.fabric(), fabric::traffic_taps)) {
    route.pairing = back.pairing = ++environment_.fabric().state().last_pairing;
  }
}

}  // namespace softhca::link
