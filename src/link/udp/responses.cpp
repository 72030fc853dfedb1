#include "link/udp/responses.hpp"

namespace softhca::link {

bool Responses::make_way_for(const Burst& request) {
  if (qp_.udp.response_due.load(std::memory_order_relaxed) == Instant{}) return true;
  if (request.psn >= qp_.receiving.rc.expected_psn) {
    qp_.udp.response.turned_away = true;
    return false;
  }
  // The requester has gone back, and will ask for the rest again.
  qp_.udp.response_due.store({});
  return true;
}

memory::Copied Responses::emit(const Answer& answer) {
  const memory::Copied copied = outbox_.add(udp_route_of(receiver_.adapter, qp_, route_), answer);
  if (copied == memory::Copied::yes) {
    count_sent(qp_.receiving.traffic, route_.from_port, volume_of(answer, route_));
  }
  return copied;
}

bool Responses::send(const Burst& request, const Answer& answer, Instant now) {
  const Answer part = answer.slice(0, std::min(answer.packets, packets_per_part));
  const memory::Copied copied = emit(part);
  if (copied == memory::Copied::bad_source) {
    emit(part.without_data(Answer::Kind::access_error, part.psn));
  }
  // A part that memory was too busy for is sent again.
  const bool again = copied == memory::Copied::busy;
  if (!again && (copied != memory::Copied::yes || part.packets == answer.packets)) return false;
  const std::uint32_t sent = again ? 0 : part.payload.length;
  qp_.udp.response = {.address = RemoteAddress{raw(request.address) + sent},
                      .rkey = request.rkey,
                      .srq = request.srq,
                      .length = request.total_length - sent,
                      .psn = request.psn + (again ? 0 : part.packets),
                      .first = again && part.first};
  qp_.udp.response_due.store(now + pause);
  return true;
}

Instant Responses::resume(Instant now) {
  const Instant due = qp_.udp.response_due.exchange({});
  if (due == Instant{}) return never;
  const adapter::UnsentResponse rest = qp_.udp.response;
  // To the responder it is a repeated request, whose key it checks anew.
  const Burst request{.opcode = Opcode::read,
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
  if (receiver_.receive(request, {}, nullptr, answer) == Outcome::busy) {
    qp_.udp.response_due.store(due);
    return now + pause;
  }
  if (answer.kind == Answer::Kind::none) return never;
  answer.first = rest.first;
  if (send(request, answer, now)) {
    qp_.udp.response.turned_away = rest.turned_away;
    return now + pause;
  }
  if (rest.turned_away && answer.kind == Answer::Kind::read_data) {
    emit(receiver_.responder().ask_to_resend());
  }
  return never;
}

}  // namespace softhca::link
