// The privileged side: the same queues as a program's, written and read without the provider.
#include "adapter/driver.hpp"

#include <map>

#include "model/efa/device.hpp"
#include "model/efa/formats.hpp"
#include "model/placing.hpp"
#include "transport/burst.hpp"

namespace softhca::model::efa {
namespace {

/// A work queue's requests, by the short ids that their entries carry.
class Requests {
 public:
  explicit Requests(std::uint32_t depth) : depth_(depth) {}

  /// `known` is what its completion will say, besides what the entry does.
  Result<std::uint16_t> add(const Completion& known) {
    if (posted_.size() == depth_) return refuse(reasons::QueueFull{depth_});
    while (!posted_.emplace(++last_id_, known).second) {
    }
    return last_id_;
  }
  Completion take(std::uint16_t id) {
    const auto found = posted_.extract(id);
    return found ? found.mapped() : Completion{};
  }
  void clear() { posted_.clear(); }

 private:
  std::uint32_t depth_;
  std::uint16_t last_id_ = 0;
  std::map<std::uint16_t, Completion> posted_;
};

void read_arrival(const std::byte* place, const CompletionEntry& entry, Completion& completion) {
  const bool immediate = (entry.head.flags & CompletionHead::has_immediate) != 0;
  completion.opcode = immediate ? Opcode::send_with_immediate : Opcode::send;
  completion.length = entry.length;
  completion.sender = {.qp = Qpn{entry.source_qp}, .lid = Lid{entry.address_handle}};
  if (immediate) completion.immediate = entry.immediate;
  if (entry.head.flags >> CompletionHead::operation_shift == raw(Operation::write)) {
    completion.opcode = Opcode::write_with_immediate;
    completion.length |= std::uint32_t{load<std::uint16_t>(place + sizeof entry)} << 16;
  } else if (completion.sender.lid == transport::no_address_handle) {
    completion.sender.gid = load<Gid>(place + sizeof entry);
  }
}

class DriverCq final : public adapter::DriverCq {
 public:
  explicit DriverCq(Placed<adapter::CqLayout> ring) : ring_(std::move(ring)) {
    ring_.layout.index_may_lag = false;
  }

  [[nodiscard]] const adapter::CqLayout& layout() const override { return ring_.layout; }

  std::optional<adapter::Polled> poll() override {
    const RingView ring = own_view(ring_.layout.ring);
    while (is_written(ring, consumed_)) {
      const std::byte* place = ring.entry(consumed_);
      const auto entry = load<CompletionEntry>(place);
      const auto queue = queues_.find({entry.qp, entry.head.flags & either_queue});
      std::optional<adapter::Polled> polled;
      if (queue != queues_.end()) polled = {completion_in(place, entry, *queue->second)};
      word_at(ring.record).store(static_cast<std::uint16_t>(++consumed_));
      if (polled) return polled;
    }
    return std::nullopt;
  }

  /// The caller tells the adapter, and the next poll would wipe it out.
  void arm(Notify /*notify*/, std::uint32_t /*events*/) override {}

  Result<adapter::CqLayout> begin_resize(std::uint32_t entries) override {
    return refuse(reasons::Unsupported{Quantity::cq_entries, entries});
  }
  void end_resize(bool /*switched*/) override {}

  /// `queue` is CompletionHead::of_send or of_receive.
  void attach(std::uint32_t qp, unsigned queue, Requests& requests) {
    queues_[{qp, queue}] = &requests;
  }
  /// Its unread entries then belong to no queue, so polls pass over them.
  void detach(std::uint32_t qp, unsigned queue) {
    queues_.erase({qp, queue});
    const RingView ring = own_view(ring_.layout.ring);
    for (std::uint32_t at = consumed_; at - consumed_ < ring.count && is_written(ring, at); ++at) {
      auto entry = load<CompletionEntry>(ring.entry(at));
      if (entry.qp == qp) entry.head.flags &= static_cast<std::uint8_t>(~queue);
      store(ring.entry(at), entry);
    }
  }

 private:
  static constexpr unsigned either_queue = CompletionHead::of_send | CompletionHead::of_receive;

  static bool is_written(const RingView& ring, std::uint32_t index) {
    return Codec().completion_written(ring, index);
  }

  static Completion completion_in(const std::byte* place, const CompletionEntry& entry,
                                  Requests& requests) {
    Completion completion = requests.take(entry.head.id);
    const auto* row =
        std::ranges::find(syndromes, entry.head.syndrome, &std::pair<Status, Syndrome>::second);
    completion.status = row != syndromes.end() ? row->first : Status::local_qp_operation_error;
    completion.qp = Qpn{entry.qp};
    if (completion.is_receive && completion.status == Status::success) {
      read_arrival(place, entry, completion);
    }
    return completion;
  }

  Placed<adapter::CqLayout> ring_;
  std::uint32_t consumed_ = 0;
  std::map<std::pair<std::uint32_t, unsigned>, Requests*> queues_;
};

class DriverQp final : public adapter::DriverQp {
 public:
  DriverQp(Placed<adapter::QpLayout> rings, const adapter::DriverQpOptions& options)
      : rings_(std::move(rings)),
        send_cq_(static_cast<DriverCq&>(*options.send_cq)),
        receive_cq_(static_cast<DriverCq&>(*options.receive_cq)),
        sends_(rings_.layout.granted.send_requests),
        receives_(rings_.layout.granted.receive_requests) {}
  ~DriverQp() override { detach(); }

  [[nodiscard]] const adapter::QpLayout& layout() const override { return rings_.layout; }
  void start(std::uint32_t identity) override {
    identity_ = identity;
    send_cq_.attach(identity_, CompletionHead::of_send, sends_);
    receive_cq_.attach(identity_, CompletionHead::of_receive, receives_);
  }
  /// The adapter has cleared the doorbells.
  void reset() override {
    detach();
    start(identity_);
  }

  /// Every request is signalled, and none can be fenced or solicited.
  Result<> post_send(const SendRequest& request,
                     const adapter::BuiltHeaders* /*headers*/) override {
    const Opcode opcode = request.opcode;
    if (opcode > Opcode::read) return refuse(reasons::InvalidValue{Quantity::opcode, raw(opcode)});
    const transport::OpcodeTraits& kind = transport::traits(opcode);
    if (!kind.sends) SOFTHCA_TRY(at_most(Quantity::send_segments, request.segments.size(), 1));
    std::uint32_t length = 0;
    for (const Segment& segment : request.segments) length += segment.length;
    SOFTHCA_LET(id, sends_.add({.id = request.id, .opcode = opcode, .length = length}));

    const RingView ring = own_view(rings_.layout.send);
    const std::uint16_t index = rung_count(ring);
    std::byte* place = ring.entry(index);
    const bool immediate = kind.consumes_receive && opcode != Opcode::send;
    store(place, SendHeader{.id = id,
                            .control = static_cast<std::uint8_t>(
                                raw(operation_of(opcode)) | SendHeader::is_header |
                                (immediate ? SendHeader::has_immediate : 0)),
                            .place = SendHeader::whole_and_signaled,
                            .qp = static_cast<std::uint16_t>(request.to.qp),
                            .length = static_cast<std::uint16_t>(request.segments.size()),
                            .immediate = request.immediate,
                            .address_handle = raw(request.to.address.lid),
                            .qkey = raw(request.to.qkey)});
    place += sizeof(SendHeader);
    const auto put = [&](const Buffer& buffer) {
      store(std::exchange(place, place + sizeof buffer), buffer);
    };
    if (!kind.sends) put({length, raw(request.remote.key), raw(request.remote.address)});
    for (const Segment& segment : request.segments) {
      put({segment.length, raw(segment.key), segment.address});
    }
    word_at(ring.record).store(static_cast<std::uint16_t>(index + 1));
    return {};
  }

  Result<> post_receive(const ReceiveRequest& request) override {
    SOFTHCA_LET(id, receives_.add({.id = request.id, .is_receive = true}));
    const RingView ring = own_view(rings_.layout.receive);
    std::uint16_t index = rung_count(ring);
    // A receive without buffers still needs a descriptor.
    const std::size_t count = std::max<std::size_t>(request.segments.size(), 1);
    for (std::size_t i = 0; i < count; ++i) {
      const Segment segment = request.segments.empty() ? Segment{} : request.segments[i];
      const auto length = static_cast<std::uint16_t>(std::min(segment.length, 0xffffU));
      store(ring.entry(index++),
            ReceiveDescriptor{segment.address, id, length,
                              (raw(segment.key) & key_mask) |
                                  (i == 0 ? ReceiveDescriptor::first : 0) |
                                  (i + 1 == count ? ReceiveDescriptor::last : 0)});
    }
    word_at(ring.record).store(index);
    return {};
  }

 private:
  void detach() {
    send_cq_.detach(identity_, CompletionHead::of_send);
    receive_cq_.detach(identity_, CompletionHead::of_receive);
    sends_.clear();
    receives_.clear();
  }

  Placed<adapter::QpLayout> rings_;
  DriverCq& send_cq_;
  DriverCq& receive_cq_;
  Requests sends_, receives_;
  std::uint32_t identity_ = 0;
};

class Driver final : public adapter::Driver {
 public:
  Driver(const Device& model, adapter::PageSource& pages) : model_(model), pages_(pages) {}

  Result<std::unique_ptr<adapter::DriverCq>> make_cq(std::uint32_t entries,
                                                     bool /*timestamps*/) override {
    SOFTHCA_TRY(at_most(Quantity::cq_entries, entries, model_.limits().cq_entries));
    const std::uint32_t count = entries != 0 ? std::bit_ceil(entries) : 0;
    const CqCommand command{0, 2 * sizeof(CompletionEntry), 1, CqCommand::with_source_gids};
    SOFTHCA_LET(ring, place<adapter::CqLayout>(
                          pages_, [&](ByteView at) { return model_.cq_layout(count, at); },
                          bytes_in(command)));
    return std::make_unique<DriverCq>(ring);
  }

  Result<std::unique_ptr<adapter::DriverSrq>> make_srq(std::uint32_t requests,
                                                       std::uint32_t segments,
                                                       adapter::DriverCq* /*xrc_cq*/) override {
    return refuse(model_.srq_layout(requests, segments, {}).error());
  }

  Result<std::unique_ptr<adapter::DriverQp>> make_qp(
      const adapter::DriverQpOptions& options) override {
    if (options.large_send) return refuse(reasons::Unsupported{Quantity::qp_flags, 1});
    SOFTHCA_LET(rings, place<adapter::QpLayout>(pages_, [&](ByteView at) {
                  return model_.qp_layout(options.shape, at);
                }));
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

}  // namespace softhca::model::efa
