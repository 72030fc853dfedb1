#include "adapter/work_queues.hpp"

namespace softhca::adapter {

WorkQueue::~WorkQueue() {
  drop_core();
  // A range with a gap takes no more.
  if (range_) range_->used = range_->size;
}

Result<> WorkQueue::create(ProtectionDomain& domain, CompletionQueue& cq, const WqLayout& layout) {
  std::shared_ptr<WqRange> range = context().wq_range.lock();
  if (!range || range->used == range->size) {
    SOFTHCA_LET(first, adapter().qp_numbers.reserve(layout.range, layout.range));
    context().wq_range = range =
        std::make_shared<WqRange>(adapter().qp_numbers, first, layout.range);
  } else if (layout.range != 1) {
    return refuse(reasons::InvalidValue{Quantity::qp_number, layout.range});
  }
  SOFTHCA_TRY(QueuePair::create({.type = QpType::raw_packet,
                                 .domain = &domain,
                                 .send_cq = &cq,
                                 .receive_cq = &cq,
                                 .layout = layout.queues,
                                 .reserved_index = range->first + range->used,
                                 .work_queue = true}));
  ++range->used;
  range_ = std::move(range);
  return {};
}

Result<> WorkQueue::change(std::optional<WqState> current, std::optional<WqState> wanted) {
  const WqState from = current.value_or(state_);
  const WqState to = wanted.value_or(from);
  if ((from == WqState::error && to == WqState::ready) ||
      (from == WqState::reset && to == WqState::error)) {
    return refuse(reasons::InvalidValue{Quantity::qp_state, raw(to)});
  }
  SOFTHCA_TRY(drive_qp(to));
  state_ = to;
  return {};
}

Result<> WorkQueue::move_to(PortNumber port) {
  if (port != port_) SOFTHCA_TRY(drive_qp(WqState::reset));
  port_ = port;
  return drive_qp(state_);
}

Result<> WorkQueue::drive_qp(WqState state) {
  const auto is_in = [&](QpState one) { return core().record().connection.state.load() == one; };
  if (state != WqState::ready) {
    if (is_in(QpState::reset)) return {};
    return modify({.state = state == WqState::error ? QpState::error : QpState::reset});
  }
  if (port_ != 0 && is_in(QpState::reset))
    SOFTHCA_TRY(modify({.state = QpState::init, .port = port_}));
  return is_in(QpState::init) ? modify({.state = QpState::rtr}) : Result<>{};
}

IndirectionTable::~IndirectionTable() {
  adapter().spreading_rows.release(first_row_, static_cast<std::uint32_t>(queues_.size()));
}

Result<> IndirectionTable::create(std::span<WorkQueue* const> queues) {
  SOFTHCA_TRY(at_most(Quantity::qp_number, queues.size(), adapter().limits().indirection_entries));
  std::uint64_t expected = queues.front()->core().identity() / queues.size() * queues.size();
  for (const WorkQueue* queue : queues) {
    if (queue->core().identity() != expected++ && !adapter().limits().free_indirection) {
      return refuse(reasons::InvalidValue{Quantity::qp_number, queue->core().identity()});
    }
  }
  SOFTHCA_LET(first, adapter().spreading_rows.reserve(static_cast<std::uint32_t>(queues.size())));
  first_row_ = first;
  for (WorkQueue* queue : queues) {
    adapter().state().steering.spreading_rows[first + queues_.size()] = queue->core().identity();
    queues_.emplace_back(queue);
  }
  return {};
}

bool IndirectionTable::overlaps(const IndirectionTable& other) const {
  return std::ranges::find_first_of(queues_, other.queues_, {}, &Use<WorkQueue>::get,
                                    &Use<WorkQueue>::get) != queues_.end();
}

}  // namespace softhca::adapter
