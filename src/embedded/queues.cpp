// Completion queues with their notifications, and shared receive queues.
#include "adapter/channel_events.hpp"
#include "adapter/completion_ring.hpp"
#include "embedded/states.hpp"
#include "transport/verdict.hpp"

namespace softhca {
namespace embedded {
namespace {

/// A QP keeps only its latest failure, which may have replaced the one behind this completion.
Reason reason_behind(const Completion& completion, const adapter::QpRecord& qp) {
  const Diagnosis known = diagnosis_of(qp);
  if (completion.status == Status::flushed) {
    return known.receive_failure.is<reasons::None>() ? known.send_failure : known.receive_failure;
  }
  if (completion.is_receive) return known.receive_failure;
  return transport::requester_status(known.send_failure) == completion.status ? known.send_failure
                                                                              : Reason{};
}

/// The latest moment, up to `now`, at which the clock's low bits were as polled.
Instant whole_time(const adapter::Polled& polled, Instant now) {
  const std::uint64_t mask = UINT64_MAX >> (64 - polled.clock_bits);
  const auto ticks = static_cast<std::uint64_t>(now.time_since_epoch().count());
  return now - Duration((ticks - polled.clock) & mask);
}

}  // namespace

// The engine signals with locks held, so the callback has to wait for a step.
CqState::CqState(Device& on)
    : StateOf(on), channel(on.runtime.core().open_channel([this] {
        schedule(Instant{}, &CqState::deliver_notifications);
      })) {}

CqState::~CqState() { device.runtime.core().close_channel(channel); }

void CqState::schedule(Instant when, std::function<void(CqState&)> action) {
  device.runtime.core().schedule(when, [runtime = device.runtime.weak_from_this(),
                                        weak = weak_from_this(), action = std::move(action)] {
    // The action may drop every handle, and the fabric must outlive the CQ.
    const std::shared_ptr<Runtime> keep = runtime.lock();
    if (const auto cq = weak.lock()) action(static_cast<CqState&>(*cq));
  });
}

void CqState::deliver_notifications() {
  adapter::ChannelEvents events(channel);
  events.add(get().number());
  std::uint32_t waiting = 0;
  while (events.take(device.adapter.state()) != nullptr) ++waiting;
  notifications += waiting;
  for (; waiting != 0 && callback; --waiting) {
    // A copy, since it may replace itself.
    const std::function<void()> listener = callback;
    listener();
  }
}

void CqState::arm(Notify notify) {
  if (notify == Notify::none) return;
  queue->arm(notify, notifications);
  if (device.runtime.core().engine().arm(device.adapter.state(), get().record(), notify)) return;
  schedule(device.runtime.soon(), [notify](CqState& cq) { cq.arm(notify); });
}

std::optional<Completion> CqState::poll() {
  std::optional<adapter::Polled> polled = queue->poll();
  if (!polled) return std::nullopt;
  Completion& completion = polled->completion;
  if (polled->clock_bits != 0)
    completion.timestamp = whole_time(*polled, device.runtime.core().now());
  if (Sender& sender = completion.sender; device.adapter.state().closed_network) {
    // The entry has the GID, or else the number of an address handle in place of the LID.
    const std::uint32_t number = raw(std::exchange(sender.lid, {}));
    if (number != 0 && number < adapter::address_capacity) {
      sender.gid = device.adapter.state().addresses[number].address.global->destination;
    }
  }
  // An XRC target may have gone since.
  const adapter::QpRecord& qp = device.adapter.state().qp(raw(completion.qp));
  if (qp.identity.load() != raw(completion.qp)) return completion;
  completion.qp = qp.connection.parameters.number;
  if (completion.status != Status::success) completion.reason = reason_behind(completion, qp);
  return completion;
}

}  // namespace embedded

Result<CompletionQueue> Adapter::create_cq(const CqOptions& options) const {
  SOFTHCA_TRY(state().admit(fabric::Verb::create_cq));
  const auto cq = state().runtime.make<embedded::CqState>(state());
  SOFTHCA_LET(queue, state().driver->make_cq(options.entries, options.timestamps));
  cq->queue = std::move(queue);
  // The state outlives the adapter's object, so this pointer need not own it.
  const std::shared_ptr<adapter::CompletionChannel> channel(std::shared_ptr<void>(), cq.get());
  SOFTHCA_TRY(cq->create<adapter::CompletionQueue>(adapter::CqOptions{
      .layout = cq->queue->layout(), .channel = channel, .timestamps = options.timestamps}));
  return CompletionQueue(cq);
}

std::uint32_t CompletionQueue::number() const { return raw(state().get().number()); }
std::uint32_t CompletionQueue::capacity() const { return state().queue->layout().capacity; }

std::optional<Completion> CompletionQueue::poll() const {
  if (auto completion = state().poll()) return completion;
  const CompletionQueue keep = *this;
  keep.state().device.runtime.catch_up();
  return keep.state().poll();
}

std::optional<Completion> CompletionQueue::wait(Duration limit) const {
  const CompletionQueue keep = *this;
  embedded::CqState& cq = keep.state();
  std::optional<Completion> completion = cq.poll();
  if (!completion) {
    const auto arrived = [&] { return (completion = cq.poll()).has_value(); };
    cq.device.runtime.run(arrived, cq.device.runtime.after(limit));
  }
  return completion;
}

void CompletionQueue::arm(Notify notify) const { state().arm(notify); }

void CompletionQueue::on_notification(std::function<void()> callback) const {
  state().callback = std::move(callback);
}

Result<> CompletionQueue::resize(std::uint32_t entries) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::resize_cq));
  SOFTHCA_LET(layout, state().queue->begin_resize(entries));
  const Result<> switched = state().get().resize(layout);
  state().queue->end_resize(switched.has_value());
  return switched;
}

Result<SharedReceiveQueue> ProtectionDomain::create_srq(const SrqOptions& options) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::create_srq));
  embedded::Device& device = state().device;
  const auto srq = device.runtime.make<embedded::SrqState>(device);
  SOFTHCA_LET(domain, srq->use(*this));
  SOFTHCA_LET(xrc_domain, srq->use(options.xrc_domain));
  SOFTHCA_LET(cq, srq->use(options.cq));
  if ((xrc_domain == nullptr) != (cq == nullptr)) {
    return refuse(reasons::NoSuchObject{
        cq == nullptr ? ObjectKind::completion_queue : ObjectKind::xrc_domain, 0});
  }
  SOFTHCA_LET(queue, device.driver->make_srq(options.requests, options.segments,
                                             cq != nullptr ? cq->queue.get() : nullptr));
  srq->queue = std::move(queue);
  SOFTHCA_LET(created, srq->create<adapter::SharedReceiveQueue>(
                           adapter::SrqOptions{.domain = object_of(domain),
                                               .layout = srq->queue->layout(),
                                               .xrc_domain = object_of(xrc_domain),
                                               .cq = object_of(cq),
                                               .user_handle = address_of(srq.get())}));
  srq->queue->start(created->number());
  return SharedReceiveQueue(srq);
}

Srqn SharedReceiveQueue::number() const { return state().get().number(); }
std::uint32_t SharedReceiveQueue::requests() const { return state().queue->layout().requests; }
std::uint32_t SharedReceiveQueue::segments() const { return state().queue->layout().segments; }
std::uint32_t SharedReceiveQueue::limit() const { return state().get().record().limit.load(); }

Result<> SharedReceiveQueue::set_limit(std::uint32_t limit) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::modify_srq));
  return state().get().set_limit(limit);
}

Result<> SharedReceiveQueue::post_receive(const ReceiveRequest& request) const {
  SOFTHCA_TRY(state().device.admit(fabric::Verb::post_srq_recv));
  SOFTHCA_TRY(state().get().check_alive());
  SOFTHCA_TRY(at_most(Quantity::receive_segments, request.segments.size(), segments()));
  return state().queue->post_receive(request);
}

ChainResult SharedReceiveQueue::post_receives(std::span<const ReceiveRequest> requests) const {
  return embedded::post_each(requests,
                             [&](const ReceiveRequest& one) { return post_receive(one); });
}

}  // namespace softhca
