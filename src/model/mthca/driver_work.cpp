// Privileged queue pairs and shared receive queues, and the writing of their entries.
#include "base/result.hpp"
#include "model/connectx/driver.hpp"
#include "model/mthca/driver.hpp"
#include "model/mthca/geometry.hpp"
#include "transport/burst.hpp"

namespace softhca::model::mthca {
namespace {

template <class Segment>
void put(std::byte*& at, const Segment& segment) {
  store(at, segment);
  at += sizeof segment;
}

void put_data(std::byte*& at, std::span<const Segment> segments) {
  for (const Segment& segment : segments) {
    if (segment.length != 0)
      put(at, DataSegment{segment.length, raw(segment.key), segment.address});
  }
}

void put_inline(std::byte*& at, ByteView bytes) {
  const auto length = static_cast<std::uint32_t>(bytes.size());
  store(at, Be32(DataSegment::inlined | length));
  std::ranges::copy(bytes, at + inline_header);
  at += in_whole_units(inline_header + length);
}

void write_receive(const RingView& ring, std::uint32_t index, std::span<const Segment> segments) {
  std::byte* entry = ring.entry(index);
  write_scatter_list(entry + sizeof(Header), entry + (1U << ring.log_stride), segments);
}

Result<> check_gather_list(const SendRequest& request) {
  // An atomic's own segment takes the room of a second one.
  if (transport::is_atomic(request.opcode)) {
    SOFTHCA_TRY(at_most(Quantity::send_segments, request.segments.size(), 1));
  }
  for (const Segment& segment : request.segments) {
    if (segment.length >= DataSegment::inlined) {
      return refuse(reasons::BadMessageLength{segment.length, DataSegment::inlined - 1});
    }
  }
  return {};
}

/// Leaves the entry's link alone, which is the next request's. Returns the entry's size.
std::uint32_t write_send(std::byte* entry, QpType type, const SendRequest& request,
                         const adapter::BuiltHeaders* headers) {
  std::byte* at = entry + sizeof(Link);
  put(at, Be32(bit_if(request.signaled, Header::signaled) |
               bit_if(request.solicited, Header::solicited)));
  put(at, Be32(request.immediate));
  if (headers != nullptr) {
    put_inline(at, headers->packed.view());
  } else if (type == QpType::ud) {
    DatagramSegment segment = datagram_segment(request.to);
    segment.gid_index += static_cast<std::uint8_t>((segment.port - 1) * gids_per_port);
    put(at, segment);
  } else if (!transport::traits(request.opcode).sends) {
    put(at, RemoteSegment{raw(request.remote.address), raw(request.remote.key)});
    if (transport::is_atomic(request.opcode)) {
      put(at, AtomicSegment{request.swap_or_add, request.compare});
    }
  }
  put_data(at, request.segments);
  return static_cast<std::uint32_t>(at - entry);
}

}  // namespace

Result<adapter::Pages> Driver::place(std::initializer_list<adapter::Ring*> rings) {
  std::uint64_t size = 0;
  for (const adapter::Ring* ring : rings) size = std::max(size, ring->entry_range().end);
  SOFTHCA_LET(buffer, pages.allocate(size + rings.size() * record_size));
  std::uint64_t record = address_of(buffer.get()) + size;
  for (adapter::Ring* ring : rings) {
    if (ring->count == 0) continue;
    ring->entries += address_of(buffer.get());
    ring->record = std::exchange(record, record + record_size);
    ring->record_size = sizeof(Be32);
  }
  return buffer;
}

Result<std::unique_ptr<adapter::DriverSrq>> Driver::make_srq(std::uint32_t requests,
                                                             std::uint32_t segments,
                                                             adapter::DriverCq* xrc_cq) {
  if (xrc_cq != nullptr) {
    return refuse(reasons::Unsupported{Quantity::qp_type, raw(QpType::xrc_target)});
  }
  SOFTHCA_LET(layout, size_srq(model.limits(), std::max(requests, 1U), std::max(segments, 1U)));
  SOFTHCA_LET(buffer, place({&layout.ring}));
  return std::make_unique<DriverSrq>(buffer, layout);
}

Result<std::unique_ptr<adapter::DriverQp>> Driver::make_qp(
    const adapter::DriverQpOptions& options) {
  if (options.large_send) {
    return refuse(reasons::Unsupported{Quantity::opcode, raw(Opcode::large_send)});
  }
  // Inline data is for users only.
  adapter::QpShape shape = options.shape;
  SOFTHCA_TRY(at_most(Quantity::inline_bytes, shape.capacity.inline_bytes, 0));
  if (shape.shared_receives) shape.capacity.receive_requests = shape.capacity.receive_segments = 0;
  SOFTHCA_LET(layout, size_qp(model.limits(), shape));
  layout.granted.inline_bytes = 0;
  if (shape.shared_receives) layout.granted.receive_segments = 0;
  SOFTHCA_LET(buffer, place({&layout.receive, &layout.send}));
  return std::make_unique<DriverQp>(*this, options, buffer, layout);
}

DriverSrq::DriverSrq(adapter::Pages pages, const adapter::SrqLayout& layout)
    : pages_(std::move(pages)), layout_(layout), ring_(own_view(layout.ring)), ids_(ring_.count) {
  for (std::uint32_t slot = 1; slot < ring_.count; ++slot) DriverSrq::give_back(slot);
}

Result<> DriverSrq::post_receive(const ReceiveRequest& request) {
  if (head_ == tail_) return refuse(reasons::QueueFull{layout_.requests});
  write_receive(ring_, head_, request.segments);
  ids_[head_] = request.id;
  head_ = slot_at(ring_, load<Link>(ring_.entry(head_)).offset());
  connectx::publish(ring_.record, ++posted_ & posted_mask);
  return {};
}

void DriverSrq::give_back(std::uint32_t position) {
  store(ring_.entry(tail_), Link{offset_of(ring_, position), 0});
  tail_ = position % ring_.count;
}

std::uint64_t DriverSrq::complete(std::uint32_t offset) {
  const std::uint32_t slot = slot_at(ring_, offset);
  give_back(slot);
  return ids_[slot];
}

Result<> DriverQp::Queue::check_room() const {
  if (head - tail >= ring.count) return refuse(reasons::QueueFull{ring.count});
  return {};
}

void DriverQp::Queue::publish(std::uint64_t id) {
  ids[head % ring.count] = id;
  connectx::publish(ring.record, ++head & posted_mask);
}

DriverQp::DriverQp(Driver& driver, const adapter::DriverQpOptions& options, adapter::Pages pages,
                   const adapter::QpLayout& layout)
    : driver_(driver),
      type_(options.shape.type),
      send_cq_(static_cast<DriverCq*>(options.send_cq)),
      receive_cq_(static_cast<DriverCq*>(options.receive_cq)),
      srq_(static_cast<DriverSrq*>(options.srq)),
      pages_(std::move(pages)),
      layout_(layout),
      sends_(layout.send),
      receives_(layout.receive) {
  // A zeroed first entry would seem to link to itself.
  if (const RingView& ring = sends_.ring; ring.count != 0) {
    store(ring.entry(0), Link{offset_of(ring, 1), 0});
  }
}

DriverQp::~DriverQp() {
  if (identity_ == 0) return;
  clean_cqs();
  driver_.qps.erase(identity_);
}

void DriverQp::start(std::uint32_t identity) {
  identity_ = identity;
  driver_.qps[identity] = this;
}

void DriverQp::clean_cqs() {
  send_cq_->clean(identity_, srq_);
  if (receive_cq_ != send_cq_) receive_cq_->clean(identity_, srq_);
}

void DriverQp::reset() {
  clean_cqs();
  for (Queue* queue : {&sends_, &receives_}) {
    queue->head = queue->tail = 0;
    if (queue->ring.count != 0) connectx::publish(queue->ring.record, 0);
  }
}

Result<> DriverQp::post_send(const SendRequest& request, const adapter::BuiltHeaders* headers) {
  const std::optional<std::uint8_t> code = codes_by_opcode[raw(request.opcode)];
  if (!code) return refuse(reasons::OpcodeNotAllowed{request.opcode, type_});
  SOFTHCA_TRY(sends_.check_room());
  SOFTHCA_TRY(check_gather_list(request));
  const RingView& ring = sends_.ring;
  const std::uint32_t size = write_send(ring.entry(sends_.head), type_, request, headers);
  link_in(ring.entry(sends_.head - 1))
      .store({offset_of(ring, sends_.head) | *code,
              Link::has_doorbell | bit_if(request.fenced, Link::fence) | size / unit});
  sends_.publish(request.id);
  return {};
}

Result<> DriverQp::post_receive(const ReceiveRequest& request) {
  SOFTHCA_TRY(receives_.check_room());
  write_receive(receives_.ring, receives_.head, request.segments);
  receives_.publish(request.id);
  return {};
}

std::optional<std::uint64_t> DriverQp::complete(bool is_send, std::uint32_t offset) {
  if (!is_send && srq_ != nullptr) return srq_->complete(offset);
  Queue& queue = is_send ? sends_ : receives_;
  const std::uint32_t slot = slot_at(queue.ring, offset);
  const std::uint32_t unsignaled = (slot - queue.tail) & (queue.ring.count - 1);
  if (unsignaled >= queue.head - queue.tail) return std::nullopt;
  queue.tail += unsignaled + 1;
  return queue.ids[slot];
}

}  // namespace softhca::model::mthca
