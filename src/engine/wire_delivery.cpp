// From checked bursts to the responder or the completer of their QP.
#include "engine/wire_express.hpp"
#include "engine/wire_link.hpp"
#include "engine/wire_responses.hpp"
#include "fabric/foreign.hpp"
#include "fabric/routing.hpp"

namespace softhca::engine {
namespace {

using adapter::Count;
using transport::Answer;
using transport::Outcome;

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

bool takes_from(QpType receiver, QpType sender) {
  switch (sender) {
    case QpType::ud: return receiver == QpType::ud || receiver == QpType::gsi;
    case QpType::xrc_initiator: return receiver == QpType::xrc_target;
    case QpType::xrc_target: return receiver == QpType::xrc_initiator;
    default: return receiver == sender;
  }
}

transport::Burst burst_of(const Arrival& arrival, const memory::Extent& payload,
                          std::uint32_t mtu) {
  transport::Burst burst = transport::burst_of(arrival.head, payload, mtu);
  if (arrival.packets == 1) return burst;
  const transport::Burst tail = transport::burst_of(arrival.tail, payload, mtu);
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

bool has_died(const memory::Executor& executor, const QpRecord& qp) {
  if (qp.owner == ProcessId::none || !executor.commons.processes.may_have_ended(qp.owner)) {
    return false;
  }
  const memory::Space* space = executor.spaces.find(qp.owner);
  return space == nullptr || space->process_gone();
}

/// What `check_sender` has refused.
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
  for (AdapterState& adapter : wire_.engine().site().fabric.adapters()) {
    const std::uint32_t index = adapter::index_of_qp(raw(number));
    if ((raw(number) & ~adapter::xrc_qp_bit) - index != adapter::qp_number_base(adapter.index)) {
      continue;
    }
    // Even reading the record of a QP that does not exist would take a page of memory.
    if (!adapter.has_qp_record(index)) continue;
    const QpRecord& qp = adapter.qp(raw(number));
    if (qp.identity.load() == raw(number) && qp.port() != 0 &&
        !is_special(qp.connection.parameters.type)) {
      return {&adapter, qp.port(), raw(number)};
    }
  }
  return {};
}

std::uint64_t Inbox::bytes_on_link(const Arrival& arrival) const {
  return arrival.size + arrival.packets * envelope_size_;
}

void Inbox::note_arrival(const Addressee& to, PortTraffic& traffic, const Arrival& arrival,
                         Instant now) const {
  wire_.note_use(to.qp(), now);
  count_received(traffic, to.port, {arrival.packets, bytes_on_link(arrival)});
}

[[gnu::cold, gnu::noinline]] void Inbox::count_stray(const Addressee& at, const Arrival& arrival,
                                                     Count why) const {
  auto& counts = at.adapter->port(at.port).counts;
  counts[raw(why)] += arrival.packets;
  counts[raw(Count::stray_packets)] += arrival.packets;
  counts[raw(Count::stray_bytes)] += bytes_on_link(arrival);
}

/// With the lock that guards `route`. Nothing that fails here may change the QP.
Result<> Inbox::check_sender(const Addressee& to, const wire::Packet& packet,
                             adapter::Route& route) const {
  const QpRecord& qp = to.qp();
  const QpType type = qp.connection.parameters.type;
  const QpState state = qp.connection.state.load();
  if (state < QpState::rtr || state == QpState::error) return refuse(reasons::PeerNotReady{state});
  if (!takes_from(type, sender_of(packet))) {
    return refuse(reasons::ServiceMismatch{sender_of(packet), type});
  }
  const adapter::PortRecord& port = to.adapter->port(qp.port());
  const adapter::IpPath& path = train_.path;
  if (is_connected(type)) {
    const std::optional<GlobalRoute>& peer = qp.path().address.global;
    if (!leads_abroad(wire_.engine(), *to.adapter, qp, route) || !peer ||
        peer->destination != path.source ||
        port.gids[peer->source_gid_index].gid != path.destination) {
      return refuse(reasons::WrongSender{path.source});
    }
  } else if (!port.up || !fabric::has_address(port, path.destination)) {
    return refuse(reasons::WrongSender{path.source});
  }
  const Pkey own = port.pkeys[qp.path().pkey_index];
  if (!fabric::partitions_match(own, packet.pkey)) {
    return refuse(reasons::PkeyMismatch{packet.pkey, own});
  }
  return {};
}

Inbox::Delivery Inbox::deliver(Outbox& outbox, const Addressee& to, const Arrival& arrival,
                               Instant now) {
  const bool answer = wire::is_response(arrival.head.operation);
  if (answer && (answered_.adapter != to.adapter || answered_.identity != to.identity)) {
    run_answered();
  }
  if (to.qp().wanted.load(std::memory_order_relaxed)) return Delivery::busy;
  const adapter::Site& site = wire_.engine().site();
  memory::Commons& commons = site.fabric.state().commons;
  memory::Lease lease(commons.leases[ProcessTable::slot_of(site.locker.self)]);
  memory::Executor executor{commons, site.spaces, site.locker, lease};
  return answer ? deliver_answer(to, arrival, executor, now)
                : deliver_request(outbox, to, arrival, executor, now);
}

Inbox::Delivery Inbox::deliver_answer(const Addressee& to, const Arrival& arrival,
                                      memory::Executor& executor, Instant now) {
  QpRecord& qp = to.qp();
  const Locked locked(qp.sending.lock, executor.locker);
  if (!locked) return Delivery::busy;
  if (!to.lives() || has_died(executor, qp)) {
    count_stray(to, arrival, Count::network_no_qp);
    return Delivery::done;
  }
  if (const Result<> checked = check_sender(to, arrival.head, qp.sending.route); !checked) {
    count_stray(to, arrival, counter_for(checked.error()));
    return Delivery::done;
  }
  const transport::RequesterState& state = qp.sending.state;
  if (express::take_acknowledgement(wire_.engine(), executor.lease, *to.adapter, qp,
                                    arrival.head)) {
    note_arrival(to, qp.sending.traffic, arrival, now);
    qp.abroad.pacing.observe(state, now, wire_.greatest_window(qp.connection.parameters.mtu));
    if (!state.idle()) answered_ = to;
  } else {
    receive_answer(to, arrival, executor, now);
  }
  return Delivery::done;
}

[[gnu::flatten, gnu::noinline]] void Inbox::receive_answer(const Addressee& to,
                                                           const Arrival& arrival,
                                                           memory::Executor& executor,
                                                           Instant now) {
  QpRecord& qp = to.qp();
  const transport::RequesterState& state = qp.sending.state;
  const memory::Extent payload = payload_of(arrival);
  Answer answer = answer_of(arrival, payload, qp.connection.parameters.mtu);
  if (answer.kind == Answer::Kind::none) return count_stray(to, arrival, Count::network_malformed);
  note_arrival(to, qp.sending.traffic, arrival, now);
  if (answer.psn + answer.packets > state.unsent_psn) return;
  if (const std::int32_t seen = state.unacknowledged_psn - answer.psn;
      seen > 0 && static_cast<std::uint32_t>(seen) < answer.packets) {
    answer = answer.slice(seen, answer.packets - seen);
  }
  if (answer.kind == Answer::Kind::receiver_not_ready) to.count(Count::sq_rnr);
  if (answer.kind == Answer::Kind::sequence_error) to.count(Count::sq_out_of_sequence);

  memory::Reach reach(executor, to.adapter->keys, to.adapter->index);
  SendSide queue(wire_.engine(), *to.adapter, qp);
  transport::Requester(qp.connection, qp.sending.state, queue, reach).receive(answer);
  if (transport::SendRequest next; state.idle() && qp.connection.state.load() == QpState::rts &&
                                   qp.connection.events.load() == 0 &&
                                   !queue.peek(state.next, next)) {
    // A doorbell would do no more, and a program is waiting for its completion.
    qp.abroad.pacing.observe(state, now, wire_.greatest_window(qp.connection.parameters.mtu));
    queue.release(state.oldest);
  } else {
    answered_ = to;
  }
}

Inbox::Delivery Inbox::deliver_request(Outbox& outbox, const Addressee& to, const Arrival& arrival,
                                       memory::Executor& executor, Instant now) {
  QpRecord& qp = to.qp();
  const Locked locked(qp.receiving.lock, executor.locker);
  if (!locked) return Delivery::busy;
  if (!to.lives() || has_died(executor, qp) || qp.connection.state.load() == QpState::error) {
    count_stray(to, arrival, Count::network_no_qp);
    acknowledge_for_the_departed(outbox, arrival, now);
    return Delivery::done;
  }
  if (locked.inherited() &&
      !ReceiveSide(wire_.engine(), executor.lease, *to.adapter, qp).catch_up()) {
    return Delivery::busy;
  }
  if (const Result<> checked = check_sender(to, arrival.head, qp.receiving.route); !checked) {
    qp.receiving.records.last_refusal = checked.error();
    count_stray(to, arrival, counter_for(checked.error()));
    return Delivery::done;
  }

  if (!express::take_message(wire_.engine(), executor.lease, *to.adapter, qp,
                             lanes_[to.identity % lanes_.size()], arrival.head, arrival.payload)) {
    return receive_request(outbox, to, arrival, executor, now);
  }
  note_arrival(to, qp.receiving.traffic, arrival, now);
  const bool completes = arrival.head.operation != wire::Operation::write_only;
  owe_acknowledgement(outbox, to, arrival.head.psn, 1, completes, now);
  return Delivery::done;
}

[[gnu::flatten, gnu::noinline]] Inbox::Delivery Inbox::receive_request(Outbox& outbox,
                                                                       const Addressee& to,
                                                                       const Arrival& arrival,
                                                                       memory::Executor& executor,
                                                                       Instant now) {
  QpRecord& qp = to.qp();
  Receiver receiver(wire_.engine(), executor, *to.adapter, qp);
  const QpType type = qp.connection.parameters.type;
  Answer answer;
  const Outcome outcome =
      is_connected(type) ? receive_connected(outbox, to, arrival, receiver.responder, answer, now)
                         : receive_datagram(to, arrival, receiver.responder);
  if (outcome == Outcome::busy) return Delivery::busy;
  note_arrival(to, qp.receiving.traffic, arrival, now);
  if (outcome == Outcome::refused) {
    const Reason& reason = qp.receiving.records.last_refusal;
    count_refusal(to.adapter->port(to.port), type, reason, answer.kind);
    // The sender will never know. A gap is the network's doing, and no mistake.
    if ((type == QpType::ud || type == QpType::uc) && !reason.is<reasons::OutOfSequence>() &&
        qp.connection.state.load() != QpState::error) {
      wire_.engine().report_sparingly(
          {.kind = Incident::Kind::dropped,
           .reason = reason,
           .request = facts_of(burst_of(arrival, payload_of(arrival), 0)),
           .recipient = name_of(*to.adapter, qp)});
    }
  } else if (outcome == Outcome::duplicate) {
    to.count(Count::rq_duplicate);
  }
  if (const transport::EventSet events = qp.connection.events.load(); events != 0) {
    if ((events & transport::flush_owed) != 0) receiver.responder.flush();
    wire_.engine().delegate(*to.adapter, qp);
  }
  return Delivery::done;
}

Outcome Inbox::receive_connected(Outbox& outbox, const Addressee& to, const Arrival& arrival,
                                 transport::Responder& responder, Answer& answer, Instant now) {
  QpRecord& qp = to.qp();
  const memory::Extent payload = payload_of(arrival);
  const transport::Burst burst = burst_of(arrival, payload, qp.connection.parameters.mtu);
  Responses responses(outbox, *to.adapter, qp, qp.receiving.route);
  if (!responses.make_way_for(burst)) return Outcome::accepted;
  const bool completes = burst.last && transport::traits(burst.opcode).consumes_receive;
  if (completes && is_reliable(qp.connection.parameters.type))
    qp.abroad.owes_acknowledgement.store(true);
  const Outcome outcome = responder.receive(
      burst, {.qp = qp.destination, .pkey_index = qp.path().pkey_index, .ethernet = true}, answer);
  if (completes && answer.kind != Answer::Kind::ack && (!owed_ || owed_->qp != &qp)) {
    qp.abroad.owes_acknowledgement.store(false);
  }
  if (answer.kind == Answer::Kind::none) return outcome;

  if (answer.kind != Answer::Kind::ack) {
    send_owed(outbox);
    work_ += std::min(answer.packets, Responses::packets_per_part);
    if (responses.send(burst, answer, now)) wire_.engine().delegate(*to.adapter, qp);
    return outcome;
  }
  // A sender that is in mid-message, or has gone back, is waiting for this.
  const bool urgent = !burst.first || !burst.last || outcome != Outcome::accepted;
  owe_acknowledgement(outbox, to, answer.psn, urgent ? UINT16_MAX : burst.packets, completes, now);
  return outcome;
}

/// `completes`: the message has given the program a completion.
void Inbox::owe_acknowledgement(Outbox& outbox, const Addressee& to, Psn psn, std::uint32_t packets,
                                bool completes, Instant now) {
  QpRecord& qp = to.qp();
  const adapter::Route& route = qp.receiving.route;
  if (owed_ && owed_->qp != &qp) send_owed(outbox);
  if (!owed_) count_sent(qp.receiving.traffic, to.port, {1, route.overhead + wire::aeth_size});
  owed_ = {&qp,
           {course_of(*to.adapter, qp, route), psn, qp.receiving.state.message_count},
           (owed_ ? owed_->packets : 0) + packets,
           qp.abroad.has_spoken.exchange(false) && completes};
  wire_.state().latest_of(qp.connection.parameters.number) = {now, owed_->acknowledgement};
}

[[gnu::noinline]] Outcome Inbox::receive_datagram(const Addressee& to, const Arrival& arrival,
                                                  transport::Responder& responder) const {
  const QpRecord& qp = to.qp();
  const adapter::IpPath& path = train_.path;
  const wire::Grh grh = wire::make_grh({.gid = path.source, .type = GidType::roce_v2},
                                       {.destination = path.destination,
                                        .hop_limit = path.hop_limit,
                                        .traffic_class = path.traffic_class},
                                       arrival.size);
  const memory::Extent payload = payload_of(arrival);
  return responder.receive_datagram(burst_of(arrival, payload, qp.connection.parameters.mtu),
                                    {.qp = arrival.head.source_qp,
                                     .pkey_index = qp.path().pkey_index,
                                     .global = true,
                                     .ethernet = true},
                                    &grh);
}

}  // namespace softhca::engine
