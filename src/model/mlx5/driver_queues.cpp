// Privileged completion queues and shared receive queues.
#include <algorithm>
#include <utility>

#include "base/result.hpp"
#include "model/mlx5/driver.hpp"

namespace softhca::model::mlx5 {
namespace {

bool is_receive(const CompletionEntry& entry) {
  return entry.opcode() != CompletionOpcode::request &&
         entry.opcode() != CompletionOpcode::request_error;
}

void move_entry(CompletionEntry entry, const RingView& ring, std::uint32_t index) {
  completion_at(ring, index) = entry;
  hand_over(ring, index, entry.opcode());
}

void read_arrival(const CompletionEntry& entry, Completion& completion) {
  const std::uint32_t source = entry.grh_level_source.get();
  const bool global = (source & CompletionEntry::has_grh) != 0;
  const bool roce_datagram = global && entry.lid.get() == 0;
  completion.sender = {
      .qp = Qpn{source & low_24_bits},
      .lid = Lid{entry.lid.get()},
      .service_level = static_cast<std::uint8_t>(roce_datagram ? 0 : source >> 24 & 0xf),
      .path_bits = entry.path_bits,
      .global = global};
  read_receive_opcode(receive_opcode_in(entry.opcode()), entry.immediate.get(), completion);
}

Completion completion_in(const CompletionEntry& entry) {
  Completion completion{.qp = Qpn{entry.opcode_and_qp.get() & low_24_bits},
                        .is_receive = is_receive(entry)};
  if (entry.opcode() >= CompletionOpcode::request_error) {
    completion.status = status_for(static_cast<std::uint8_t>(entry.timestamp.get()));
    return completion;
  }
  completion.length = entry.length.get();
  if (completion.is_receive) read_arrival(entry, completion);
  return completion;
}

/// Only an XRC SRQ's own user index is ever in a CQE.
class DriverSrq final : public LinkedSrq, private Completer {
 public:
  DriverSrq(Driver& driver, DriverCq* xrc_cq)
      : driver_(driver), xrc_cq_(xrc_cq), user_index_(driver.add(*this)) {}
  ~DriverSrq() override {
    driver_.completers.erase(user_index_);
    if (xrc_cq_ != nullptr) xrc_cq_->clean(user_index_, nullptr);
  }

  [[nodiscard]] std::uint32_t user_index() const { return user_index_; }
  void start(Srqn /*number*/) override {}

 private:
  bool finish(std::uint16_t index, Completion& completion) override {
    completion.id = complete(index);
    return true;
  }

  Driver& driver_;
  DriverCq* xrc_cq_;
  std::uint32_t user_index_;
};

}  // namespace

std::unique_ptr<adapter::Driver> Device::open_driver(adapter::PageSource& pages) const {
  return std::make_unique<Driver>(*this, pages);
}

std::uint32_t Driver::add(Completer& completer) {
  do {
    last_index = (last_index + 1) & low_24_bits;
  } while (!completers.emplace(last_index, &completer).second);
  return last_index;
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
  SOFTHCA_LET(layout, srq_ring(0, 0, std::max(requests, 1U), std::max(segments, 1U)));
  layout.completion_handle = srq->user_index();
  SOFTHCA_TRY(srq->create(pages, layout));
  return srq;
}

Result<> DriverCq::create(std::uint32_t entries) {
  SOFTHCA_TRY(begin_resize(entries));
  SOFTHCA_LET(record, driver_.pages.allocate(sizeof(CqDoorbells)));
  record_ = record;
  ring_ = std::exchange(next_ring_, {});
  ring_.layout.ring.record = address_of(record_.get());
  ring_.layout.ring.record_size = sizeof(CqDoorbells);
  return {};
}

bool DriverCq::has_entry(std::uint32_t index) const {
  return driver_.model.codec().completion_written(own_view(ring_.layout.ring), index);
}

void DriverCq::advance(std::uint32_t entries) {
  consumed_ += entries;
  publish(record_.get() + offsetof(CqDoorbells, consumed), consumed_ & low_24_bits);
}

std::optional<adapter::Polled> DriverCq::poll() {
  while (has_entry(consumed_)) {
    const CompletionEntry entry = completion_at(own_view(ring_.layout.ring), consumed_);
    advance(1);
    adapter::Polled polled{completion_in(entry)};
    // An entry that answers no request has nothing to tell.
    const auto found = driver_.completers.find(entry.user_index.get());
    if (found == driver_.completers.end() ||
        !found->second->finish(entry.index.get(), polled.completion)) {
      continue;
    }
    if (timestamps_ && polled.completion.status == Status::success) {
      polled.clock = entry.timestamp.get();
      polled.clock_bits = 63;
    }
    return polled;
  }
  return std::nullopt;
}

void DriverCq::arm(Notify notify, std::uint32_t events) {
  publish(record_.get() + offsetof(CqDoorbells, arm),
          events % 4 << CqDoorbells::sequence_shift |
              (notify == Notify::solicited ? CqDoorbells::arm_solicited : 0) |
              (consumed_ & low_24_bits));
}

Result<adapter::CqLayout> DriverCq::begin_resize(std::uint32_t entries) {
  SOFTHCA_LET(layout, cq_ring(0, std::nullopt, entries, sizeof(CompletionEntry)));
  SOFTHCA_LET(pages, driver_.pages.allocate(layout.ring.entry_range().size()));
  layout.ring.entries = address_of(pages.get());
  next_ring_ = {pages, layout};
  return layout;
}

/// What is unread up to the adapter's mark moves one place further, into the new ring.
void DriverCq::end_resize(bool switched) {
  Buffer next = std::exchange(next_ring_, {});
  if (!switched) return;
  for (std::uint32_t index = consumed_; has_entry(index); ++index) {
    const CompletionEntry& entry = completion_at(own_view(ring_.layout.ring), index);
    if (entry.opcode() == CompletionOpcode::resize) break;
    move_entry(entry, own_view(next.layout.ring), index + 1);
  }
  next.layout.ring.record = ring_.layout.ring.record;
  next.layout.ring.record_size = ring_.layout.ring.record_size;
  ring_ = std::move(next);
  advance(1);
}

/// Entries that stay move towards the newest, so the adapter can go on appending meanwhile.
void DriverCq::clean(std::uint32_t user_index, LinkedSrq* srq) {
  const RingView ring = own_view(ring_.layout.ring);
  std::uint32_t end = consumed_;
  while (end - consumed_ < ring.count && has_entry(end)) ++end;
  std::uint32_t removed = 0;
  for (std::uint32_t index = end; index-- != consumed_;) {
    const CompletionEntry& entry = completion_at(ring, index);
    if (entry.user_index.get() == user_index) {
      if (srq != nullptr && is_receive(entry)) srq->give_back(entry.index.get());
      ++removed;
    } else if (removed != 0) {
      move_entry(entry, ring, index + removed);
    }
  }
  advance(removed);
}

}  // namespace softhca::model::mlx5
