#include "engine/wire_responses.hpp"

#include "engine/counting.hpp"

namespace softhca::engine {

using transport::Answer;

bool Responses::make_way_for(const transport::Burst& request) {
  if (qp_.abroad.response_due.load(std::memory_order_relaxed) == Instant{}) [[likely]] {
    return true;
  }
  if (request.psn >= qp_.receiving.state.expected_psn) {
    qp_.abroad.response.turned_away = true;
    return false;
  }
  // The requester has gone back, and will ask for the rest again.
  qp_.abroad.response_due.store({});
  return true;
}

bool Responses::send(const transport::Burst& request, const Answer& answer, Instant now) {
  const bool cut = answer.packets > packets_per_part;
  Answer part = cut ? answer.slice(0, packets_per_part) : answer;
  const memory::Copied copied = outbox_.add(course(), part);
  if (copied == memory::Copied::bad_source) {
    part.kind = Answer::Kind::access_error;
    part.packets = 1;
    part.payload = {};
    outbox_.add(course(), part);
  }
  count_sent(qp_.receiving.traffic, route_.from_port, volume_of(part, route_));
  if (!cut || copied != memory::Copied::yes) return false;
  qp_.abroad.response = {.address = RemoteAddress{raw(request.address) + part.payload.length},
                         .rkey = request.rkey,
                         .srq = request.srq,
                         .length = request.total_length - part.payload.length,
                         .psn = request.psn + part.packets};
  qp_.abroad.response_due.store(now + pause);
  return true;
}

Instant Responses::resume(transport::Responder& responder, Instant now) {
  if (qp_.abroad.response_due.exchange({}) == Instant{}) return never;
  const adapter::UnsentResponse rest = qp_.abroad.response;
  // To the responder it is a repeated request, whose key it checks anew.
  const transport::Burst request{.opcode = Opcode::read,
                                 .first = true,
                                 .last = true,
                                 .psn = rest.psn,
                                 .packets = 1,
                                 .mtu = qp_.connection.parameters.mtu,
                                 .address = rest.address,
                                 .rkey = rest.rkey,
                                 .total_length = rest.length,
                                 .srq = rest.srq};
  Answer answer;
  responder.receive(request, {}, answer);
  if (answer.kind == Answer::Kind::none) return never;
  answer.first = false;
  if (send(request, answer, now)) {
    qp_.abroad.response.turned_away = rest.turned_away;
    return now + pause;
  }
  if (rest.turned_away && answer.kind == Answer::Kind::read_data) {
    qp_.receiving.state.nak_sent = true;
    answer.kind = Answer::Kind::sequence_error;
    answer.psn = qp_.receiving.state.expected_psn;
    answer.packets = 1;
    answer.payload = {};
    send(request, answer, now);
  }
  return never;
}

}  // namespace softhca::engine
