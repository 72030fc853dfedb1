#include "link/udp/udp_link.hpp"

#include "fabric/routing.hpp"
#include "link/reply_order.hpp"
#include "link/udp/responses.hpp"
#include "queues/send_queue.hpp"

namespace softhca::link {
namespace {

/// 67 ms. An adapter may have a least timeout, and a peer that is software needs a long one.
constexpr std::uint8_t least_timeout = 14;

/// The packets between two requests for an acknowledgement: whole batches, if the window has room.
std::uint32_t stride_for(std::uint32_t window, std::uint32_t mtu) {
  const std::uint32_t batch = std::min(fabric::max_batch_size / (mtu + wire::max_transport_headers),
                                       fabric::max_batch_packets);
  return window < 2 * batch ? window / 2 : std::max(window / 4 / batch, 1U) * batch;
}

}  // namespace

bool UdpLink::send(Burst& burst) {
  const transport::DatagramTarget& target = requester_.target();
  const Route route =
      fabric::depart(adapter_, {target.address, qp_.path().pkey_index}, qp_.sending.last_drop);
  return emit(
      udp_route_of(adapter_, qp_, target.address, target.qp, target.pkey.value_or(route.pkey)),
      route, burst, environment_.surroundings().now());
}

bool UdpLink::emit(const adapter::UdpRoute& to, const Route& route, const Burst& burst,
                   Instant now) {
  // An unreliable request completes as it leaves, and a reply could be quicker than that.
  const bool unreliable = !is_reliable(type());
  adapter::CqRecord& cq = adapter_.cq(qp_.send_cq);
  DeliveryMark mark;
  if (unreliable && burst.last && needs_mark(cq, burst.opcode, requester_.signaled()) &&
      !mark.take(environment_.site().locker, cq)) {
    return requester_.postpone(), false;
  }
  if (const memory::Copied copied = outbox_.add(to, burst); copied != memory::Copied::yes) {
    return give_back(burst, copied != memory::Copied::busy), false;
  }
  // Its program may end as soon as it sees the completion.
  if (unreliable && !flush()) return requester_.postpone(), false;
  count_sent(qp_.sending.traffic, route.from_port, volume_of(burst, type(), route));
  endpoint_.note_use(qp_, now);
  requester_.sent(burst);
  return true;
}

bool UdpLink::flush() {
  const Result<> sent = outbox_.flush();
  if (sent) return true;
  qp_.sending.last_drop = sent.error();
  const auto failure = sent.error().as<reasons::SendFailed>();
  if (failure && failure->number == EAGAIN) return false;
  queues::report_drop(environment_, adapter_, qp_, {}, sent.error());
  return true;
}

UdpConnection::UdpConnection(const Sender& sender, transport::rc::Requester& requester,
                             UdpEndpoint& endpoint)
    : UdpLink(sender, endpoint),
      now_(environment_.surroundings().now()),
      to_(udp_route_of(adapter_, qp_, qp_.sending.route)),
      response_due_(continue_response()),
      allowed_(endpoint.greatest_window(qp_.connection.parameters.mtu)) {
  if (!is_reliable(type())) return;
  transport::rc::Pacing& pacing = qp_.udp.pacing;
  qp_.sending.rc.least_timeout = least_timeout;
  pacing.observe(qp_.sending.state, qp_.sending.rc, now_, allowed_);
  if (pacing.probe_is_due(now_) && qp_.connection.state.load() != QpState::error) {
    requester.probe();
    adapter_.port(to_.port).count(adapter::Count::network_probes);
    qp_.sending.last_drop = reasons::NoAnswer{to_.path.destination};
  }
  allowed_ = stride_for(pacing.window(), qp_.connection.parameters.mtu);
}

std::uint32_t UdpConnection::room() {
  return !is_reliable(type()) || qp_.udp.pacing.has_room(qp_.sending.state) ? allowed_ : 0;
}

bool UdpConnection::send(Burst& burst) {
  if (!is_reliable(type())) {
    if (!emit(to_, qp_.sending.route, burst, now_)) return false;
    // Nothing tells of a loss, so it rests after as much as a socket is sure to hold.
    allowed_ -= burst.packets;
    if (allowed_ == 0) requester_.postpone();
    return true;
  }
  const std::uint32_t depth = std::min<std::uint32_t>(qp_.connection.parameters.initiator_depth,
                                                      transport::max_responder_depth);
  const std::uint32_t free_depth = depth - std::min<std::uint32_t>(qp_.sending.rc.fetches, depth);
  if (transport::traits(burst.opcode).fetches &&
      !qp_.udp.pacing.admit_fetch(burst, qp_.sending.state, free_depth)) {
    return false;
  }
  if (!acknowledge_first()) return requester_.postpone(), false;
  qp_.udp.pacing.note_sent(qp_.sending.state, now_);
  return emit(to_, qp_.sending.route, burst, now_);
}

/// A program may reply to a message before the reader has acknowledged it, and the peer counts on
/// having its completions in the other order. False if the reader keeps the responder too long.
bool UdpConnection::acknowledge_first() {
  if (!qp_.udp.owes_acknowledgement.load()) return true;
  const Locked locked(qp_.receiving.lock, environment_.site().locker);
  if (!locked) return false;
  if (qp_.udp.owes_acknowledgement.exchange(false)) {
    outbox_.add({to_, qp_.receiving.rc.expected_psn - 1, qp_.receiving.state.message_count});
    count_sent(qp_.sending.traffic, to_.port,
               Volume{1, qp_.sending.route.overhead + wire::aeth_size});
  }
  return true;
}

Instant UdpConnection::finish() {
  flush();
  if (!is_reliable(type()) || qp_.connection.state.load() == QpState::error) return response_due_;
  return std::min(response_due_, qp_.udp.pacing.deadline(qp_.sending.state, now_));
}

Instant UdpConnection::continue_response() {
  const Instant due = qp_.udp.response_due.load(std::memory_order_relaxed);
  if (due == Instant{}) return never;
  if (now_ < due) return due;
  Instant next = never;
  const Reached reached = with_receiver(
      environment_, executor_, adapter_, qp_.identity.load(),
      [&](Receiver& own) { next = Responses(outbox_, own, qp_.sending.route).resume(now_); });
  return reached == Reached::busy ? now_ + Responses::pause : next;
}

}  // namespace softhca::link
