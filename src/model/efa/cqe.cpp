// Writing CQEs, and reading a CQ's doorbell.
#include <algorithm>

#include "adapter/closed_network.hpp"
#include "model/efa/codec.hpp"
#include "model/efa/formats.hpp"

namespace softhca::model::efa {
namespace {

[[gnu::cold, gnu::noinline]] Syndrome syndrome_of(Status status, Opcode opcode,
                                                  bool never_answered) {
  if (status == Status::response_timeout || status == Status::retries_exceeded) {
    return never_answered ? Syndrome::unreachable_remote : Syndrome::unresponsive_remote;
  }
  if (status == Status::local_qp_operation_error && opcode == Opcode::no_op) {
    return Syndrome::unsupported_operation;
  }
  const auto* row = std::ranges::find(syndromes, status, &std::pair<Status, Syndrome>::first);
  return row != syndromes.end() ? row->second : Syndrome::internal_error;
}

}  // namespace

std::uint32_t Codec::completions_unread(const RingView& ring, std::uint32_t produced) const {
  return static_cast<std::uint16_t>(produced - rung_count(ring));
}

void Codec::write_completion(const RingView& ring, std::uint32_t index, const transport::Cqe& cqe,
                             const adapter::CompletionContext& context) const {
  const transport::OpcodeTraits& kind = transport::traits(cqe.opcode);
  std::byte* place = ring.entry(index);
  CompletionEntry entry{.qp = static_cast<std::uint16_t>(context.qp)};
  unsigned flags = phase_at(ring, index) |
                   raw(operation_of(cqe.opcode)) << CompletionHead::operation_shift |
                   (context.is_send ? CompletionHead::of_send : CompletionHead::of_receive);
  if (!context.is_send) {
    entry.length = static_cast<std::uint16_t>(cqe.length);
    entry.address_handle = raw(cqe.origin.lid);
    entry.source_qp = static_cast<std::uint16_t>(cqe.origin.qp);
    if (cqe.opcode != Opcode::send && cqe.status == Status::success) {
      entry.immediate = cqe.immediate;
      flags |= CompletionHead::has_immediate;
    }
    if (kind.writes && has_long_entries(ring)) {
      store(place + sizeof entry, static_cast<std::uint16_t>(cqe.length >> 16));
    } else if (ring.detail != 0 && cqe.origin.lid == transport::no_address_handle) {
      store(place + sizeof entry, adapter::closed_network_gid(cqe.origin.adapter));
    }
  }
  constexpr std::size_t head_size = sizeof entry.head;
  std::memcpy(place + head_size, bytes_in(entry).data() + head_size, sizeof entry - head_size);
  const CompletionHead head{static_cast<std::uint16_t>(cqe.id),
                            cqe.status == Status::success
                                ? Syndrome::success
                                : syndrome_of(cqe.status, cqe.opcode, cqe.never_answered),
                            static_cast<std::uint8_t>(flags)};
  word_at(place).store(std::bit_cast<std::uint32_t>(head), std::memory_order_release);
}

bool Codec::completion_written(const RingView& ring, std::uint32_t index) const {
  return (head_at(ring, index).flags & CompletionHead::phase) == phase_at(ring, index);
}

Notify Codec::armed_for(const RingView& cq, std::uint32_t events) const {
  const std::uint32_t doorbell = word_at(cq.record).load(std::memory_order_acquire);
  const bool fresh = (doorbell >> CqDoorbell::sequence_shift) % 4 == events % 4;
  return (doorbell & CqDoorbell::armed) != 0 && fresh ? Notify::any : Notify::none;
}

}  // namespace softhca::model::efa
