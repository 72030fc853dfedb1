// The privileged side: the same queues as a program's, written and read without the provider.
#include "adapter/driver.hpp"

#include "base/big_endian.hpp"
#include "base/result.hpp"
#include "model/placing.hpp"
#include "model/rxe/device.hpp"
#include "model/rxe/formats.hpp"

namespace softhca::model::rxe {
namespace {

/// Has `write` fill the next entry, and hands it over.
template <class Write>
Result<> post(const adapter::Ring& ring, Write write) {
  const RingView view = own_view(ring);
  const Queue queue(view);
  if (queue.full()) return refuse(reasons::QueueFull{ring.count - 1});
  write(view.entry(queue.producer()));
  queue.set_producer(queue.producer() + 1);
  return {};
}

void write_segments(std::byte* at, std::span<const Segment> segments) {
  store(at, DataHeader{.segments = static_cast<std::uint32_t>(segments.size())});
  at += sizeof(DataHeader);
  for (const Segment& segment : segments) {
    store(at, DataSegment{segment.address, segment.length, raw(segment.key)});
    at += sizeof(DataSegment);
  }
}

Result<> post_receive_to(const adapter::Ring& ring, const ReceiveRequest& request) {
  return post(ring, [&](std::byte* entry) {
    store(entry, request.id);
    write_segments(entry + offsetof(ReceiveEntry, data), request.segments);
  });
}

DatagramOperands operands_for(const Destination& to) {
  const GlobalRoute route = to.address.global.value_or(GlobalRoute{});
  return {.qp = raw(to.qp),
          .qkey = raw(to.qkey),
          .port = to.address.port,
          .gid = route.destination,
          .flow_label = route.flow_label,
          .gid_index = route.source_gid_index,
          .hop_limit = route.hop_limit,
          .traffic_class = route.traffic_class};
}

void write_operation(std::byte* entry, const SendRequest& request) {
  std::byte* operands = entry + sizeof(SendHeader);
  std::byte* data = entry + SendHeader::data_offset;
  const std::uint64_t address = raw(request.remote.address);
  const std::uint32_t rkey = raw(request.remote.key);
  const WindowBinding& bind = request.bind;
  write_segments(data, request.segments);
  store(operands, RemoteOperands{address, rkey});
  switch (request.opcode) {
    case Opcode::compare_and_swap:
      return store(operands, AtomicOperands{address, request.compare, request.swap_or_add, rkey});
    case Opcode::fetch_and_add:
      return store(operands, AtomicOperands{address, request.swap_or_add, 0, rkey});
    case Opcode::bind_window:
      return store(operands, BindOperands{bind.address, bind.length, raw(bind.region),
                                          raw(bind.key), raw(bind.key), raw(bind.access)});
    case Opcode::atomic_write:
      store(data, DataHeader{.length = sizeof request.swap_or_add});
      return store(data + sizeof(DataHeader), request.swap_or_add);
    case Opcode::flush:
      store(data, DataHeader{.length = request.flush_length.value_or(0)});
      return store(operands, FlushOperands{address, 0, rkey, FlushOperands::global,
                                           request.flush_length ? FlushOperands::range
                                                                : FlushOperands::whole_region});
    default: return;
  }
}

Completion completion_in(const CompletionEntry& entry) {
  Completion completion{.id = entry.wr_id,
                        .status = static_cast<Status>(entry.status),
                        .qp = Qpn{entry.qp_num},
                        .is_receive = entry.opcode >= completes_receive,
                        .opcode = Opcode{entry.reserved},
                        .length = entry.byte_len};
  if (!completion.is_receive || completion.status != Status::success) return completion;
  completion.sender = {.qp = Qpn{entry.src_qp}, .global = (entry.wc_flags & with_grh) != 0};
  if (has_immediate(completion.opcode)) completion.immediate = to_big_endian(entry.ex.imm_data);
  if ((entry.wc_flags & with_invalidate) != 0) {
    completion.invalidated = Rkey{entry.ex.invalidate_rkey};
  }
  return completion;
}

class DriverCq final : public adapter::DriverCq {
 public:
  DriverCq(const Device& model, adapter::PageSource& pages) : model_(model), pages_(pages) {}

  [[nodiscard]] const adapter::CqLayout& layout() const override { return ring_.layout; }

  std::optional<adapter::Polled> poll() override {
    const RingView ring = own_view(ring_.layout.ring);
    const Queue queue(ring);
    const std::uint32_t index = queue.consumer();
    if (queue.produced_from(index) == 0) return std::nullopt;
    const auto entry = load<CompletionEntry>(ring.entry(index));
    queue.set_consumer(index + 1);
    return adapter::Polled{completion_in(entry)};
  }

  /// The queue has no record of it: the doorbell says all.
  void arm(Notify /*notify*/, std::uint32_t /*events*/) override {}

  Result<adapter::CqLayout> begin_resize(std::uint32_t entries) override {
    SOFTHCA_LET(next, place<adapter::CqLayout>(
                          pages_, [&](ByteView at) { return model_.cq_layout(entries, at); }));
    next_ring_ = next;
    return next.layout;
  }

  void end_resize(bool switched) override {
    if (switched) ring_ = next_ring_;
    next_ring_ = {};
  }

  /// Entries that stay move towards the newest, so the adapter can go on appending meanwhile.
  void clean(std::uint32_t identity) const {
    const RingView ring = own_view(ring_.layout.ring);
    const Queue queue(ring);
    const std::uint32_t first = queue.consumer();
    std::uint32_t removed = 0;
    for (std::uint32_t index = first + queue.produced_from(first); index-- != first;) {
      const auto entry = load<CompletionEntry>(ring.entry(index));
      if (entry.qp_num == identity) {
        ++removed;
      } else {
        store(ring.entry(index + removed), entry);
      }
    }
    queue.set_consumer(first + removed);
  }

 private:
  const Device& model_;
  adapter::PageSource& pages_;
  Placed<adapter::CqLayout> ring_, next_ring_;
};

/// An entry is free as soon as a QP has taken it, and completions carry the request's id.
class DriverSrq final : public adapter::DriverSrq {
 public:
  explicit DriverSrq(Placed<adapter::SrqLayout> ring) : ring_(std::move(ring)) {}

  [[nodiscard]] const adapter::SrqLayout& layout() const override { return ring_.layout; }
  void start(Srqn /*number*/) override {}
  Result<> post_receive(const ReceiveRequest& request) override {
    return post_receive_to(ring_.layout.ring, request);
  }
  void give_back(std::uint32_t /*position*/) override {}

 private:
  Placed<adapter::SrqLayout> ring_;
};

class DriverQp final : public adapter::DriverQp {
 public:
  DriverQp(Placed<adapter::QpLayout> rings, const adapter::DriverQpOptions& options)
      : rings_(std::move(rings)),
        type_(options.shape.type),
        cqs_{static_cast<DriverCq*>(options.send_cq), static_cast<DriverCq*>(options.receive_cq)} {}
  ~DriverQp() override { clean(); }

  [[nodiscard]] const adapter::QpLayout& layout() const override { return rings_.layout; }
  void start(std::uint32_t identity) override { identity_ = identity; }
  /// The adapter has emptied the rings.
  void reset() override { clean(); }

  /// The device builds QP1's headers itself.
  Result<> post_send(const SendRequest& request,
                     const adapter::BuiltHeaders* /*headers*/) override {
    const Opcode opcode = request.opcode;
    const auto* code = std::ranges::find(opcodes_by_code, opcode);
    if (code == opcodes_by_code.end() || opcode == Opcode::no_op) {
      return refuse(reasons::InvalidValue{Quantity::opcode, raw(opcode)});
    }
    return post(rings_.layout.send, [&](std::byte* entry) {
      store(entry, SendHeader{.id = request.id,
                              .opcode = static_cast<std::uint32_t>(code - opcodes_by_code.begin()),
                              .flags = (request.fenced ? SendHeader::fence : 0) |
                                       (request.signaled ? SendHeader::signaled : 0) |
                                       (request.solicited ? SendHeader::solicited : 0),
                              .immediate = has_immediate(opcode) ? to_big_endian(request.immediate)
                                                                 : raw(request.invalidate)});
      write_operation(entry, request);
      if (is_datagram(type_)) store(entry + sizeof(SendHeader), operands_for(request.to));
    });
  }

  Result<> post_receive(const ReceiveRequest& request) override {
    return post_receive_to(rings_.layout.receive, request);
  }

 private:
  void clean() const {
    for (const DriverCq* cq : cqs_) cq->clean(identity_);
  }

  Placed<adapter::QpLayout> rings_;
  QpType type_;
  std::array<DriverCq*, 2> cqs_;
  std::uint32_t identity_ = 0;
};

class Driver final : public adapter::Driver {
 public:
  Driver(const Device& model, adapter::PageSource& pages) : model_(model), pages_(pages) {}

  Result<std::unique_ptr<adapter::DriverCq>> make_cq(std::uint32_t entries,
                                                     bool /*timestamps*/) override {
    auto cq = std::make_unique<DriverCq>(model_, pages_);
    SOFTHCA_TRY(cq->begin_resize(entries));
    cq->end_resize(true);
    return cq;
  }

  Result<std::unique_ptr<adapter::DriverSrq>> make_srq(std::uint32_t requests,
                                                       std::uint32_t segments,
                                                       adapter::DriverCq* /*xrc_cq*/) override {
    SOFTHCA_LET(ring, place<adapter::SrqLayout>(pages_, [&](ByteView at) {
                  return model_.srq_layout(std::max(requests, 1U), segments, at);
                }));
    return std::make_unique<DriverSrq>(ring);
  }

  Result<std::unique_ptr<adapter::DriverQp>> make_qp(
      const adapter::DriverQpOptions& options) override {
    if (options.large_send) return refuse(reasons::Unsupported{Quantity::qp_flags, 1});
    adapter::QpShape shape = options.shape;
    QpCapacity& capacity = shape.capacity;
    for (std::uint32_t* size : {&capacity.send_requests, &capacity.receive_requests,
                                &capacity.send_segments, &capacity.receive_segments}) {
      *size = std::max(*size, 1U);
    }
    SOFTHCA_LET(rings, place<adapter::QpLayout>(
                           pages_, [&](ByteView at) { return model_.qp_layout(shape, at); }));
    return std::make_unique<DriverQp>(rings, options);
  }

 private:
  const Device& model_;
  adapter::PageSource& pages_;
};

}  // namespace

std::unique_ptr<adapter::Driver> Device::open_driver(adapter::PageSource& pages) const {
  return std::make_unique<Driver>(*this, pages);
}

}  // namespace softhca::model::rxe
