// SRD requests and their answers. They never leave the fabric.
#include "link/local/local_link.hpp"
#include "transport/srd/requester.hpp"
#include "transport/srd/responder.hpp"
#include "transport/verdict.hpp"

namespace softhca::link {
namespace {

using transport::srd::Flight;

std::uint32_t first_packet(const Burst& burst, const Flight& flight) {
  return static_cast<std::uint32_t>(burst.psn - flight.psn);
}

/// A read is carried out again, and anything else only gets its answer again.
bool is_repeated(const Burst& burst, const Flight& flight) {
  const std::uint32_t first = first_packet(burst, flight);
  return !flight.refusal.is<reasons::None>() || first + burst.packets <= flight.arrived.base ||
         (burst.packets == 1 && flight.arrived.has(first));
}

/// Fills in the answer to a burst that has not been accepted. `refusal` is None for a duplicate.
void answer_without_data(const Burst& burst, const Reason& refusal, Flight& flight,
                         Answer& answer) {
  Answer::Kind kind = Answer::Kind::ack;
  if (refusal.is<reasons::NoReceive>()) {
    kind = Answer::Kind::receiver_not_ready;
  } else if (!refusal.is<reasons::None>()) {
    flight.refusal = refusal;
    kind = transport::responder_verdict(refusal).nak;
  }
  transport::srd::respond(burst, kind, answer);
}

}  // namespace

void LocalLink::send_reliable_datagram(const Burst& burst) {
  const adapter::SharedFabric& shared = environment_.fabric();
  const transport::DatagramTarget to = target();
  const Route route = fabric::resolve(shared, adapter_, {to.address}, to.qp, qp_.sending.last_drop);
  const Volume volume = volume_of(burst, type(), route);
  AdapterState& there = shared.adapters()[route.to_adapter];
  const bool may_be_reply = route.reachable && transport::traits(burst.opcode).consumes_receive;
  DeliveryMark marked;
  if ((may_be_reply && !await_send_cqes(environment_.site().locker, there, raw(to.qp), {})) ||
      !mark(burst, marked)) {
    return postpone();
  }
  if (!lets_pass(burst, route, volume)) return;
  // A packet that was held up may have outlived its request.
  Flight* flight =
      static_cast<transport::srd::Requester&>(requester_).find(burst.message, burst.psn);
  if (!route.reachable || flight == nullptr) {
    report(burst, Outcome::refused, route, volume);
    return;
  }

  Return back{.addressee = qp_.connection.parameters.number,
              .from_adapter = there.index,
              .responder = to.qp,
              .address = {.port = route.to_port,
                          .global = GlobalRoute{adapter_.port(route.from_port).gids[0].gid}}};
  back.route =
      fabric::resolve(shared, there, {back.address}, back.addressee, qp_.sending.last_drop);
  const bool repeated = is_repeated(burst, *flight);
  bool answered = false;
  const Outcome outcome = deliver_to(there, raw(to.qp), [&](Receiver& receiver) {
    Outcome result = repeated ? Outcome::duplicate : Outcome::refused;
    if (!repeated &&
        receiver.admit({type(), route.pkey, true, route.to_port, &adapter_, route.from_port})) {
      result = receiver.receive(burst, origin_of(qp_, route), nullptr, back.answer);
    }
    if (result >= Outcome::busy) return result;
    if (result != Outcome::accepted) {
      answer_without_data(burst, repeated ? flight->refusal : receiver.refusal(), *flight,
                          back.answer);
    } else if (burst.opcode != Opcode::read) {
      flight->arrived.add(first_packet(burst, *flight), burst.packets);
    }
    count_received(receiver.qp.receiving.traffic, route.to_port, volume);
    count_sent(receiver.qp.receiving.traffic, route.to_port, volume_of_answer(back));
    conclude(receiver, result, back.answer.kind);
    report(burst, result, route, volume);
    carry_back(back);
    // Before the receiver's CQ wakes anybody.
    marked.release();
    answered = true;
    return result;
  });
  if (answered || !report(burst, outcome, route, volume)) return;
  // The adapter answers for a QP that it does not have.
  answer_without_data(burst, repeated ? flight->refusal : qp_.sending.last_drop, *flight,
                      back.answer);
  carry_back(back);
}

}  // namespace softhca::link
