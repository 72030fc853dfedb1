// A privileged QP's queues: their sizes and indices, and writing WQEs.
#include <algorithm>
#include <deque>

#include "base/result.hpp"
#include "model/mlx5/driver.hpp"
#include "transport/burst.hpp"

namespace softhca::model::mlx5 {
namespace {

constexpr std::uint32_t address_size = sizeof(AddressSegment) + sizeof(RouteSegment);
constexpr std::uint32_t umr_size =
    sizeof(ControlSegment) + sizeof(UmrSegment) + sizeof(KeyContext) + block;

/// The largest WQE that a QP of this type may have to write.
std::uint32_t entry_size_of(QpType type, std::uint32_t segments) {
  const std::uint32_t data = (1 + segments) * unit + address_size;
  if (!is_connected(type)) return data;
  return std::max<std::uint32_t>(data + sizeof(RemoteSegment) + sizeof(AtomicSegment), umr_size);
}

/// Builds a WQE aside, so that a refusal leaves the ring as it was.
struct Built {
  template <class Segment>
  void put(const Segment& segment) {
    store(bytes.data() + size, segment);
    size += static_cast<std::uint32_t>(sizeof segment);
  }

  std::array<std::byte, max_send_entry> bytes{};
  std::uint32_t size = sizeof(ControlSegment);
};

void put_address(Built& wqe, const Destination& to, std::uint64_t key, bool ethernet) {
  const Address& address = to.address;
  const GlobalRoute route = address.global.value_or(GlobalRoute{});
  wqe.put(AddressSegment{.key = key,
                         .qp = AddressSegment::extended | (raw(to.qp) & low_24_bits),
                         .rate_and_level = static_cast<std::uint8_t>(
                             address.service_level << (ethernet ? 1 : 0) & 0xf),
                         .path_bits = address.source_path_bits,
                         .lid = raw(address.lid)});
  wqe.put(RouteSegment{.traffic_class = route.traffic_class,
                       .hop_limit = route.hop_limit,
                       .grh_index_flow = (address.global ? RouteSegment::has_grh : 0) |
                                         std::uint32_t{route.source_gid_index} << 20 |
                                         (route.flow_label & 0xfffff),
                       .gid = route.destination});
}

void put_umr(Built& wqe, const WindowBinding& bind) {
  wqe.put(UmrSegment{.flags = UmrSegment::list_is_inline | UmrSegment::has_list_offset,
                     .list_units = static_cast<std::uint16_t>(bind.length != 0 ? block / unit : 0),
                     .changes = bind.type == WindowType::two ? UmrSegment::changes_qp : 0});
  KeyContext key{.state = bind.length == 0 ? KeyContext::is_free : std::uint8_t{0},
                 .qp_and_tag = raw(bind.key) & 0xff,
                 .start = allows(bind.access, Access::zero_based) ? 0 : bind.address,
                 .length = bind.length};
  for (const auto& [bit, access] : KeyContext::access_bits) {
    if (allows(bind.access, access)) key.access |= bit;
  }
  wqe.put(key);
  if (bind.length == 0) return;
  wqe.put(std::array<DataSegment, block / unit>{
      {{static_cast<std::uint32_t>(bind.length), raw(bind.region), bind.address}}});
}

Result<> put_data(Built& wqe, const SendRequest& request) {
  if (!transport::traits(request.opcode).sends) {
    wqe.put(RemoteSegment{raw(request.remote.address), raw(request.remote.key)});
  }
  if (transport::is_atomic(request.opcode)) {
    wqe.put(AtomicSegment{request.swap_or_add, request.compare});
  }
  for (const Segment& segment : request.segments) {
    // The length's top bit has another meaning, and to the hardware 0 means 2 GiB.
    if (segment.length >= DataSegment::inlined) {
      return refuse(reasons::BadMessageLength{segment.length, DataSegment::inlined - 1});
    }
    if (segment.length != 0)
      wqe.put(DataSegment{segment.length, raw(segment.key), segment.address});
  }
  return {};
}

std::uint32_t immediate_of(const SendRequest& request) {
  switch (request.opcode) {
    case Opcode::bind_window: return raw(request.bind.key);
    case Opcode::local_invalidate:
    case Opcode::send_with_invalidate: return raw(request.invalidate);
    default: return request.immediate;
  }
}

class DriverQp final : public adapter::DriverQp, private Completer {
 public:
  DriverQp(Driver& driver, const adapter::DriverQpOptions& options)
      : driver_(driver),
        type_(options.shape.type),
        ethernet_(options.ethernet),
        cqs_{static_cast<DriverCq*>(options.send_cq), static_cast<DriverCq*>(options.receive_cq)},
        srq_(static_cast<LinkedSrq*>(options.srq)),
        user_index_(driver.add(*this)) {}
  ~DriverQp() override {
    clean_cqs();
    driver_.completers.erase(user_index_);
  }

  Result<> create(const adapter::QpShape& shape);
  [[nodiscard]] const adapter::QpLayout& layout() const override { return layout_; }
  void start(std::uint32_t /*identity*/) override {}
  void reset() override;
  Result<> post_send(const SendRequest& request, const adapter::BuiltHeaders* headers) override;
  Result<> post_receive(const ReceiveRequest& request) override;

 private:
  struct Outstanding {
    std::uint16_t index;
    Opcode opcode;
    std::uint64_t id;
  };

  bool finish(std::uint16_t index, Completion& completion) override;
  Result<> build(Built& wqe, const SendRequest& request,
                 const adapter::BuiltHeaders* headers) const;
  void clean_cqs() const {
    for (DriverCq* cq : cqs_) {
      if (cq != nullptr) cq->clean(user_index_, srq_);
    }
  }

  Driver& driver_;
  QpType type_;
  bool ethernet_;
  std::array<DriverCq*, 2> cqs_;
  LinkedSrq* srq_;
  std::uint32_t user_index_;
  adapter::Pages pages_;
  std::byte* doorbells_ = nullptr;
  adapter::QpLayout layout_;
  std::deque<Outstanding> sends_, receives_;
  std::uint16_t blocks_posted_ = 0, receives_posted_ = 0;
};

Result<> DriverQp::create(const adapter::QpShape& shape) {
  const adapter::Limits& limits = driver_.model.limits();
  QpCapacity asked = shape.capacity;
  if (type_ == QpType::dc_target) {
    layout_.completion_handle = user_index_;
    return {};
  }
  const bool takes_receives = shape.has_receive_queue() && type_ != QpType::dc_initiator;
  if (shape.shared_receives) {
    SOFTHCA_TRY(at_most(Quantity::receive_requests, asked.receive_requests, 0));
  }
  if (!takes_receives) asked.receive_requests = asked.receive_segments = 0;
  SOFTHCA_TRY(at_most(Quantity::receive_requests, asked.receive_requests, limits.qp_requests));
  SOFTHCA_TRY(at_most(Quantity::receive_segments, asked.receive_segments, limits.segments));
  SOFTHCA_TRY(at_most(Quantity::send_segments, asked.send_segments, limits.segments));
  // It writes no inline data.
  SOFTHCA_TRY(at_most(Quantity::inline_bytes, asked.inline_bytes, max_send_entry - umr_size));
  const std::uint32_t segments = std::max(asked.send_segments, 1U);
  const std::uint32_t entry_blocks = (entry_size_of(type_, segments) + block - 1) / block;
  SOFTHCA_TRY(
      at_most(Quantity::send_requests, asked.send_requests, max_ring_entries / entry_blocks));

  const std::uint32_t blocks = std::bit_ceil(std::max(asked.send_requests, 1U) * entry_blocks);
  const std::uint32_t receives = takes_receives ? std::bit_ceil(asked.receive_requests) : 0;
  const std::uint8_t log_stride = log_of(std::max(asked.receive_segments, 1U) * unit);
  const std::size_t size = (std::size_t{receives} << log_stride) + std::size_t{blocks} * block;
  SOFTHCA_LET(pages, driver_.pages.allocate(size + sizeof(QpDoorbells)));
  pages_ = pages;
  doorbells_ = pages_.get() + size;
  SOFTHCA_LET(layout, qp_rings(address_of(pages_.get()), address_of(doorbells_), blocks, receives,
                               log_stride, user_index_));
  layout_ = layout;
  layout_.granted.send_requests = blocks / entry_blocks;
  layout_.granted.send_segments = segments;
  return {};
}

void DriverQp::reset() {
  clean_cqs();
  if (doorbells_ != nullptr) store(doorbells_, QpDoorbells{});
  sends_.clear();
  receives_.clear();
  blocks_posted_ = receives_posted_ = 0;
}

/// The adapter builds a special QP's headers itself, and needs only their P_Key.
Result<> DriverQp::build(Built& wqe, const SendRequest& request,
                         const adapter::BuiltHeaders* headers) const {
  // The adapter refuses the opcodes that a type lacks, whatever follows them.
  if (request.opcode == Opcode::no_op || !transport::allowed_on(type_, request.opcode)) return {};
  if (request.opcode == Opcode::bind_window) return put_umr(wqe, request.bind), Result<>{};
  if (request.opcode == Opcode::local_invalidate) {
    return put_umr(wqe, {.type = WindowType::two}), Result<>{};
  }
  if (headers != nullptr) {
    const wire::DatagramHeaders& fields = headers->fields;
    put_address(wqe, request.to, std::uint64_t{raw(fields.qkey)} << 32 | raw(fields.pkey),
                ethernet_);
  } else if (type_ == QpType::ud) {
    put_address(wqe, request.to, std::uint64_t{raw(request.to.qkey)} << 32, ethernet_);
  } else if (type_ == QpType::dc_initiator) {
    put_address(wqe, request.to, request.to.dc_key, ethernet_);
  } else if (type_ == QpType::xrc_initiator) {
    wqe.put(XrcSegment{raw(request.srq)});
  } else if (type_ == QpType::raw_packet) {
    wqe.put(EthernetSegment{});
  }
  return put_data(wqe, request);
}

Result<> DriverQp::post_send(const SendRequest& request, const adapter::BuiltHeaders* headers) {
  const std::uint32_t depth = layout_.granted.send_requests;
  if (sends_.size() >= depth) return refuse(reasons::QueueFull{depth});
  Built wqe;
  SOFTHCA_TRY(build(wqe, request, headers));
  const unsigned flags = (request.signaled ? ControlSegment::signaled : 0U) |
                         (request.solicited ? ControlSegment::solicited : 0U) |
                         (request.fenced ? ControlSegment::fence : 0U);
  store(wqe.bytes.data(), ControlSegment{.opcode = send_opcodes[raw(request.opcode)],
                                         .qp_and_size = wqe.size / unit,
                                         .flags = static_cast<std::uint8_t>(flags),
                                         .immediate = immediate_of(request)});
  sends_.push_back({blocks_posted_, request.opcode, request.id});
  const RingView ring = own_view(layout_.send);
  for (std::uint32_t at = 0; at < wqe.size; at += block) {
    std::memcpy(ring.entry(blocks_posted_++), &wqe.bytes[at], block);
  }
  publish(ring.record, blocks_posted_);
  return {};
}

Result<> DriverQp::post_receive(const ReceiveRequest& request) {
  const RingView ring = own_view(layout_.receive);
  if (receives_.size() >= ring.count) return refuse(reasons::QueueFull{ring.count});
  std::byte* entry = ring.entry(receives_posted_);
  write_scatter_list(entry, entry + (1U << ring.log_stride), request.segments);
  receives_.push_back({.index = receives_posted_++, .id = request.id});
  publish(ring.record, receives_posted_);
  return {};
}

/// Those before it were not signaled.
bool DriverQp::finish(std::uint16_t index, Completion& completion) {
  if (completion.is_receive && srq_ != nullptr) {
    completion.id = srq_->complete(index);
    return true;
  }
  std::deque<Outstanding>& queue = completion.is_receive ? receives_ : sends_;
  const auto found = std::ranges::find(queue, index, &Outstanding::index);
  if (found == queue.end()) return false;
  completion.id = found->id;
  if (!completion.is_receive && completion.status == Status::success) {
    completion.opcode = found->opcode;
  }
  queue.erase(queue.begin(), std::next(found));
  return true;
}

}  // namespace

Result<std::unique_ptr<adapter::DriverQp>> Driver::make_qp(
    const adapter::DriverQpOptions& options) {
  if (options.large_send) {
    return refuse(reasons::Unsupported{Quantity::opcode, raw(Opcode::large_send)});
  }
  auto qp = std::make_unique<DriverQp>(*this, options);
  SOFTHCA_TRY(qp->create(options.shape));
  return qp;
}

}  // namespace softhca::model::mlx5
