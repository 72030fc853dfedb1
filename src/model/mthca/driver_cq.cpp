// Privileged completion queues.

#include "base/result.hpp"
#include "model/connectx/driver.hpp"
#include "model/mthca/driver.hpp"
#include "model/mthca/geometry.hpp"

namespace softhca::model::mthca {
namespace {

bool failed(const CompletionEntry& entry) {
  return entry.tail.opcode >= CompletionTail::error_opcode;
}

bool is_send(const CompletionEntry& entry) {
  return failed(entry) ? entry.tail.opcode % 2 != 0 : entry.tail.direction != 0;
}

void read_receive(const CompletionEntry& entry, Completion& completion) {
  const std::uint16_t bits = entry.level_grh_path_bits.get();
  completion.sender = {.qp = Qpn{entry.source.get()},
                       .lid = Lid{entry.lid.get()},
                       .service_level = static_cast<std::uint8_t>(bits >> 12),
                       .path_bits = static_cast<std::uint8_t>(bits & 0x7f),
                       .global = (bits & CompletionEntry::has_grh) != 0};
  const ReceiveOpcode opcode{entry.tail.opcode};
  if (opcode == ReceiveOpcode::send) {
    completion.sender.pkey_index = static_cast<std::uint16_t>(entry.immediate.get() >> 16);
    return;
  }
  completion.opcode = opcode == ReceiveOpcode::send_with_immediate ? Opcode::send_with_immediate
                                                                   : Opcode::write_with_immediate;
  completion.immediate = entry.immediate.get();
}

Completion completion_in(const CompletionEntry& entry, std::uint64_t id) {
  Completion completion{.id = id, .qp = Qpn{entry.qp.get()}, .is_receive = !is_send(entry)};
  if (failed(entry)) {
    completion.status = status_for(static_cast<std::uint8_t>(entry.immediate.get() >> 24));
    return completion;
  }
  completion.length = entry.length.get();
  if (completion.is_receive) {
    read_receive(entry, completion);
  } else {
    completion.opcode =
        opcodes_by_code[entry.tail.opcode & Link::opcode_mask].value_or(Opcode::no_op);
  }
  return completion;
}

}  // namespace

std::unique_ptr<adapter::Driver> Device::open_driver(adapter::PageSource& pages) const {
  return std::make_unique<Driver>(*this, pages);
}

Result<std::unique_ptr<adapter::DriverCq>> Driver::make_cq(std::uint32_t entries, bool timestamps) {
  if (timestamps) return refuse(reasons::Unsupported{Quantity::flags, 1});
  auto cq = std::make_unique<DriverCq>(*this);
  SOFTHCA_TRY(cq->create(entries));
  return cq;
}

Result<DriverCq::Buffer> DriverCq::allocate(std::uint32_t entries) {
  SOFTHCA_LET(layout, size_cq(driver_.model.limits(), entries));
  SOFTHCA_LET(pages, driver_.pages.allocate(layout.ring.entry_range().size()));
  layout.ring.entries = address_of(pages.get());
  return Buffer{pages, layout};
}

Result<> DriverCq::create(std::uint32_t entries) {
  SOFTHCA_LET(buffer, allocate(entries));
  SOFTHCA_LET(records, driver_.pages.allocate(std::size_t{2} * record_size));
  current_ = buffer;
  records_ = records;
  current_.layout.ring.record = address_of(records_.get());
  current_.layout.ring.record_size = sizeof(Be32);
  current_.layout.arm_record = address_of(records_.get()) + record_size;
  return {};
}

std::optional<CompletionEntry> DriverCq::entry_at(std::uint32_t index) const {
  if (tail_of(ring(), index).load().owner == CompletionTail::hardware_owns) return std::nullopt;
  return load<CompletionEntry>(ring().entry(index));
}

void DriverCq::release(std::uint32_t entries) {
  for (; entries != 0; --entries) {
    const std::atomic_ref word = tail_of(ring(), consumed_++);
    word.store({.lap = word.load().lap, .owner = CompletionTail::hardware_owns});
  }
  publish(ring().record, consumed_);
}

std::optional<adapter::Polled> DriverCq::poll() {
  while (const std::optional<CompletionEntry> entry = entry_at(consumed_)) {
    release(1);
    // An entry that answers no request has nothing to tell.
    const auto qp = driver_.qps.find(entry->qp.get());
    if (qp == driver_.qps.end()) continue;
    if (const auto id = qp->second->complete(is_send(*entry), entry->offset.get())) {
      return adapter::Polled{completion_in(*entry, *id)};
    }
  }
  return std::nullopt;
}

void DriverCq::arm(Notify notify, std::uint32_t events) {
  std::byte* record = pointer_to(current_.layout.arm_record);
  publish(record, consumed_);
  publish(record + ArmRequest::offset,
          (events + 1) % 4 << ArmRequest::sequence_shift |
              (notify == Notify::any ? ArmRequest::any : ArmRequest::solicited));
}

Result<adapter::CqLayout> DriverCq::begin_resize(std::uint32_t entries) {
  SOFTHCA_LET(buffer, allocate(entries));
  next_ = buffer;
  return next_.layout;
}

void DriverCq::end_resize(bool switched) {
  Buffer next = std::exchange(next_, {});
  if (!switched) return;
  for (std::uint32_t index = consumed_; index - consumed_ < ring().count; ++index) {
    const auto entry = entry_at(index);
    if (!entry) break;
    store(own_view(next.layout.ring).entry(index), *entry);
  }
  next.layout.ring.record = current_.layout.ring.record;
  next.layout.ring.record_size = current_.layout.ring.record_size;
  next.layout.arm_record = current_.layout.arm_record;
  current_ = std::move(next);
}

/// Entries that stay move towards the newest, so the adapter can go on appending meanwhile.
void DriverCq::clean(std::uint32_t identity, DriverSrq* srq) {
  std::uint32_t end = consumed_;
  while (end - consumed_ < ring().count && entry_at(end)) ++end;
  std::uint32_t removed = 0;
  for (std::uint32_t index = end; index-- != consumed_;) {
    const auto entry = load<CompletionEntry>(ring().entry(index));
    if (entry.qp.get() != identity) {
      store(ring().entry(index + removed), entry);
      continue;
    }
    if (srq != nullptr && !is_send(entry)) srq->complete(entry.offset.get());
    ++removed;
  }
  release(removed);
}

}  // namespace softhca::model::mthca
