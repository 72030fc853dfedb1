// From checked bursts to the responder or the completer of their QP.
#include "link/reply_order.hpp"
#include "link/udp/inbox.hpp"
#include "link/udp/responses.hpp"
#include "queues/send_queue.hpp"

namespace softhca::link {
namespace {

using adapter::Count;

/// The QP type that sends such packets.
QpType sender_of(const wire::Packet& packet) {
  switch (packet.service) {
    case wire::Service::rc: return QpType::rc;
    case wire::Service::uc: return QpType::uc;
    case wire::Service::ud: return QpType::ud;
    default:
      return wire::is_response(packet.operation) ? QpType::xrc_target : QpType::xrc_initiator;
  }
}

Burst burst_of(const Arrival& arrival, const memory::Extent& payload, std::uint32_t mtu) {
  Burst burst = transport::burst_of(arrival.head, payload, mtu);
  if (arrival.packets == 1) return burst;
  const Burst tail = transport::burst_of(arrival.tail, payload, mtu);
  burst.opcode = tail.opcode;
  burst.last = tail.last;
  burst.solicited = tail.solicited;
  burst.immediate = tail.immediate;
  burst.wants_ack = arrival.wants_ack;
  burst.packets = arrival.packets;
  burst.mtu = arrival.head.payload_size;
  return burst;
}

Answer answer_of(const Arrival& arrival, const memory::Extent& payload, std::uint32_t mtu) {
  Answer answer = transport::answer_of(arrival.head, payload, mtu);
  if (arrival.packets == 1) return answer;
  answer.last = arrival.tail.operation == wire::Operation::read_response_last;
  answer.packets = arrival.packets;
  answer.mtu = arrival.head.payload_size;
  return answer;
}

memory::Extent payload_of(const Arrival& arrival) {
  return memory::extent_of(arrival.payload.data(), arrival.payload.size());
}

/// What `admit` has refused.
Count counter_for(const Reason& reason) {
  if (reason.is<reasons::PkeyMismatch>()) return Count::bad_pkey;
  return reason.is<reasons::WrongSender>() ? Count::network_wrong_address : Count::network_no_qp;
}

}  // namespace

Inbox::Addressee Inbox::find_addressee(Qpn number) const {
  if (raw(number) == raw(QpType::smi)) return {};
  if (raw(number) == raw(QpType::gsi)) {
    const Addressee gsi{entrance_.adapter, entrance_.port,
                        entrance_.adapter->identity_of(number, entrance_.port)};
    return gsi.lives() ? gsi : Addressee{};
  }
  AdapterState* adapter = endpoint_.environment().fabric().adapter_of(number);
  // Even reading the record of a QP that does not exist would take a page of memory.
  if (adapter == nullptr || !adapter->has_qp_record(adapter->index_of_qp(raw(number)))) return {};
  const QpRecord& qp = adapter->qp(raw(number));
  const bool reachable = qp.identity.load() == raw(number) && qp.port() != 0 &&
                         !is_special(qp.connection.parameters.type);
  return reachable ? Addressee{adapter, qp.port(), raw(number)} : Addressee{};
}

std::uint64_t Inbox::bytes_on_link(const Arrival& arrival) const {
  return arrival.size + arrival.packets * envelope_size_;
}

void Inbox::note_arrival(const Addressee& to, queues::PortTraffic& traffic, const Arrival& arrival,
                         Instant now) const {
  endpoint_.note_use(to.qp(), now);
  count_received(traffic, to.port, {arrival.packets, bytes_on_link(arrival)});
}

[[gnu::cold, gnu::noinline]] void Inbox::count_stray(const Addressee& at, const Arrival& arrival,
                                                     Count why) const {
  auto& counts = at.adapter->port(at.port).counts;
  counts[raw(why)] += arrival.packets;
  counts[raw(Count::stray_packets)] += arrival.packets;
  counts[raw(Count::stray_bytes)] += bytes_on_link(arrival);
}

Source Inbox::source_of(const Addressee& to, const wire::Packet& packet) const {
  return {sender_of(packet), packet.pkey, packet.migrated, to.port, nullptr, 0, &batch_.path};
}

Inbox::Delivery Inbox::deliver(Outbox& outbox, const Addressee& to, const Arrival& arrival,
                               Instant now) {
  if (wire::is_response(arrival.head.operation)) return deliver_answer(to, arrival, now);
  const Environment& environment = endpoint_.environment();
  if (!await_send_cqes(environment.site().locker, *to.adapter, to.identity, arrival.head.srq)) {
    return Delivery::busy;
  }
  LeasedExecutor executor(environment);
  Delivery delivery = Delivery::busy;
  const Reached reached = with_receiver(
      environment, executor, *to.adapter, to.identity,
      [&](Receiver& receiver) { delivery = deliver_request(outbox, to, arrival, receiver, now); });
  if (reached == Reached::yes || reached == Reached::busy) return delivery;
  count_stray(to, arrival, Count::network_no_qp);
  acknowledge_for_former_qp(outbox, arrival, now);
  return Delivery::done;
}

Inbox::Delivery Inbox::deliver_answer(const Addressee& to, const Arrival& arrival, Instant now) {
  if (answered_.adapter != to.adapter || answered_.identity != to.identity) run_answered();
  const Environment& environment = endpoint_.environment();
  QpRecord& qp = to.qp();
  if (qp.wanted.load(std::memory_order_relaxed)) return Delivery::busy;
  const Locked locked(qp.sending.lock, environment.site().locker);
  if (!locked) return Delivery::busy;
  const auto stray = [&](Count why) { return count_stray(to, arrival, why), Delivery::done; };
  if (!is_alive(environment, qp, to.identity)) return stray(Count::network_no_qp);
  if (const auto admitted =
          admit(environment.fabric(), *to.adapter, qp, source_of(to, arrival.head));
      !admitted) {
    return stray(counter_for(admitted.error()));
  }
  const memory::Extent payload = payload_of(arrival);
  const Answer answer = answer_of(arrival, payload, qp.connection.parameters.mtu);
  if (answer.kind == Answer::Kind::none) return stray(Count::network_malformed);
  note_arrival(to, qp.sending.traffic, arrival, now);
  queues::count_nak(to.adapter->port(to.port), answer.kind);

  LeasedExecutor executor(environment);
  memory::Reach reach = executor.reach(*to.adapter);
  queues::QueueView view = queues::send_view(environment, *to.adapter, qp);
  queues::SendQueue<> queue = queues::send_queue_of(view);
  transport::RequesterState& state = qp.sending.state;
  transport::rc::Requester(qp.connection, state, qp.sending.rc, queue, reach).receive(answer);
  if (transport::SendWqe next; state.idle() && qp.connection.state.load() == QpState::rts &&
                               qp.connection.events.load() == 0 && !qp.send_cqe_owed.load() &&
                               !queue.fetch(state.next, next)) {
    // A doorbell would do no more, and a program is waiting for its completion.
    qp.udp.pacing.observe(state, qp.sending.rc, now,
                          endpoint_.greatest_window(qp.connection.parameters.mtu));
    queue.release(state.oldest);
  } else {
    answered_ = to;
  }
  return Delivery::done;
}

Inbox::Delivery Inbox::deliver_request(Outbox& outbox, const Addressee& to, const Arrival& arrival,
                                       Receiver& receiver, Instant now) {
  if (!receiver.admit(source_of(to, arrival.head))) {
    count_stray(to, arrival, counter_for(receiver.refusal()));
    return Delivery::done;
  }
  QpRecord& qp = receiver.qp;
  const QpType type = qp.connection.parameters.type;
  const memory::Extent payload = payload_of(arrival);
  const Burst burst = burst_of(arrival, payload, qp.connection.parameters.mtu);
  Answer answer;
  const Outcome outcome = is_connected(type)
                              ? receive_connected(outbox, to, burst, receiver, answer, now)
                              : receive_datagram(arrival, burst, receiver);
  if (outcome == Outcome::busy) return Delivery::busy;
  note_arrival(to, qp.receiving.traffic, arrival, now);
  // The sender will never know. A gap is the network's doing, and no mistake.
  if (outcome == Outcome::refused && (type == QpType::ud || type == QpType::uc) &&
      !receiver.refusal().is<reasons::OutOfSequence>() &&
      qp.connection.state.load() != QpState::error) {
    endpoint_.environment().report_sparingly({.kind = queues::Incident::Kind::dropped,
                                              .reason = receiver.refusal(),
                                              .request = queues::facts_of(burst),
                                              .recipient = name_of(*to.adapter, qp)});
  }
  receiver.conclude(outcome, answer.kind);
  return Delivery::done;
}

Outcome Inbox::receive_connected(Outbox& outbox, const Addressee& to, const Burst& burst,
                                 Receiver& receiver, Answer& answer, Instant now) {
  QpRecord& qp = receiver.qp;
  Reason unused;
  const Route& back = refresh(qp.receiving.route, endpoint_.environment(), *to.adapter, qp, unused);
  Responses responses(outbox, receiver, back);
  if (!responses.make_way_for(burst)) return Outcome::accepted;
  // Before the program can see the message, and reply.
  const bool shows = burst.last && is_reliable(qp.connection.parameters.type) &&
                     !transport::traits(burst.opcode).fetches;
  if (shows) qp.udp.owes_acknowledgement.store(true);
  const Outcome outcome =
      receiver.receive(burst, {.qp = qp.destination, .ethernet = true}, nullptr, answer);
  if (shows && answer.kind != Answer::Kind::ack && (!owed_ || owed_->qp != &qp)) {
    qp.udp.owes_acknowledgement.store(false);
  }
  if (answer.kind == Answer::Kind::ack) {
    // A sender that is in mid-message, or has gone back, is waiting for this.
    const bool urgent = !burst.first || !burst.last || outcome != Outcome::accepted;
    owe_acknowledgement(outbox, to, answer.psn, urgent ? UINT16_MAX : burst.packets, now);
  } else if (answer.kind != Answer::Kind::none) {
    send_owed(outbox);
    work_ += std::min(answer.packets, Responses::packets_per_part);
    if (responses.send(burst, answer, now)) endpoint_.environment().delegate(*to.adapter, qp);
  }
  return outcome;
}

void Inbox::owe_acknowledgement(Outbox& outbox, const Addressee& to, Psn psn, std::uint32_t packets,
                                Instant now) {
  QpRecord& qp = to.qp();
  const Route& route = qp.receiving.route;
  if (owed_ && owed_->qp != &qp) send_owed(outbox);
  if (!owed_) count_sent(qp.receiving.traffic, to.port, {1, route.overhead + wire::aeth_size});
  owed_ = {&qp,
           {udp_route_of(*to.adapter, qp, route), psn, qp.receiving.state.message_count},
           (owed_ ? owed_->packets : 0) + packets};
  auto& [at, latest] = endpoint_.state().latest_of(qp.connection.parameters.number);
  latest = owed_->acknowledgement;
  at.store(now, std::memory_order_relaxed);
}

Outcome Inbox::receive_datagram(const Arrival& arrival, const Burst& burst,
                                Receiver& receiver) const {
  const adapter::IpPath& path = batch_.path;
  const wire::Grh grh = wire::make_grh({.gid = path.source, .type = GidType::roce_v2},
                                       {.destination = path.destination,
                                        .hop_limit = path.hop_limit,
                                        .traffic_class = path.traffic_class},
                                       arrival.size);
  Answer none;
  return receiver.receive(burst, {.qp = arrival.head.source_qp, .global = true, .ethernet = true},
                          &grh, none);
}

}  // namespace softhca::link
