// The rings of queues at given addresses, whoever has asked for them: libmlx5, DEVX or the driver.
#pragma once

#include "adapter/ring.hpp"
#include "model/mlx5/formats.hpp"
#include "softhca/reason.hpp"

namespace softhca::model::mlx5 {

// Each checks its sizes and alignments. A count of 0 gives a QP no such ring. `doorbells` is the
// address of the whole record.

Result<adapter::Ring> send_ring(std::uint64_t entries, std::uint64_t doorbells,
                                std::uint64_t blocks);
/// A QP's own, or an SRQ's. `detail` has bits of `receives`.
Result<adapter::Ring> receive_ring(std::uint64_t entries, std::uint64_t doorbells,
                                   std::uint64_t count, std::uint32_t log_stride,
                                   std::uint8_t detail = 0);
/// The send ring follows the receive ring at `buffer`. `granted` has only the receives' sizes.
Result<adapter::QpLayout> qp_rings(std::uint64_t buffer, std::uint64_t doorbells,
                                   std::uint64_t send_blocks, std::uint64_t receive_count,
                                   std::uint32_t log_receive_stride, std::uint32_t user_index);
/// With room for `requests` receives of `segments` buffers each.
Result<adapter::SrqLayout> srq_ring(std::uint64_t entries, std::uint64_t doorbells,
                                    std::uint32_t requests, std::uint32_t segments);
/// With room for `completions`. A resized CQ has no `doorbells`.
Result<adapter::CqLayout> cq_ring(std::uint64_t entries, std::optional<std::uint64_t> doorbells,
                                  std::uint32_t completions, std::uint32_t entry_size);

inline CompletionEntry& completion_at(const adapter::RingView& ring, std::uint32_t index) {
  return *reinterpret_cast<CompletionEntry*>(ring.entry(index) + (1U << ring.log_stride) -
                                             sizeof(CompletionEntry));
}

/// The last store of a CQE.
inline void hand_over(const adapter::RingView& ring, std::uint32_t index, CompletionOpcode opcode) {
  const unsigned owner = (index & ring.count) != 0 ? CompletionEntry::owner : 0;
  std::atomic_ref(completion_at(ring, index).opcode_and_owner)
      .store(static_cast<std::uint8_t>(raw(opcode) << 4 | owner), std::memory_order_release);
}

}  // namespace softhca::model::mlx5
