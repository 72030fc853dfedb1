// Writing CQEs.
#include <algorithm>

#include "model/mthca/codec.hpp"
#include "model/mthca/formats.hpp"

namespace softhca::model::mthca {
namespace {

/// Never 0, which a fresh ring holds.
std::uint8_t lap_of(const RingView& ring, std::uint32_t index) {
  return static_cast<std::uint8_t>(index >> std::countr_zero(ring.count) | 0x80);
}

void describe_receive(const transport::Cqe& cqe, CompletionEntry& entry) {
  const transport::Origin& origin = cqe.origin;
  entry.source = raw(origin.qp);
  entry.level_grh_path_bits =
      static_cast<std::uint16_t>(origin.service_level << 12 | origin.path_bits |
                                 (origin.global ? CompletionEntry::has_grh : 0));
  entry.lid = raw(origin.lid);
  entry.immediate = cqe.immediate;
  if (cqe.opcode == Opcode::write_with_immediate) {
    entry.tail.opcode = raw(ReceiveOpcode::write_with_immediate);
  } else if (cqe.opcode == Opcode::send_with_immediate) {
    entry.tail.opcode = raw(ReceiveOpcode::send_with_immediate);
  } else {
    entry.tail.opcode = raw(ReceiveOpcode::send);
    entry.immediate = std::uint32_t{origin.pkey_index} << 16;
  }
}

std::uint8_t syndrome_of(Status status) {
  const auto* known = std::ranges::find(syndromes, status, &Syndrome::status);
  return known != syndromes.end() ? known->code : syndrome_of(Status::local_qp_operation_error);
}

}  // namespace

void Codec::clear_completions(const RingView& ring, std::uint32_t /*index*/) const {
  for (std::uint32_t index = 0; index != ring.count; ++index) {
    tail_of(ring, index).store({.owner = CompletionTail::hardware_owns}, std::memory_order_relaxed);
  }
}

std::uint32_t Codec::completions_unread(const RingView& ring, std::uint32_t produced) const {
  return produced - read_word(ring.record);
}

void Codec::write_completion(const RingView& ring, std::uint32_t index, const transport::Cqe& cqe,
                             const adapter::CompletionContext& context) const {
  CompletionEntry entry{.qp = raw(context.qp),
                        .length = cqe.length,
                        .offset = static_cast<std::uint32_t>(cqe.id),
                        .tail = {.lap = lap_of(ring, index)}};
  if (cqe.status != Status::success) [[unlikely]] {
    entry.immediate = std::uint32_t{syndrome_of(cqe.status)} << 24;
    entry.tail.opcode = CompletionTail::error_opcode | (context.is_send ? 1 : 0);
  } else if (context.is_send) {
    entry.tail.opcode = codes_by_opcode[raw(cqe.opcode)].value_or(0);
    entry.tail.direction = CompletionTail::is_send;
  } else {
    describe_receive(cqe, entry);
  }
  std::memcpy(ring.entry(index), &entry, offsetof(CompletionEntry, tail));
  tail_of(ring, index).store(entry.tail, std::memory_order_release);
}

bool Codec::completion_written(const RingView& ring, std::uint32_t index) const {
  return tail_of(ring, index).load().lap == lap_of(ring, index);
}

/// The consumer copies what it has not read to the same indices of the new ring.
std::uint32_t Codec::switch_completions(const RingView& /*from*/, const RingView& to,
                                        std::uint32_t produced) const {
  clear_completions(to, produced);
  return produced;
}

/// The consumer numbers its requests by the events that it has read, from 1.
Notify Codec::armed_for(const RingView& cq, std::uint32_t events) const {
  const std::uint32_t wqe = read_word(cq.record + ArmRequest::offset);
  if ((wqe >> ArmRequest::sequence_shift) % 4 != (events + 1) % 4) return Notify::none;
  if ((wqe & ArmRequest::any) != 0) return Notify::any;
  return (wqe & ArmRequest::solicited) != 0 ? Notify::solicited : Notify::none;
}

}  // namespace softhca::model::mthca
