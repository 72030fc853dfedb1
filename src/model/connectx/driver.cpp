#include "model/connectx/driver.hpp"

#include <algorithm>
#include <utility>

#include "base/result.hpp"
#include "model/connectx/receives.hpp"

namespace softhca::model::connectx {

void write_scatter_list(std::byte* at, const std::byte* end, std::span<const Segment> segments) {
  for (const Segment& segment : segments) {
    if (segment.length == 0) continue;
    store(at, DataSegment{segment.length, raw(segment.key), segment.address});
    at += unit;
  }
  if (at != end) store(at, DataSegment{.lkey = invalid_lkey});
}

void read_receive_opcode(ReceiveOpcode opcode, std::uint32_t word, Completion& completion) {
  switch (opcode) {
    case ReceiveOpcode::write_with_immediate:
      completion.opcode = Opcode::write_with_immediate;
      completion.immediate = word;
      break;
    case ReceiveOpcode::send_with_immediate:
      completion.opcode = Opcode::send_with_immediate;
      completion.immediate = word;
      break;
    case ReceiveOpcode::send_with_invalidate:
      completion.opcode = Opcode::send_with_invalidate;
      completion.invalidated = Rkey{word};
      break;
    default: completion.sender.pkey_index = word & 0x7f;
  }
}

Status status_for(std::uint8_t syndrome) {
  const auto* known = std::ranges::find(syndromes, syndrome, &Syndrome::code);
  return known != syndromes.end() ? known->status : Status::local_qp_operation_error;
}

Result<> LinkedSrq::create(adapter::PageSource& source, const adapter::SrqLayout& layout) {
  const std::uint64_t size = layout.ring.entry_range().size();
  SOFTHCA_LET(pages, source.allocate(size + sizeof(Be32)));
  pages_ = pages;
  layout_ = layout;
  layout_.ring.entries = address_of(pages_.get());
  layout_.ring.record = layout_.ring.entries + size;

  const RingView ring = own_view(layout_.ring);
  for (std::uint32_t slot = 0; slot < ring.count; ++slot) {
    store(ring.entry(slot), SrqLink{.next = static_cast<std::uint16_t>((slot + 1) % ring.count)});
  }
  ids_.resize(ring.count);
  tail_ = ring.count - 1;
  return {};
}

Result<> LinkedSrq::post_receive(const ReceiveRequest& request) {
  if (head_ == tail_) return refuse(reasons::QueueFull{layout_.requests});
  const RingView ring = own_view(layout_.ring);
  std::byte* entry = ring.entry(head_);
  write_scatter_list(entry + sizeof(SrqLink), entry + (1U << ring.log_stride), request.segments);
  ids_[head_] = request.id;
  head_ = linked_slot(ring, head_);
  publish(ring.record, ++posted_ & receive_count_mask);
  return {};
}

void LinkedSrq::give_back(std::uint32_t position) {
  const RingView ring = own_view(layout_.ring);
  const auto slot = static_cast<std::uint16_t>(position % ring.count);
  store(ring.entry(std::exchange(tail_, slot)), SrqLink{.next = slot});
}

std::uint64_t LinkedSrq::complete(std::uint32_t position) {
  give_back(position);
  return ids_[position % ids_.size()];
}

}  // namespace softhca::model::connectx
