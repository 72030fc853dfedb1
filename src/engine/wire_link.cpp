#include "engine/wire_link.hpp"

#include "engine/tap/work_faults.hpp"
#include "engine/wire_outbox.hpp"
#include "engine/wire_responses.hpp"
#include "fabric/foreign.hpp"
#include "fabric/routing.hpp"

namespace softhca::engine {
namespace {

/// 67 ms. An adapter may have a least timeout, and a peer that is software needs a long one.
constexpr std::uint8_t least_timeout = 14;

/// The packets between two requests for an acknowledgement: whole trains, if the window has room.
std::uint32_t stride_for(std::uint32_t window, std::uint32_t mtu) {
  const std::uint32_t train = std::min(fabric::max_train_size / (mtu + wire::max_transport_headers),
                                       fabric::max_train_packets);
  return window < 2 * train ? window / 2 : std::max(window / 4 / train, 1U) * train;
}

}  // namespace

[[gnu::noinline]] bool leads_abroad(const Engine& engine, AdapterState& adapter, const QpRecord& qp,
                                    adapter::Route& route) {
  const adapter::SharedFabric& shared = engine.site().fabric;
  const std::uint32_t stamp =
      shared.state().topology.load(std::memory_order_acquire) * 2 + qp.connection.paths().path;
  if (route.stamp == stamp) return route.foreign;
  if (!is_connected(qp.connection.parameters.type) ||
      !fabric::leaves_fabric(shared, adapter, qp.path().address)) {
    return false;
  }
  Reason unused;
  route = fabric::depart(adapter, qp.path(), unused);
  route.stamp = stamp;
  route.reachable = false;
  route.foreign = true;
  return true;
}

void acknowledge_first(Outbox& outbox, QpRecord& qp, const adapter::Course& course) {
  if (!qp.abroad.owes_acknowledgement.load() || !qp.abroad.owes_acknowledgement.exchange(false))
    return;
  // The reader may have the lock. Both only grow, and count all that the program has seen.
  transport::ResponderState& responder = qp.receiving.state;
  outbox.add({course, std::atomic_ref(responder.expected_psn).load() - 1,
              std::atomic_ref(responder.message_count).load()});
  count_sent(qp.sending.traffic, course.port, {1, qp.sending.route.overhead + wire::aeth_size});
}

void note_speech(const Engine& engine, QpRecord& qp, Instant now) {
  engine.wire()->note_use(qp, now);
  qp.abroad.has_spoken.store(true, std::memory_order_relaxed);
}

void flush_for(const Engine& engine, Outbox& outbox, AdapterState& adapter, QpRecord& qp) {
  if (const Result<> sent = outbox.flush(); !sent) {
    qp.sending.last_drop = sent.error();
    engine.report_drop(adapter, qp, {}, sent.error());
  }
}

[[gnu::flatten, gnu::noinline]] Instant WireLink::run() {
  const Instant now = engine_.surroundings().now();
  Outbox outbox(*engine_.wire());
  const Instant response_due = continue_response(outbox, now);
  if (!is_reliable(qp_.connection.parameters.type)) {
    send_unreliably(outbox, now);
    finish(outbox);
    return never;
  }
  send_reliably(outbox, now);
  finish(outbox);
  if (qp_.connection.state.load() == QpState::error) return response_due;
  return std::min(response_due, qp_.abroad.pacing.deadline(qp_.sending.state, now));
}

void WireLink::send_reliably(Outbox& outbox, Instant now) {
  const transport::Parameters& parameters = qp_.connection.parameters;
  transport::RequesterState& state = qp_.sending.state;
  transport::Pacing& pacing = qp_.abroad.pacing;
  const adapter::Route& route = qp_.sending.route;
  state.least_timeout = least_timeout;
  pacing.observe(state, now, engine_.wire()->greatest_window(parameters.mtu));
  if (pacing.probe_is_due(now) && qp_.connection.state.load() != QpState::error) {
    requester_.probe();
    adapter_.port(route.from_port).count(adapter::Count::network_probes);
    qp_.sending.last_drop = reasons::NoAnswer{qp_.path().address.global->destination};
  }

  const std::uint32_t stride = stride_for(pacing.window(), parameters.mtu);
  const std::uint32_t depth =
      std::min<std::uint32_t>(parameters.initiator_depth, transport::max_responder_depth);
  const adapter::Course course = course_of(adapter_, qp_, route);
  transport::Burst burst;
  while (pacing.has_room(state) && requester_.next_burst(burst, stride) &&
         may_leave(engine_, adapter_, qp_, requester_, burst)) {
    if (transport::traits(burst.opcode).fetches && !pacing.admit_fetch(burst, state, depth)) break;
    pacing.note_sent(state, now);
    acknowledge_first(outbox, qp_, course);
    if (!send(outbox, course, route, burst, now)) break;
  }
}

/// Nothing tells of a loss, so it rests after as much as a socket is sure to hold.
[[gnu::noinline]] void WireLink::send_unreliably(Outbox& outbox, Instant now) {
  const adapter::Route& route = qp_.sending.route;
  const adapter::Course course = course_of(adapter_, qp_, route);
  std::uint32_t left = engine_.wire()->greatest_window(qp_.connection.parameters.mtu);
  transport::Burst burst;
  while (requester_.next_burst(burst, left) &&
         may_leave(engine_, adapter_, qp_, requester_, burst) &&
         send(outbox, course, route, burst, now)) {
    left -= burst.packets;
    if (left == 0) return requester_.postpone();
  }
}

[[gnu::noinline]] bool WireLink::carry_datagram(const transport::Burst& burst) {
  const transport::DatagramTarget& target = requester_.target();
  if (!fabric::leaves_fabric(engine_.site().fabric, adapter_, target.address)) return false;
  const adapter::Route route =
      fabric::depart(adapter_, {target.address, qp_.path().pkey_index}, qp_.sending.last_drop);
  Outbox outbox(*engine_.wire());
  send(outbox,
       course_of(adapter_, qp_, target.address, target.qp, target.pkey.value_or(route.pkey)), route,
       burst, engine_.surroundings().now());
  finish(outbox);
  return true;
}

bool WireLink::send(Outbox& outbox, const adapter::Course& course, const adapter::Route& route,
                    const transport::Burst& burst, Instant now) {
  if (const memory::Copied copied = outbox.add(course, burst); copied != memory::Copied::yes) {
    if (copied != memory::Copied::busy) {
      requester_.fail_unsent(
          reasons::MemoryUnreachable{KeyUse::request, burst.payload.extents->address});
    }
    // If earlier requests are still out, the failure must wait for them.
    requester_.postpone();
    return false;
  }
  count_sent(qp_.sending.traffic, route.from_port,
             volume_of(burst, qp_.connection.parameters.type, route));
  if (!std::exchange(has_sent_, true)) note_speech(engine_, qp_, now);
  // An unreliable request completes here, and its program may end as soon as it sees that.
  if (!is_reliable(qp_.connection.parameters.type)) finish(outbox);
  requester_.sent(burst);
  return true;
}

void WireLink::finish(Outbox& outbox) {
  if (has_sent_) outbox.add_held_acknowledgement();
  flush_for(engine_, outbox, adapter_, qp_);
}

Instant WireLink::continue_response(Outbox& outbox, Instant now) {
  const Instant due = qp_.abroad.response_due.load(std::memory_order_relaxed);
  if (due == Instant{}) [[likely]] {
    return never;
  }
  if (now < due) return due;
  const Locked locked(qp_.receiving.lock, executor_.locker);
  if (!locked) return now + Responses::pause;
  Receiver receiver(engine_, executor_, adapter_, qp_);
  if (locked.inherited() && !receiver.queue.catch_up()) return now + Responses::pause;
  return Responses(outbox, adapter_, qp_, qp_.sending.route).resume(receiver.responder, now);
}

}  // namespace softhca::engine
