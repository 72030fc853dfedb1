// Privileged completion queues and shared receive queues.
#include <algorithm>

#include "adapter/shared_fabric.hpp"
#include "model/mlx4/driver.hpp"

namespace softhca::model::mlx4 {
namespace {

constexpr std::uint32_t low_24_bits = 0xffffff;
constexpr std::uint8_t timestamp_bits = 48;

bool is_send(const CompletionEntry& entry) {
  return (entry.owner_and_opcode & CompletionEntry::is_send) != 0;
}

std::uint8_t opcode_of(const CompletionEntry& entry) {
  return entry.owner_and_opcode & CompletionEntry::opcode_mask;
}

std::uint32_t identity_in(const CompletionEntry& entry) { return entry.qp.get() & low_24_bits; }

/// For a receive on an XRC target.
std::optional<std::uint32_t> xrc_srq_in(const CompletionEntry& entry) {
  if (is_send(entry) || (identity_in(entry) & adapter::xrc_qp_bit) == 0) return std::nullopt;
  return entry.grh_path_bits_source.get() & low_24_bits;
}

void put(const RingView& ring, std::uint32_t index, CompletionEntry entry) {
  entry.owner_and_opcode &= static_cast<std::uint8_t>(~CompletionEntry::owner);
  if ((index & ring.count) != 0) entry.owner_and_opcode |= CompletionEntry::owner;
  store(ring.entry(index) + CompletionEntry::offset, entry);
}

void read_arrival(const CompletionEntry& entry, Completion& completion) {
  const std::uint32_t source = entry.grh_path_bits_source.get();
  // Without a LID it is Ethernet, whose priority has three bits.
  const std::uint32_t level_and_lid = entry.level_and_lid.get();
  const unsigned level_shift = static_cast<Lid>(level_and_lid) == Lid{} ? 29 : 28;
  completion.sender = {.qp = Qpn{xrc_srq_in(entry) ? 0 : source & low_24_bits},
                       .lid = static_cast<Lid>(level_and_lid),
                       .service_level = static_cast<std::uint8_t>(level_and_lid >> level_shift),
                       .path_bits = static_cast<std::uint8_t>(source >> 24 & 0x7f),
                       .global = (source & CompletionEntry::has_grh) != 0};
  read_receive_opcode(ReceiveOpcode{opcode_of(entry)}, entry.immediate.get(), completion);
}

Completion completion_in(const CompletionEntry& entry) {
  Completion completion{.qp = Qpn{identity_in(entry)}, .is_receive = !is_send(entry)};
  if (opcode_of(entry) == CompletionEntry::error_opcode) {
    completion.status = status_for(entry.syndrome);
    return completion;
  }
  completion.length = entry.length.get();
  if (completion.is_receive) {
    read_arrival(entry, completion);
  } else {
    completion.opcode = opcodes_by_code[opcode_of(entry)].value_or(Opcode::no_op);
  }
  return completion;
}

}  // namespace

std::unique_ptr<adapter::Driver> Device::open_driver(adapter::PageSource& pages) const {
  return std::make_unique<Driver>(*this, pages);
}

Result<std::unique_ptr<adapter::DriverCq>> Driver::make_cq(std::uint32_t entries, bool timestamps) {
  auto cq = std::make_unique<DriverCq>(*this, timestamps);
  SOFTHCA_TRY(cq->create(entries));
  return cq;
}

Result<std::unique_ptr<adapter::DriverSrq>> Driver::make_srq(std::uint32_t requests,
                                                             std::uint32_t segments,
                                                             adapter::DriverCq* xrc_cq) {
  auto srq = std::make_unique<DriverSrq>(*this, static_cast<DriverCq*>(xrc_cq));
  SOFTHCA_LET(layout, size_srq(std::max(requests, 1U), std::max(segments, 1U)));
  SOFTHCA_TRY(srq->create(pages, layout));
  return srq;
}

Result<DriverCq::Buffer> DriverCq::allocate(std::uint32_t entries) {
  SOFTHCA_LET(layout, size_cq(entries));
  SOFTHCA_LET(pages, driver_.pages.allocate(layout.ring.entry_range().size()));
  layout.ring.entries = address_of(pages.get());
  return Buffer{pages, layout};
}

Result<> DriverCq::create(std::uint32_t entries) {
  SOFTHCA_LET(ring, allocate(entries));
  SOFTHCA_LET(record, driver_.pages.allocate(sizeof(CqRecord)));
  ring_ = ring;
  record_ = record;
  ring_.layout.ring.record = address_of(record_.get());
  ring_.layout.ring.record_size = sizeof(CqRecord);
  return {};
}

std::optional<CompletionEntry> DriverCq::entry_at(std::uint32_t index) const {
  const RingView ring = own_view(ring_.layout.ring);
  if (!driver_.model.codec().completion_written(ring, index)) return std::nullopt;
  return load<CompletionEntry>(ring.entry(index) + CompletionEntry::offset);
}

void DriverCq::advance(std::uint32_t entries) {
  consumed_ += entries;
  publish(record_.get() + offsetof(CqRecord, consumed), consumed_ & CqRecord::index_mask);
}

std::optional<std::uint64_t> DriverCq::take_id(const CompletionEntry& entry) {
  if (const auto number = xrc_srq_in(entry)) {
    const auto srq = driver_.srqs.find(*number);
    if (srq == driver_.srqs.end()) return std::nullopt;
    return srq->second->complete(entry.index.get());
  }
  const auto qp = driver_.qps.find(identity_in(entry));
  if (qp == driver_.qps.end()) return std::nullopt;
  return qp->second->complete(is_send(entry), entry.index.get());
}

std::optional<adapter::Polled> DriverCq::poll() {
  while (const std::optional<CompletionEntry> entry = entry_at(consumed_)) {
    advance(1);
    // An entry that answers no request has nothing to tell.
    const std::optional<std::uint64_t> id = take_id(*entry);
    if (!id) continue;
    adapter::Polled polled{completion_in(*entry)};
    polled.completion.id = *id;
    if (timestamps_) {
      polled.completion.sender.lid = {};
      polled.completion.sender.service_level = 0;
      polled.clock = std::uint64_t{entry->level_and_lid.get()} << 16 |
                     load<Be16>(bytes_in(entry->timestamp_low).data()).get();
      polled.clock_bits = timestamp_bits;
    }
    return polled;
  }
  return std::nullopt;
}

void DriverCq::arm(Notify notify, std::uint32_t events) {
  publish(record_.get() + offsetof(CqRecord, arm),
          (events + 1) % 4 << CqRecord::sequence_shift |
              (notify == Notify::any ? CqRecord::arm_any : CqRecord::arm_solicited) |
              (consumed_ & CqRecord::index_mask));
}

Result<adapter::CqLayout> DriverCq::begin_resize(std::uint32_t entries) {
  SOFTHCA_LET(ring, allocate(entries));
  next_ring_ = ring;
  return next_ring_.layout;
}

/// What is unread up to the adapter's mark moves one place further, into the new ring.
void DriverCq::end_resize(bool switched) {
  Buffer next = std::exchange(next_ring_, {});
  if (!switched) return;
  for (std::uint32_t index = consumed_;; ++index) {
    const std::optional<CompletionEntry> entry = entry_at(index);
    if (!entry || opcode_of(*entry) == CompletionEntry::resize_opcode) break;
    put(own_view(next.layout.ring), index + 1, *entry);
  }
  next.layout.ring.record = ring_.layout.ring.record;
  next.layout.ring.record_size = ring_.layout.ring.record_size;
  ring_ = std::move(next);
  advance(1);
}

/// Entries that stay move towards the newest, so the adapter can go on appending meanwhile.
template <class Predicate>
void DriverCq::remove_if(Predicate unwanted) {
  const RingView ring = own_view(ring_.layout.ring);
  std::uint32_t end = consumed_;
  while (end - consumed_ < ring.count && entry_at(end)) ++end;
  std::uint32_t removed = 0;
  for (std::uint32_t index = end; index-- != consumed_;) {
    const auto entry = load<CompletionEntry>(ring.entry(index) + CompletionEntry::offset);
    if (unwanted(entry)) {
      ++removed;
    } else if (removed != 0) {
      put(ring, index + removed, entry);
    }
  }
  advance(removed);
}

void DriverCq::clean(std::uint32_t identity, DriverSrq* srq) {
  remove_if([&](const CompletionEntry& entry) {
    if (identity_in(entry) != identity) return false;
    if (srq != nullptr && !is_send(entry)) srq->give_back(entry.index.get());
    return true;
  });
}

void DriverCq::clean(Srqn xrc_srq) {
  remove_if([&](const CompletionEntry& entry) { return xrc_srq_in(entry) == raw(xrc_srq); });
}

DriverSrq::~DriverSrq() {
  if (!number_) return;
  driver_.srqs.erase(raw(*number_));
  if (xrc_cq_ != nullptr) xrc_cq_->clean(*number_);
}

void DriverSrq::start(Srqn number) {
  number_ = number;
  driver_.srqs[raw(number)] = this;
}

}  // namespace softhca::model::mlx4
