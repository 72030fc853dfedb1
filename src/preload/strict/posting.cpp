// Posts. A request joins its shadow queue before the provider sees it, since another thread may
// poll its completion at once, and leaves again if the provider refuses it.
#include <sched.h>

#include "preload/strict/sanitizer.hpp"
#include "queues/send_queue.hpp"

namespace softhca::preload::strict {
namespace {

/// A receiver that has had this many posted is taking a stream, and may fall behind it.
constexpr std::size_t deep_queue = 8;
/// Time enough for another process to answer.
constexpr timespec round_trip{.tv_nsec = 500'000};
constexpr std::uint64_t longest_signal = 64;
/// For a reader in another process, between a signal and its data.
constexpr timespec time_to_look{.tv_nsec = 50'000};

}  // namespace

void Sanitizer::locate_buffers(Request& request) {
  for (Buffer& buffer : request.buffers) {
    const auto [address, length, key] = buffer.segment;
    const auto found =
        request.inlined ? std::nullopt : locate(adapter(request.adapter), key, address, length);
    if (!found || found->region->owner != engine_.site().locker.self) continue;
    buffer.range = found->range;
    buffer.access = found->region->access;
  }
  check_local_keys(request);
}

/// Not where another request has its data, or may yet put it.
void Sanitizer::poison(Request& request) {
  if (!checks(Check::poison)) return;
  for (const Role role : {Role::source, Role::fetch_target, Role::receive_target}) {
    if (buffers_.overlaps(request, role)) return;
  }
  const auto reads_itself = [&](const Buffer& buffer) {
    return request.remote.overlaps(
        {buffer.segment.address, buffer.segment.address + buffer.segment.length});
  };
  if (std::ranges::none_of(request.buffers, reads_itself)) buffers_.poison(request);
  if (request.poisoned != 0) reporter_.note(Check::poison);
}

void Sanitizer::admit_send(ShadowQp& qp, const std::optional<engine::Peer>& peer,
                           Request& request) {
  request.qp = &qp;
  request.qp_number = qp.number;
  request.adapter = qp.adapter.index;
  request.index = qp.next_index++;
  request.signaled = request.signaled || qp.record.connection.parameters.signal_all;
  request.arrivals = qp.arrivals();
  if (request.fenced) qp.last_fence = request.index;
  if (transport::traits(request.opcode).consumes_receive && qp.receives != nullptr) {
    qp.expects_reply = true;
  }

  for (const Check check : {Check::delay, Check::shuffle, Check::write_order}) {
    const bool applies = check != Check::write_order || transport::traits(request.opcode).writes;
    if (checks(check) && applies) reporter_.note(check);
  }

  locate_buffers(request);
  check_inline(qp, request);
  if (peer) check_roce_versions(qp, *peer, request);
  const bool lost = check_lost_memory(request);
  if (peer && !request.remote.empty()) {
    check_remote_key(*peer, request);
    check_remote_loss(*peer, request);
  }
  if (request.role == Role::fetch_target) {
    check_read_depth(qp, peer, request);
    // Another executor may be placing a direct one's response already.
    if (!lost && !request.direct) poison(request);
  } else {
    check_local_overlap(request);
    check_order(qp, request);
    if (checks(Check::send_buffer) && !request.inlined &&
        !buffers_.overlaps(request, Role::fetch_target) &&
        !buffers_.overlaps(request, Role::receive_target)) {
      const auto is_open = [](const Buffer& buffer) {
        return allows(buffer.access, Access::remote_write);
      };
      if (std::ranges::any_of(request.buffers, is_open))
        request.other_arrivals = arrivals_beside(qp);
      request.fingerprint = buffers_.fingerprint(request);
    }
  }
  buffers_.add(request);
}

void Sanitizer::withdraw(Requests& requests, std::size_t count) {
  for (; count != 0 && !requests.empty(); --count) {
    buffers_.restore(requests.back(), 0);
    buffers_.remove(requests.back());
    requests.pop_back();
  }
}

bool Sanitizer::peer_is_short_of_receives(const ShadowQp& qp) {
  const auto peer = engine::peer_of(engine_, qp.adapter, qp.record);
  const auto ready = peer ? engine::receives_ready(engine_, peer->adapter, peer->qp) : std::nullopt;
  std::uint32_t needed = 0;
  for (auto at = qp.sends.rbegin(); ready && at != qp.sends.rend() && !qp.has_begun(*at); ++at) {
    if (transport::traits(at->opcode).consumes_receive && ++needed > *ready) return true;
  }
  return false;
}

std::uint32_t Sanitizer::end_of_posted(ShadowQp& qp, std::uint32_t index) {
  transport::SendWqe wqe;
  while (queues::peek_wqe(engine_, qp.adapter, qp.record, index, wqe)) index += wqe.span;
  return index;
}

/// The requests from `first` on have been admitted as if each took one position.
void Sanitizer::correct_positions(ShadowQp& qp, std::uint32_t first) {
  auto request = qp.sends.end();
  while (request != qp.sends.begin() && !precedes(std::prev(request)->index, first)) --request;
  std::vector<std::uint32_t> positions;
  qp.next_index = first;
  for (transport::SendWqe wqe; request != qp.sends.end(); ++request) {
    request->index = positions.emplace_back(qp.next_index);
    if (queues::peek_wqe(engine_, qp.adapter, qp.record, qp.next_index, wqe)) {
      qp.next_index += wqe.span;
    }
  }
  if (positions.size() < 2 || positions.back() == first + positions.size() - 1) return;
  const auto correct = [&](std::uint32_t& index) {
    if (index - first < positions.size()) index = positions[index - first];
  };
  correct(qp.last_fence);
  pacer_.instruct(qp, [&](transport::RequesterState& state) {
    if (state.unkindness.condemned) correct(state.failed);
    correct(state.unkindness.delayed_read);
  });
}

void Sanitizer::post_sends(Handle handle, Requests batch, Serialised serialised, const Post& post) {
  std::unique_lock lock(mutex_);
  ShadowQp* qp = find(qps_, handle);
  lock.unlock();
  if (qp == nullptr || batch.empty()) {
    post();
    return;
  }
  std::unique_lock in_order(qp->posting, std::defer_lock);
  if (serialised == Serialised::by_us) in_order.lock();

  lock.lock();
  pacer_.hold(*qp);
  const std::uint32_t unbegun = load_shared(qp->record.sending.state.unbegun);
  if (precedes(qp->next_index, unbegun)) qp->next_index = unbegun;
  // On some adapters a request takes several positions, and only the ring says how many.
  const bool spans = engine_.model_of(qp->adapter).limits().send_block != 0;
  if (spans) qp->next_index = end_of_posted(*qp, qp->next_index);
  const std::uint32_t first = qp->next_index;
  const std::size_t count = batch.size();
  const auto peer = engine::peer_of(engine_, qp->adapter, qp->record);
  bool needs_receive = false;
  while (!batch.empty()) {
    Request& request = batch.front();
    admit_send(*qp, peer, request);
    needs_receive = needs_receive || transport::traits(request.opcode).consumes_receive;
    qp->sends.splice(qp->sends.end(), batch, batch.begin());
  }
  if (qp->send_cq != nullptr) qp->send_cq->latest = qp->sends.back();
  sending_.insert(qp);
  lock.unlock();

  const std::size_t taken = post();

  lock.lock();
  if (taken != count) {
    withdraw(qp->sends, count - taken);
    qp->next_index = first + static_cast<std::uint32_t>(taken);
    // This must not be given up: a good request would fail in the place of the refused one.
    const auto cancel_failure = [&](transport::RequesterState& state) {
      if (!precedes(state.failed, qp->next_index)) state.unkindness.condemned = false;
    };
    while (!pacer_.instruct(*qp, cancel_failure)) ::sched_yield();
  }
  if (spans) correct_positions(*qp, first);
  for (auto at = qp->sends.rbegin(); at != qp->sends.rend() && !precedes(at->index, first); ++at) {
    check_datagram_address(*qp, *at);
  }
  // Some adapters free unsignalled requests without any completion.
  while (qp->sends.size() > 2 * std::size_t{qp->record.send_ring.count}) {
    buffers_.remove(qp->sends.front());
    qp->sends.pop_front();
  }
  // A late send would forgive a late receive.
  if (!checks(Check::delay) ||
      (needs_receive && checks(Check::rnr) && peer_is_short_of_receives(*qp))) {
    pacer_.hurry(*qp);
  }
  check_rnr(*qp);
  if (taken != 0) let_signal_overtake(*qp, peer, lock);
}

/// In a region with relaxed ordering a write may land before earlier ones, so a short one does.
void Sanitizer::let_signal_overtake(ShadowQp& qp, const std::optional<engine::Peer>& peer,
                                    std::unique_lock<std::mutex>& lock) {
  if (!checks(Check::relaxed_order) || !peer || qp.sends.size() < 2) return;
  const Request& last = qp.sends.back();
  if (last.opcode != Opcode::write || last.remote.size() > longest_signal) return;
  const auto target = locate(engine_.site().fabric.state(), peer->adapter, last.rkey,
                             last.remote.begin, last.remote.size());
  if (!target || !allows(target->region->access, Access::relaxed_ordering) ||
      qp.chance.below(2) == 0 || !engine::write_ahead(engine_, qp.adapter, qp.record, *peer)) {
    return;
  }
  reporter_.note(Check::relaxed_order);
  lock.unlock();
  ::syscall(SYS_nanosleep, &time_to_look, nullptr);
  lock.lock();
}

/// A program that sends first, and only then posts the receive for the reply, is racing its peer.
void Sanitizer::let_reply_overtake(ShadowQp& qp, std::unique_lock<std::mutex>& lock) {
  if (!checks(Check::rnr) || !qp.expects_reply || !qp.own_receives.requests.empty()) return;
  pacer_.hurry(qp);
  lock.unlock();
  ::syscall(SYS_nanosleep, &round_trip, nullptr);
  lock.lock();
}

void Sanitizer::post_receives(Handle handle, Requests batch, const Post& post) {
  std::unique_lock lock(mutex_);
  ShadowQp* qp = find(qps_, handle);
  if (qp == nullptr || qp->receives != &qp->own_receives || batch.empty()) {
    lock.unlock();
    post();
    return;
  }
  for (Request& request : batch) {
    request.qp = qp;
    request.qp_number = qp->number;
  }
  if (qp->receive_cq != nullptr) qp->receive_cq->latest = batch.back();
  let_reply_overtake(*qp, lock);
  lock.unlock();
  enqueue_receives(qp->own_receives, std::move(batch), post);
}

void Sanitizer::post_shared_receives(Handle handle, Requests batch, const Post& post) {
  std::unique_lock lock(mutex_);
  ShadowReceives* srq = find(srqs_, handle);
  lock.unlock();
  if (srq == nullptr) {
    post();
    return;
  }
  enqueue_receives(*srq, std::move(batch), post);
}

void Sanitizer::enqueue_receives(ShadowReceives& queue, Requests batch, const Post& post) {
  const std::lock_guard in_order(queue.posting);
  std::unique_lock lock(mutex_);
  const std::size_t count = batch.size();
  for (Request& request : batch) {
    request.adapter = queue.adapter;
    locate_buffers(request);
    if (!check_lost_memory(request)) poison(request);
    buffers_.add(request);
  }
  queue.requests.splice(queue.requests.end(), batch);
  lock.unlock();

  const std::size_t taken = post();

  lock.lock();
  withdraw(queue.requests, count - taken);
  if (queue.requests.size() >= deep_queue) queue.kept_deep->store(true);
  // A QP that is destroyed takes the completions of an SRQ's receives with it.
  while (queue.requests.size() > 4 * std::size_t{queue.asked_depth} + deep_queue &&
         !queue.requests.front().qp) {
    buffers_.remove(queue.requests.front());
    queue.requests.pop_front();
  }
}

}  // namespace softhca::preload::strict
