#include "engine/queues.hpp"

#include "engine/counting.hpp"
#include "engine/tap/work_faults.hpp"

namespace softhca::engine {
namespace {

using adapter::Hold;

std::optional<std::uint64_t> timestamp_for(const Engine& engine, const adapter::CqRecord& cq) {
  if (!cq.timestamps) return std::nullopt;
  return engine.surroundings().now().time_since_epoch().count();
}

}  // namespace

[[gnu::noinline]] void SendSide::look_up_address(transport::SendRequest& request) const {
  const std::uint32_t number = raw(request.address_number);
  const adapter::AddressRecord& record = adapter_.addresses[number % adapter::address_capacity];
  if (number >= adapter::address_capacity || !record.live.load(std::memory_order_acquire) ||
      record.domain != qp_.connection.parameters.domain) {
    request.malformed = true;
    return;
  }
  request.target.datagram.address = record.address;
}

[[gnu::flatten]] bool SendSide::complete(const transport::Completion& completion) {
  return completion.status == Status::success ? push(completion) : complete_failed(completion);
}

[[gnu::cold, gnu::noinline]] bool SendSide::complete_failed(
    const transport::Completion& completion) {
  report_failure(completion);
  if (!push(completion)) return false;
  count_send_error(adapter_.port(qp_.port()), completion.status);
  return true;
}

bool SendSide::push(const transport::Completion& completion) {
  adapter::CqRecord& cq = adapter_.cq(qp_.send_cq);
  adapter::CqNews news{};
  {
    adapter::CompletionRing ring(engine_.site(), adapter_, model_, cq);
    if (!ring) return false;
    // Whoever sees the completion must find its entry free.
    release(completion.index + 1);
    news = ring.push(completion, {.qp = Qpn{qp_.identity.load(std::memory_order_relaxed)},
                                  .is_send = true,
                                  .timestamp = timestamp_for(engine_, cq),
                                  .handle = qp_.completion_handle});
  }
  if (news != adapter::CqNews::none) engine_.announce(adapter_, cq, news);
  return true;
}

bool SendSide::peek(std::uint32_t index, transport::SendRequest& request) {
  std::uint64_t notes = std::atomic_ref(qp_.sending.notes).load(std::memory_order_relaxed);
  adapter::RingView ring = ring_;
  ring.notes = &notes;
  return ring && model_.fetch_send(ring, index, qp_.connection.parameters.type, request);
}

adapter::SrqRecord* ReceiveSide::find_srq(Srqn number) {
  adapter::SrqRecord& srq = adapter_.srq(number);
  if (!xrc()) return &srq;
  lease_.claim(adapter::claim_on_srq(adapter_.index, number));
  const bool usable =
      raw(number) < adapter::srq_capacity && srq.live.load() && srq.xrc_domain == qp_.xrc_domain;
  return usable ? &srq : nullptr;
}

std::optional<memory::Domain> ReceiveSide::domain_of(Srqn srq) {
  const adapter::SrqRecord* record = find_srq(srq);
  return record != nullptr ? std::optional(record->domain) : std::nullopt;
}

/// A packet on a real link is in flight for a while, which forgives a receive posted a moment late.
[[gnu::cold, gnu::noinline]] bool ReceiveSide::await_receive(const adapter::RingView& ring,
                                                             std::uint32_t consumed) {
  const Duration flight_time = engine_.tuning().flight_time;
  if (flight_time == Duration{} || std::exchange(qp_.receiving.starved, true)) return false;
  const Instant arrival = monotonic_now() + flight_time;
  while (model_.receives_posted(ring, consumed) == 0) {
    if (monotonic_now() >= arrival) return false;
    spin_pause();
  }
  return true;
}

ReceiveSide::Found ReceiveSide::take_from_own_ring(transport::ReceiveRequest& request,
                                                   bool may_wait) {
  const adapter::RingView ring = view(qp_.owner, qp_.receive_ring);
  // What this process cannot map, the fabric's owner can.
  if (!ring) return qp_.receive_ring.count == 0 ? Found::empty : Found::busy;
  QpRecord::Receiving& receiving = qp_.receiving;
  const std::uint32_t consumed = receiving.hold.load(std::memory_order_relaxed).position;
  if (receiving.posted == consumed) {
    std::uint32_t posted = model_.receives_posted(ring, consumed);
    if (posted == 0 && may_wait && await_receive(ring, consumed)) posted = 1;
    if (!receiving.note_posted(consumed, posted)) return Found::empty;
  }
  fetch_own_receive(model_, qp_, ring, consumed, request);
  return Found::yes;
}

/// The dead holder's step counts if it moved the cursor.
[[gnu::cold, gnu::noinline]] void ReceiveSide::recover(adapter::SrqRecord& srq) {
  const std::uint32_t taker = srq.intent.qp.load();
  if (taker != 0 && srq.intent.before != srq.cursor.load().consumed) {
    adapter_.qp(taker).receiving.hold.store(srq.intent.hold);
  }
  srq.intent.qp.store(0);
}

ReceiveSide::Found ReceiveSide::pop(adapter::SrqRecord& srq, Srqn number,
                                    const adapter::RingView& ring) {
  const Locked locked(srq.lock, engine_.site().locker);
  if (!locked) return Found::busy;
  if (locked.inherited()) recover(srq);
  if (qp_.receiving.hold.load().from_srq) return Found::yes;

  const adapter::ReceiveCursor cursor = srq.cursor.load(std::memory_order_relaxed);
  const std::uint32_t limit = srq.limit.load(std::memory_order_relaxed);
  if (srq.posted - cursor.consumed <= limit) {
    srq.posted = cursor.consumed + model_.receives_posted(ring, cursor.consumed);
    if (srq.posted == cursor.consumed) return Found::empty;
  }
  const Hold hold{cursor.slot, static_cast<std::uint16_t>(number), true, false};
  if (srq.ring.reports_progress) {
    const adapter::RingView copy = engine_.site().view(qp_.owner, qp_.receive_ring);
    if (!copy) return Found::empty;
    std::memcpy(copy.entries, ring.entry(cursor.slot),
                std::size_t{1} << std::min(ring.log_stride, copy.log_stride));
  }
  srq.intent.before = cursor.consumed;
  srq.intent.hold = hold;
  srq.intent.qp.store(adapter_.index_of(qp_), std::memory_order_release);
  srq.cursor.store({cursor.consumed + 1, model_.next_shared_slot(ring, cursor.slot)},
                   std::memory_order_release);
  qp_.receiving.hold.store(hold, std::memory_order_release);
  srq.intent.qp.store(0, std::memory_order_release);
  if (srq.ring.reports_progress) model_.report_progress(ring, cursor.consumed + 1);

  if (srq.posted - (cursor.consumed + 1) < limit && srq.limit.exchange(0) != 0) [[unlikely]] {
    adapter_.srqs_to_attend.add(raw(number));
    engine_.delegate(adapter_, qp_);
  }
  return Found::yes;
}

ReceiveSide::Found ReceiveSide::pop_or_await(adapter::SrqRecord& srq, Srqn number,
                                             const adapter::RingView& ring) {
  Found found = pop(srq, number, ring);
  if (found == Found::empty && await_receive(ring, srq.cursor.load().consumed)) {
    found = pop(srq, number, ring);
  }
  if (found == Found::yes) qp_.receiving.starved = false;
  return found;
}

/// For an SRQ that reuses an entry as soon as it is taken, and that may be resized.
[[gnu::noinline]] ReceiveSide::Found ReceiveSide::take_copy(Srqn number,
                                                            transport::ReceiveRequest& request) {
  adapter::SrqRecord& srq = adapter_.srq(number);
  if (!qp_.receiving.hold.load(std::memory_order_relaxed).from_srq) {
    lease_.claim(adapter::claim_on_srq(adapter_.index, number));
    if (!srq.live.load()) return Found::busy;
    const adapter::RingView ring = engine_.site().view(srq.owner, srq.ring);
    const Found found = ring ? pop_or_await(srq, number, ring) : Found::empty;
    if (found != Found::yes) return found;
  }
  const adapter::RingView copy = engine_.site().view(qp_.owner, qp_.receive_ring);
  if (!copy) return Found::empty;
  model_.fetch_receive(copy, 0, true, request);
  request.domain = srq.domain;
  return Found::yes;
}

ReceiveSide::Found ReceiveSide::take_from_srq(Srqn number, transport::ReceiveRequest& request) {
  const Hold held = qp_.receiving.hold.load(std::memory_order_relaxed);
  adapter::SrqRecord* srq = find_srq(number);
  if (srq == nullptr || (held.from_srq && held.srq != raw(number))) return Found::bad_srq;
  if (srq->ring.reports_progress) return take_copy(number, request);
  const adapter::RingView ring = view(srq->owner, srq->ring);
  if (!ring) return Found::busy;
  if (!held.from_srq) {
    const Found found = pop_or_await(*srq, number, ring);
    if (found != Found::yes) return found;
  }
  model_.fetch_receive(ring, qp_.receiving.hold.load().position, true, request);
  request.domain = srq->domain;
  return Found::yes;
}

[[gnu::flatten, gnu::noinline]] ReceiveSide::Found ReceiveSide::take(
    Srqn srq, transport::ReceiveRequest& request) {
  if (qp_.receiving.hold.load(std::memory_order_relaxed).parked && !catch_up()) [[unlikely]] {
    return Found::busy;
  }
  if (!qp_.connection.parameters.shared_receives) return take_from_own_ring(request, true);
  return take_from_srq(xrc() ? srq : qp_.srq, request);
}

ReceiveSide::Found ReceiveSide::take_own(transport::ReceiveRequest& request) {
  if (!catch_up()) return Found::busy;
  if (!qp_.connection.parameters.shared_receives) return take_from_own_ring(request, false);
  const Hold held = qp_.receiving.hold.load();
  return held.from_srq ? take_from_srq(Srqn{held.srq}, request) : Found::empty;
}

Result<> ReceiveSide::check_taken() {
  if (!is_tapped(engine_.site().fabric, fabric::Tap::receives)) [[likely]] {
    return {};
  }
  return check_receive(engine_, adapter_, qp_);
}

bool ReceiveSide::push(transport::Completion& completion) {
  const Hold held = qp_.receiving.hold.load(std::memory_order_relaxed);
  if (!xrc()) return push(completion, held, adapter_.cq(qp_.receive_cq), std::nullopt);
  if (const adapter::SrqRecord* srq = find_srq(Srqn{held.srq})) {
    return push(completion, held, adapter_.cq(srq->cq), Srqn{held.srq});
  }
  qp_.receiving.hold.store({});
  return true;
}

bool ReceiveSide::push(transport::Completion& completion, Hold held, adapter::CqRecord& cq,
                       std::optional<Srqn> xrc_srq) {
  adapter::CqNews news{};
  {
    adapter::CompletionRing ring(engine_.site(), adapter_, model_, cq);
    if (!ring) return false;
    // Recovering the CQ may have shown that a dead process wrote this very completion.
    if (held.parked && !qp_.receiving.hold.load().parked) return true;
    if (qp_.receive_ring.reports_progress) {
      if (const adapter::RingView own = engine_.site().view(qp_.owner, qp_.receive_ring)) {
        model_.report_progress(own, held.position + 1);
      }
    }
    completion.index = held.position;
    news = ring.push(completion,
                     {.qp = Qpn{qp_.identity.load(std::memory_order_relaxed)},
                      .srq = xrc_srq,
                      .timestamp = timestamp_for(engine_, cq),
                      .handle = qp_.completion_handle,
                      .from_srq = held.from_srq},
                     &qp_, held.after_completion());
  }
  if (news != adapter::CqNews::none) engine_.announce(adapter_, cq, news);
  if (completion.status == Status::flushed)
    adapter_.port(qp_.port()).count(adapter::Count::rq_flushed);
  return true;
}

[[gnu::cold, gnu::noinline]] void ReceiveSide::park(const transport::Completion& completion) {
  qp_.receiving.parked = completion;
  Hold held = qp_.receiving.hold.load();
  held.parked = true;
  qp_.receiving.hold.store(held);
  engine_.delegate(adapter_, qp_);
}

[[gnu::flatten]] void ReceiveSide::complete(const transport::Completion& completion) {
  transport::Completion placed = completion;
  if (!push(placed)) park(placed);
}

[[gnu::cold, gnu::noinline]] bool ReceiveSide::catch_up() {
  // Taking a lock that a dead process held finishes its step.
  const Hold held = qp_.receiving.hold.load();
  const bool shared = qp_.connection.parameters.shared_receives;
  adapter::SrqRecord* srq = shared ? find_srq(xrc() ? Srqn{held.srq} : qp_.srq) : nullptr;
  if (srq != nullptr && srq->intent.qp.load() != 0) {
    const Locked locked(srq->lock, engine_.site().locker);
    if (!locked) return false;
    if (locked.inherited()) recover(*srq);
  }
  adapter::CqRecord& cq = adapter_.cq(xrc() && srq != nullptr ? srq->cq : qp_.receive_cq);
  if (cq.intent.qp.load() != 0 && !adapter::CompletionRing(engine_.site(), adapter_, model_, cq)) {
    return false;
  }
  return !qp_.receiving.hold.load().parked || push(qp_.receiving.parked);
}

}  // namespace softhca::engine
