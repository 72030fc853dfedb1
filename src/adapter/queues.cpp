#include "adapter/queues.hpp"

#include "adapter/completion_ring.hpp"

namespace softhca::adapter {

Ring placed(const Context& context, Ring ring, RingKind kind, std::uint32_t number) {
  ring.unshared = context.unshared;
  if (ring.record_is_doorbell && ring.record == 0) {
    ring.record = context.doorbell_pages + context.adapter().model().doorbell_offset(kind, number);
  }
  return ring;
}

Result<RingView> open_ring(const Context& context, const Ring& ring) {
  if (ring.count == 0) return RingView{};
  // No program has the first page, and a record at 0 would pass for none.
  if (ring.entries < page_size() || (ring.record == 0 && ring.record_size != 0)) {
    return refuse(reasons::InvalidValue{Quantity::queue_address, ring.entries});
  }
  for (const memory::AddressRange range : {ring.entry_range(), ring.record_range()}) {
    if (range.begin % 4 != 0 || range.end < range.begin || range.end > memory::shared_file_size ||
        range.size() > memory::Space::contiguous_bytes) {
      return refuse(reasons::InvalidValue{Quantity::queue_address, range.begin});
    }
  }
  const RingView view = context.adapter().site().view(context.owner(), ring);
  if (!view) return refuse(reasons::SystemError{ENOMEM});
  if (view.record != nullptr) std::memset(view.record, 0, ring.record_size);
  return view;
}

CompletionQueue::~CompletionQueue() {
  if (number_.value() != 0) adapter().cqs.erase(number());
}

Result<> CompletionQueue::create(const CqOptions& options) {
  if (options.timestamps && !adapter().limits().timestamps) {
    return refuse(reasons::Unsupported{Quantity::flags, 1});
  }
  if (options.ignore_overrun && !adapter().limits().ignorable_overrun) {
    return refuse(reasons::Unsupported{Quantity::flags, 2});
  }
  if (options.layout.arm_record != 0) {
    Ring asking = options.layout.ring;
    asking.unshared = context().unshared;
    asking.record = options.layout.arm_record;
    asking.record_size = CqLayout::arm_record_size;
    SOFTHCA_TRY(open_ring(context(), asking));
  }
  SOFTHCA_LET(taken, Number::take(adapter().cq_numbers, &adapter().cq_memory));
  const Ring entries = placed(context(), options.layout.ring, RingKind::completion, taken.value());
  SOFTHCA_LET(ring, open_ring(context(), entries));
  number_ = std::move(taken);
  channel_ = options.channel;
  user_handle = options.user_handle;
  adapter().model().codec().clear_completions(ring, 0);

  CqRecord& cq = *std::construct_at(&record());
  cq.capacity = options.layout.capacity;
  cq.ring = entries;
  cq.arm_record = options.layout.arm_record;
  cq.owner = context().owner();
  cq.timestamps = options.timestamps;
  cq.ignores_overrun = options.ignore_overrun || options.layout.index_may_lag;
  cq.user_handle = options.user_handle;
  cq.channel = channel_ ? channel_->id() : ChannelId::none;
  adapter().cqs.emplace(number(), this);
  return {};
}

Result<> CompletionQueue::resize(CqLayout layout) {
  SOFTHCA_TRY(check_alive());
  layout.ring.unshared = context().unshared;
  SOFTHCA_LET(ring, open_ring(context(), layout.ring));
  if (layout.ring.record == 0) {
    layout.ring.unshared.record = record().ring.unshared.record;
    layout.ring.record = record().ring.record;
    layout.ring.record_size = record().ring.record_size;
  }
  CompletionRing locked(adapter().site(), adapter().state(), adapter().model().codec(), record());
  if (!locked) return refuse(reasons::Busy{});
  return locked.resize(layout, ring);
}

Result<> CompletionQueue::retire() {
  record().channel.store(ChannelId::none);
  const CqEvents events = record().events.exchange({});
  delivered_ = events.delivered;
  if (channel_) channel_->withdraw(events.waiting);
  return {};
}

SharedReceiveQueue::~SharedReceiveQueue() {
  if (number_.value() == 0) return;
  record().live.store(false);
  adapter().srqs.erase(number());
}

Result<> SharedReceiveQueue::create(const SrqOptions& options) {
  layout_ = options.layout;
  layout_.ring.unshared = context().unshared;
  SOFTHCA_LET(ring, open_ring(context(), layout_.ring));
  adapter().model().clear_requests(ring);
  SOFTHCA_LET(taken, Number::take(adapter().srq_numbers, &adapter().srq_memory));
  number_ = std::move(taken);
  domain_ = Use(options.domain);
  xrc_domain_ = Use(options.xrc_domain);
  cq_ = Use(options.cq);
  user_handle = options.user_handle;

  SrqRecord& srq = *std::construct_at(&record());
  srq.owner = context().owner();
  srq.domain = domain_->number();
  if (xrc()) {
    srq.xrc_domain = xrc_domain_->number();
    srq.cq = cq_->number();
    cq_->record().takes_receives = true;
  }
  srq.ring = layout_.ring;
  srq.completion_handle = layout_.completion_handle;
  srq.live.store(true);
  adapter().srqs.emplace(number(), this);
  return {};
}

Result<> SharedReceiveQueue::set_limit(std::uint32_t limit) {
  SOFTHCA_TRY(check_alive());
  SOFTHCA_TRY(at_most(Quantity::srq_limit, limit, layout_.requests));
  record().limit.store(limit);
  return {};
}

Result<> SharedReceiveQueue::resize(const SrqLayout& layout, std::optional<std::uint32_t> limit) {
  const auto move = [&]() -> Result<> {
    SOFTHCA_TRY(check_alive());
    SOFTHCA_TRY(at_most(Quantity::srq_limit, limit.value_or(record().limit), layout.requests));
    SOFTHCA_LET(to, open_ring(context(), layout.ring));
    const RingView from = adapter().site().view(context().owner(), layout_.ring);
    const std::uint32_t consumed = record().cursor.load().consumed;
    SOFTHCA_TRY(at_most(Quantity::receive_requests,
                        adapter().model().codec().receives_posted(from, consumed),
                        layout.requests));
    adapter().model().move_receives(from, to, consumed);
    layout_.ring = record().ring = layout.ring;
    layout_.requests = layout.requests;
    if (limit) record().limit.store(*limit);
    return {};
  };
  // Executors keep off an SRQ that is not live.
  SOFTHCA_TRY(retire());
  grace_.reset();
  const Result<> moved = move();
  record().live.store(true);
  return moved;
}

/// No QP refers to an XRC SRQ: packets name it, as they name a key.
Result<> SharedReceiveQueue::retire() {
  record().live.store(false);
  memory::Commons& commons = adapter().site().fabric.state().commons;
  if (!grace_) {
    grace_.emplace(commons.processes, commons.leases,
                   claim_on_srq(adapter().state().index, number()));
  }
  if (!grace_->over()) return refuse(reasons::Busy{});
  return {};
}

}  // namespace softhca::adapter
