// The FastLinQ's privileged queues. Their completions name QPs by number.
#include "adapter/driver.hpp"

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "base/result.hpp"
#include "model/qedr/device.hpp"
#include "model/qedr/formats.hpp"
#include "transport/burst.hpp"

namespace softhca::model::qedr {
namespace {

/// A chain's memory, with its record after it.
struct Chain {
  adapter::Pages pages;
  RingView view;
  /// Of the next element to write.
  std::uint32_t position = 0;

  Result<> allocate(adapter::PageSource& source, adapter::Ring& ring) {
    if (ring.count == 0) return {};
    const std::uint64_t size = ring.entry_range().size();
    SOFTHCA_LET(allocated, source.allocate(size + ring.record_size));
    pages = allocated;
    ring.entries = address_of(pages.get());
    ring.record = ring.entries + size;
    view = {pointer_to(ring.entries), pointer_to(ring.record), ring.count, ring.log_stride};
    return {};
  }
};

class Qp;
class Srq;

struct Driver final : adapter::Driver {
  explicit Driver(adapter::PageSource& source) : pages(source) {}

  Result<std::unique_ptr<adapter::DriverCq>> make_cq(std::uint32_t entries,
                                                     bool timestamps) override;
  Result<std::unique_ptr<adapter::DriverSrq>> make_srq(std::uint32_t requests,
                                                       std::uint32_t segments,
                                                       adapter::DriverCq* xrc_cq) override;
  Result<std::unique_ptr<adapter::DriverQp>> make_qp(
      const adapter::DriverQpOptions& options) override;

  adapter::PageSource& pages;
  std::unordered_map<std::uint64_t, Qp*> qps;
};

class Cq final : public adapter::DriverCq {
 public:
  Cq(Driver& driver, Chain chain, const adapter::CqLayout& layout)
      : driver_(driver), chain_(std::move(chain)), layout_(layout) {}

  [[nodiscard]] const adapter::CqLayout& layout() const override { return layout_; }
  std::optional<adapter::Polled> poll() override;
  void arm(Notify /*notify*/, std::uint32_t /*events*/) override {}
  Result<adapter::CqLayout> begin_resize(std::uint32_t entries) override {
    return refuse_resize(entries);
  }
  void end_resize(bool /*switched*/) override {}

  /// Removes a QP's unread entries, and returns how many were shared receives.
  std::uint32_t clean(std::uint32_t identity);

 private:
  [[nodiscard]] CompletionEntry entry_at(const CqPlace& place) const {
    return load<CompletionEntry>(element_at(chain_.view, place.position()));
  }
  void consume() {
    next_.advance(chain_.view);
    publish(chain_.view.record + offsetof(CqDoorbell, consumed), next_.index);
  }

  Driver& driver_;
  Chain chain_;
  adapter::CqLayout layout_;
  CqPlace next_{};
};

class Srq final : public adapter::DriverSrq {
 public:
  Srq(Chain chain, const adapter::SrqLayout& layout) : chain_(std::move(chain)), layout_(layout) {}

  [[nodiscard]] const adapter::SrqLayout& layout() const override { return layout_; }
  void start(Srqn /*number*/) override {}
  void give_back(std::uint32_t /*position*/) override { release(1); }
  void release(std::uint32_t receives) { outstanding_ -= std::min(receives, outstanding_); }

  Result<> post_receive(const ReceiveRequest& request) override {
    if (outstanding_ == layout_.requests) return refuse(reasons::QueueFull{layout_.requests});
    const auto count = static_cast<std::uint8_t>(request.segments.size());
    Walker walker(chain_.view, chain_.position);
    walker.write(SharedHead{request.id, count});
    for (const Segment& segment : request.segments) {
      walker.write(ScatterElement{segment.address, segment.length, raw(segment.key)});
    }
    chain_.position = walker.position();
    ++outstanding_;
    producers_ = {producers_.elements + 1 + count, producers_.requests + 1};
    publish(chain_.view.record, std::bit_cast<std::uint64_t>(producers_));
    return {};
  }

 private:
  Chain chain_;
  adapter::SrqLayout layout_;
  SharedProducers producers_{};
  std::uint32_t outstanding_ = 0;
};

/// One of a QP's two queues.
struct WorkQueue {
  Chain chain;
  /// What each outstanding request's completion says that its entry does not.
  std::deque<Completion> outstanding;
  std::uint16_t posted = 0;

  void ring(const Walker& after, const Completion& request) {
    chain.position = after.position();
    outstanding.push_back(request);
    publish(chain.view.record, std::bit_cast<std::uint32_t>(QueueDoorbell{.requests = ++posted}));
  }

  /// The last of the first `done` requests. Those before it have completed in silence.
  std::optional<Completion> complete(std::uint16_t done) {
    const auto left = static_cast<std::uint16_t>(posted - done);
    if (left >= outstanding.size()) return std::nullopt;
    const auto end = outstanding.end() - left;
    const Completion last = *std::prev(end);
    outstanding.erase(outstanding.begin(), end);
    return last;
  }

  void reset() {
    chain.position = posted = 0;
    outstanding.clear();
  }
};

class Qp final : public adapter::DriverQp {
 public:
  Qp(Driver& driver, const adapter::DriverQpOptions& options)
      : driver_(driver),
        type_(options.shape.type),
        cqs_{static_cast<Cq*>(options.send_cq), static_cast<Cq*>(options.receive_cq)},
        srq_(static_cast<Srq*>(options.srq)) {}
  ~Qp() override {
    if (driver_.qps.erase(identity_) != 0) clean_cqs();
  }

  Result<> create(const adapter::QpLayout& layout) {
    layout_ = layout;
    layout_.granted.send_segments = std::max(layout_.granted.send_segments, 1U);
    if (layout_.receive.count != 0) {
      layout_.granted.receive_segments = std::max(layout_.granted.receive_segments, 1U);
    }
    SOFTHCA_TRY(sends_.chain.allocate(driver_.pages, layout_.send));
    return receives_.chain.allocate(driver_.pages, layout_.receive);
  }

  [[nodiscard]] const adapter::QpLayout& layout() const override { return layout_; }
  void start(std::uint32_t identity) override {
    identity_ = identity;
    driver_.qps[identity] = this;
  }
  void reset() override {
    clean_cqs();
    sends_.reset();
    receives_.reset();
    previous_size_ = 0;
  }
  Result<> post_send(const SendRequest& request, const adapter::BuiltHeaders* headers) override;
  Result<> post_receive(const ReceiveRequest& request) override;
  std::optional<Completion> complete(const CompletionEntry& entry);

 private:
  void clean_cqs() {
    for (Cq* cq : cqs_) {
      const std::uint32_t shared = cq != nullptr ? cq->clean(identity_) : 0;
      if (srq_ != nullptr) srq_->release(shared);
    }
  }
  void write_operands(Walker& walker, const SendRequest& request) const;
  std::optional<Completion> complete_receive(const CompletionEntry& entry);

  Driver& driver_;
  QpType type_;
  std::array<Cq*, 2> cqs_;
  Srq* srq_;
  std::uint32_t identity_ = 0;
  adapter::QpLayout layout_;
  WorkQueue sends_, receives_;
  std::uint8_t previous_size_ = 0;
};

constexpr std::uint8_t flag_if(bool condition, std::uint8_t flag) { return condition ? flag : 0; }

void Qp::write_operands(Walker& walker, const SendRequest& request) const {
  if (type_ == QpType::gsi) {
    const Destination& to = request.to;
    const GlobalRoute route = to.address.global.value_or(GlobalRoute{});
    walker.write(DatagramElement{raw(to.qp), raw(to.qkey), route.flow_label, route.source_gid_index,
                                 route.hop_limit, route.traffic_class, to.address.service_level});
    walker.write(route.destination);
    return;
  }
  walker.write(RemoteElement{raw(request.remote.address), raw(request.remote.key)});
  if (transport::is_atomic(request.opcode)) {
    walker.write(AtomicElement{request.compare, request.swap_or_add});
  }
}

Result<> Qp::post_send(const SendRequest& request, const adapter::BuiltHeaders* /*headers*/) {
  const Opcode opcode = request.opcode;
  const auto* known = std::ranges::find(request_opcodes, opcode);
  if (known == request_opcodes.end()) return refuse(reasons::OpcodeNotAllowed{opcode, type_});
  if (sends_.outstanding.size() == layout_.granted.send_requests) {
    return refuse(reasons::QueueFull{layout_.granted.send_requests});
  }
  const RingView& chain = sends_.chain.view;
  const std::uint32_t start = sends_.chain.position;
  const bool local = opcode == Opcode::local_invalidate;
  SendHead head{.immediate_or_key = opcode == Opcode::send_with_invalidate ? raw(request.invalidate)
                                                                           : request.immediate,
                .xrc_srq = local ? raw(request.invalidate) : raw(request.srq),
                .type = static_cast<RequestType>(known - request_opcodes.begin()),
                .flags = static_cast<std::uint8_t>(flag_if(request.signaled, SendHead::signaled) |
                                                   flag_if(request.solicited, SendHead::solicited) |
                                                   flag_if(request.fenced, SendHead::fence)),
                .previous_size = previous_size_};
  Walker walker(chain, step(chain, start, 1));
  if (!local) {
    write_operands(walker, request);
    for (const Segment& segment : request.segments) {
      walker.write(GatherElement{segment.length, static_cast<std::uint32_t>(segment.address),
                                 static_cast<std::uint32_t>(segment.address >> 32),
                                 raw(segment.key)});
      head.length += segment.length;
    }
  }
  head.size = previous_size_ =
      static_cast<std::uint8_t>(step(chain, walker.position(), chain.count - start));
  store(element_at(chain, start), head);
  sends_.ring(walker, {.id = request.id, .opcode = opcode, .length = head.length});
  return {};
}

Result<> Qp::post_receive(const ReceiveRequest& request) {
  if (receives_.outstanding.size() == layout_.granted.receive_requests) {
    return refuse(reasons::QueueFull{layout_.granted.receive_requests});
  }
  // A list cannot be empty, but its one entry can.
  constexpr Segment nothing;
  const std::span segments =
      request.segments.empty() ? std::span(&nothing, 1) : std::span(request.segments);
  auto count = static_cast<std::uint32_t>(segments.size()) << ScatterElement::count_shift;
  Walker walker(receives_.chain.view, receives_.chain.position);
  for (const Segment& segment : segments) {
    // A key that the field cannot hold is no region's, and neither is 0.
    const std::uint32_t key =
        raw(segment.key) >> ScatterElement::count_shift == 0 ? raw(segment.key) : 0;
    walker.write(ScatterElement{segment.address, segment.length, key | std::exchange(count, 0)});
  }
  receives_.ring(walker, {.id = request.id});
  return {};
}

std::optional<Completion> Qp::complete_receive(const CompletionEntry& entry) {
  std::optional<Completion> done = Completion{.id = entry.sends_or_id};
  if (srq_ != nullptr) {
    srq_->release(1);
  } else {
    done = receives_.complete(entry.tail.receives_or_srq);
  }
  if (!done) return std::nullopt;
  done->status = receive_statuses[entry.tail.status % receive_statuses.size()];
  done->is_receive = true;
  done->length = entry.length;
  if ((entry.tail.flags & CompletionTail::immediate) != 0) {
    done->opcode = (entry.tail.flags & CompletionTail::written) != 0 ? Opcode::write_with_immediate
                                                                     : Opcode::send_with_immediate;
    done->immediate = entry.immediate_or_key;
  } else if ((entry.tail.flags & CompletionTail::invalidated) != 0) {
    done->opcode = Opcode::send_with_invalidate;
    done->invalidated = Rkey{entry.immediate_or_key};
  }
  if (type_ == QpType::gsi) {
    done->sender = {.qp = Qpn{entry.sender & raw(multicast_qpn)},
                    .service_level = static_cast<std::uint8_t>(entry.sender >> 24),
                    .global = true};
  }
  return done;
}

std::optional<Completion> Qp::complete(const CompletionEntry& entry) {
  const bool is_send = entry.tail.type() == CompletionType::send;
  std::optional<Completion> done =
      is_send ? sends_.complete(static_cast<std::uint16_t>(entry.sends_or_id))
              : complete_receive(entry);
  if (!done) return std::nullopt;
  if (is_send) done->status = send_statuses[entry.tail.status % send_statuses.size()];
  done->qp = Qpn{identity_};
  return done;
}

std::optional<adapter::Polled> Cq::poll() {
  while (next_.written(chain_.view)) {
    const CompletionEntry entry = entry_at(next_);
    consume();
    // An entry that answers no request has nothing to tell.
    const auto qp = driver_.qps.find(entry.handle);
    if (qp == driver_.qps.end()) continue;
    if (const auto completion = qp->second->complete(entry)) return adapter::Polled{*completion};
  }
  return std::nullopt;
}

/// Entries that stay move towards the newest, so the adapter can go on appending meanwhile.
std::uint32_t Cq::clean(std::uint32_t identity) {
  const RingView& chain = chain_.view;
  CqPlace from = next_;
  while (from.index - next_.index < chain.count && from.written(chain)) from.advance(chain);
  CqPlace to = from;
  std::uint32_t shared_receives = 0;
  while (from.index != next_.index) {
    from.go_back(chain);
    CompletionEntry entry = entry_at(from);
    if (entry.handle == identity) {
      if (entry.tail.type() == CompletionType::shared_receive) ++shared_receives;
      continue;
    }
    to.go_back(chain);
    if (from.toggle() != to.toggle()) entry.tail.flags ^= CompletionTail::toggle;
    store(element_at(chain, to.position()), entry);
  }
  while (next_.index != to.index) consume();
  return shared_receives;
}

Result<std::unique_ptr<adapter::DriverCq>> Driver::make_cq(std::uint32_t entries,
                                                           bool /*timestamps*/) {
  SOFTHCA_LET(layout, size_cq(entries));
  Chain chain;
  SOFTHCA_TRY(chain.allocate(pages, layout.ring));
  return std::make_unique<Cq>(*this, chain, layout);
}

Result<std::unique_ptr<adapter::DriverSrq>> Driver::make_srq(std::uint32_t requests,
                                                             std::uint32_t segments,
                                                             adapter::DriverCq* xrc_cq) {
  // As in Linux, XRC SRQs are for programs only.
  if (xrc_cq != nullptr) {
    return refuse(reasons::InvalidValue{Quantity::qp_type, raw(QpType::xrc_target)});
  }
  SOFTHCA_LET(layout, size_srq(std::max(requests, 1U), std::max(segments, 1U)));
  Chain chain;
  SOFTHCA_TRY(chain.allocate(pages, layout.ring));
  return std::make_unique<Srq>(chain, layout);
}

Result<std::unique_ptr<adapter::DriverQp>> Driver::make_qp(
    const adapter::DriverQpOptions& options) {
  SOFTHCA_LET(layout, size_qp(options.shape));
  auto qp = std::make_unique<Qp>(*this, options);
  SOFTHCA_TRY(qp->create(layout));
  return qp;
}

}  // namespace

std::unique_ptr<adapter::Driver> Device::open_driver(adapter::PageSource& pages) const {
  return std::make_unique<Driver>(pages);
}

}  // namespace softhca::model::qedr
