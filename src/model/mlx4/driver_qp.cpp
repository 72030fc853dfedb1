// A privileged QP's queues: their sizes, their indices, ownership and stamping.
#include <algorithm>

#include "base/result.hpp"
#include "model/mlx4/driver.hpp"

namespace softhca::model::mlx4 {
namespace {

/// How far the hardware reads ahead of the entry that it executes.
constexpr std::uint32_t prefetch_bytes = 2048;
/// A special QP's headers and its ICRC each take a gather entry.
constexpr std::uint32_t special_segments = 2;

std::uint32_t headroom_of(const adapter::Ring& ring) {
  return (prefetch_bytes >> ring.log_stride) + 1;
}

Result<> size_send_queue(const adapter::DriverQpOptions& options, const adapter::Limits& limits,
                         adapter::QpLayout& layout) {
  const QpCapacity& asked = options.shape.capacity;
  const QpType type = options.shape.type;
  const std::uint32_t fixed = fixed_segments_of(type, options.large_send);
  const std::uint32_t most_segments = limits.segments - (is_special(type) ? special_segments : 0);
  constexpr std::uint32_t inline_header = sizeof(Be32);
  SOFTHCA_TRY(at_most(Quantity::send_requests, asked.send_requests, limits.qp_requests));
  SOFTHCA_TRY(at_most(Quantity::send_segments, asked.send_segments, most_segments));
  SOFTHCA_TRY(
      at_most(Quantity::inline_bytes, asked.inline_bytes, max_send_entry - fixed - inline_header));

  const std::uint32_t size =
      fixed + std::max(asked.send_segments * unit, asked.inline_bytes + inline_header);
  adapter::Ring& ring = layout.send;
  ring.log_stride = std::max(log_of(size), min_log_send_stride);
  ring.count = std::bit_ceil(std::max(asked.send_requests, 1U) + headroom_of(ring));
  layout.granted.send_requests = ring.count - headroom_of(ring);
  layout.granted.send_segments =
      std::min((std::min(1U << ring.log_stride, max_send_entry) - fixed) / unit, most_segments);
  return {};
}

Result<> size_receive_queue(const adapter::QpShape& shape, const adapter::Limits& limits,
                            adapter::QpLayout& layout) {
  const QpCapacity& asked = shape.capacity;
  if (shape.shared_receives) return at_most(Quantity::receive_requests, asked.receive_requests, 0);
  if (!shape.has_receive_queue()) return {};
  SOFTHCA_TRY(at_most(Quantity::receive_requests, asked.receive_requests, limits.qp_requests));
  SOFTHCA_TRY(at_most(Quantity::receive_segments, asked.receive_segments, limits.segments));
  layout.granted.receive_segments = std::bit_ceil(asked.receive_segments);
  layout.receive = {.count = std::bit_ceil(asked.receive_requests),
                    .log_stride = log_of(layout.granted.receive_segments * unit),
                    .record_size = sizeof(Be32)};
  layout.granted.receive_requests = std::min(layout.receive.count, limits.qp_requests);
  return {};
}

/// Keeps the prefetcher from taking the first `size` bytes of an old entry for new ones.
void stamp_entry(std::byte* entry, std::uint32_t size) {
  for (std::uint32_t line = cache_line; line < size; line += cache_line) store(entry + line, stamp);
}

}  // namespace

Result<std::unique_ptr<adapter::DriverQp>> Driver::make_qp(
    const adapter::DriverQpOptions& options) {
  auto qp = std::make_unique<DriverQp>(*this, options);
  SOFTHCA_TRY(qp->create(options));
  return qp;
}

DriverQp::DriverQp(Driver& driver, const adapter::DriverQpOptions& options)
    : driver_(driver),
      type_(options.shape.type),
      send_cq_(static_cast<DriverCq*>(options.send_cq)),
      receive_cq_(static_cast<DriverCq*>(options.receive_cq)),
      srq_(static_cast<DriverSrq*>(options.srq)) {}

DriverQp::~DriverQp() {
  if (identity_ == 0) return;
  clean_cqs();
  driver_.qps.erase(identity_);
}

Result<> DriverQp::create(const adapter::DriverQpOptions& options) {
  SOFTHCA_TRY(size_receive_queue(options.shape, driver_.model.limits(), layout_));
  SOFTHCA_TRY(size_send_queue(options, driver_.model.limits(), layout_));
  const std::uint64_t size =
      layout_.send.entry_range().size() + layout_.receive.entry_range().size();
  SOFTHCA_LET(pages, driver_.pages.allocate(size + layout_.receive.record_size));
  pages_ = pages;
  place_queues(layout_, address_of(pages_.get()));
  if (layout_.receive.count != 0) layout_.receive.record = address_of(pages_.get()) + size;
  sends_.ids.resize(layout_.send.count);
  receives_.ids.resize(layout_.receive.count);
  prepare_rings();
  return {};
}

void DriverQp::start(std::uint32_t identity) {
  identity_ = identity;
  driver_.qps[identity] = this;
}

/// On the first lap, a set owner bit says that an entry is not the hardware's.
void DriverQp::prepare_rings() {
  const RingView ring = own_view(layout_.send);
  for (std::uint32_t index = 0; index < ring.count; ++index) {
    store(ring.entry(index), ControlSegment{.owner_and_opcode = ControlSegment::owner});
    stamp_entry(ring.entry(index), 1U << ring.log_stride);
  }
  if (layout_.receive.count != 0) publish(pointer_to(layout_.receive.record), 0);
  sends_.head = sends_.tail = receives_.head = receives_.tail = 0;
}

void DriverQp::clean_cqs() {
  send_cq_->clean(identity_, srq_);
  if (receive_cq_ != nullptr && receive_cq_ != send_cq_) receive_cq_->clean(identity_, srq_);
}

void DriverQp::reset() {
  clean_cqs();
  prepare_rings();
}

Result<> DriverQp::post_send(const SendRequest& request, const adapter::BuiltHeaders* headers) {
  const std::uint32_t depth = layout_.granted.send_requests;
  if (sends_.head - sends_.tail >= depth) return refuse(reasons::QueueFull{depth});
  const RingView ring = own_view(layout_.send);
  const std::uint32_t stride = 1U << ring.log_stride;

  // It is built aside, so that a refusal leaves the ring as it was.
  std::array<std::byte, max_send_entry> built;
  SOFTHCA_LET(size, build_send_entry({built.data(), std::min(stride, max_send_entry)}, type_,
                                     request, headers));
  const std::uint32_t index = sends_.head++;
  sends_.ids[index % ring.count] = request.id;
  std::byte* entry = ring.entry(index);
  std::memcpy(entry + sizeof(Be32), built.data() + sizeof(Be32), size - sizeof(Be32));
  publish(entry,
          load<Be32>(built.data()).get() | ((index & ring.count) != 0 ? ControlSegment::owner : 0));
  stamp_entry(ring.entry(index + headroom_of(layout_.send)), stride);
  return {};
}

Result<> DriverQp::post_receive(const ReceiveRequest& request) {
  const std::uint32_t depth = layout_.granted.receive_requests;
  if (receives_.head - receives_.tail >= depth) return refuse(reasons::QueueFull{depth});
  const RingView ring = own_view(layout_.receive);
  const std::uint32_t index = receives_.head++;
  receives_.ids[index % ring.count] = request.id;
  write_scatter_list(ring.entry(index), ring.entry(index) + (1U << ring.log_stride),
                     request.segments);
  publish(ring.record, receives_.head & receive_count_mask);
  return {};
}

std::optional<std::uint64_t> DriverQp::complete(bool is_send, std::uint16_t index) {
  if (!is_send && srq_ != nullptr) return srq_->complete(index);
  Queue& queue = is_send ? sends_ : receives_;
  const auto unsignaled = static_cast<std::uint16_t>(index - queue.tail);
  if (unsignaled >= queue.head - queue.tail) return std::nullopt;
  queue.tail += unsignaled;
  return queue.ids[queue.tail++ % queue.ids.size()];
}

}  // namespace softhca::model::mlx4
