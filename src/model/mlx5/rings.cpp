#include "model/mlx5/rings.hpp"

#include <algorithm>

#include "base/result.hpp"

namespace softhca::model::mlx5 {
namespace {

constexpr std::uint32_t max_completions = (1U << 22) - 1;

Result<> check_aligned(std::uint64_t address, std::uint64_t alignment) {
  if (address % alignment == 0) return {};
  return refuse(reasons::InvalidValue{Quantity::queue_address, address});
}

Result<adapter::Ring> work_ring(Quantity what, adapter::Ring ring, std::uint64_t count) {
  if (count == 0) return adapter::Ring{};
  SOFTHCA_TRY(at_most(what, count, max_ring_entries));
  if (!std::has_single_bit(count)) return refuse(reasons::InvalidValue{what, count});
  SOFTHCA_TRY(check_aligned(ring.entries, unit));
  SOFTHCA_TRY(check_aligned(ring.record, sizeof(Be32)));
  ring.count = static_cast<std::uint32_t>(count);
  ring.record_size = sizeof(Be32);
  return ring;
}

}  // namespace

Result<adapter::Ring> send_ring(std::uint64_t entries, std::uint64_t doorbells,
                                std::uint64_t blocks) {
  return work_ring(Quantity::send_requests,
                   {.entries = entries,
                    .record = doorbells + offsetof(QpDoorbells, send_blocks),
                    .log_stride = log_block},
                   blocks);
}

Result<adapter::Ring> receive_ring(std::uint64_t entries, std::uint64_t doorbells,
                                   std::uint64_t count, std::uint32_t log_stride,
                                   std::uint8_t detail) {
  if (count != 0 && (log_stride < log_of(unit) || log_stride > log_of(max_receive_entry))) {
    return refuse(reasons::InvalidValue{Quantity::receive_segments,
                                        (1ULL << std::min(log_stride, 63U)) / unit});
  }
  return work_ring(Quantity::receive_requests,
                   {.entries = entries,
                    .record = doorbells,
                    .log_stride = static_cast<std::uint8_t>(log_stride),
                    .detail = detail},
                   count);
}

Result<adapter::QpLayout> qp_rings(std::uint64_t buffer, std::uint64_t doorbells,
                                   std::uint64_t send_blocks, std::uint64_t receive_count,
                                   std::uint32_t log_receive_stride, std::uint32_t user_index) {
  SOFTHCA_LET(receive, receive_ring(buffer, doorbells, receive_count, log_receive_stride));
  SOFTHCA_LET(send, send_ring(buffer + receive.entry_range().size(), doorbells, send_blocks));
  return adapter::QpLayout{
      .send = send,
      .receive = receive,
      .granted = {.receive_requests = receive.count,
                  .receive_segments = receive.count == 0 ? 0 : (1U << receive.log_stride) / unit},
      .completion_handle = user_index & low_24_bits};
}

Result<adapter::SrqLayout> srq_ring(std::uint64_t entries, std::uint64_t doorbells,
                                    std::uint32_t requests, std::uint32_t segments) {
  SOFTHCA_TRY(at_most(Quantity::receive_requests, requests, max_ring_entries - 1));
  SOFTHCA_TRY(at_most(Quantity::receive_segments, segments, max_receive_entry / unit - 1));
  // The list of free entries is never empty.
  SOFTHCA_LET(ring, receive_ring(entries, doorbells, std::bit_ceil(requests + 1),
                                 log_of(std::max(segments + 1, 2U) * unit)));
  return adapter::SrqLayout{.ring = ring, .requests = ring.count - 1, .segments = segments};
}

Result<adapter::CqLayout> cq_ring(std::uint64_t entries, std::optional<std::uint64_t> doorbells,
                                  std::uint32_t completions, std::uint32_t entry_size) {
  if (completions == 0) return refuse(reasons::InvalidValue{Quantity::cq_entries, 0});
  SOFTHCA_TRY(at_most(Quantity::cq_entries, completions, max_completions));
  if (entry_size != sizeof(CompletionEntry) && entry_size != 2 * sizeof(CompletionEntry)) {
    return refuse(reasons::InvalidValue{Quantity::flags, entry_size});
  }
  SOFTHCA_TRY(check_aligned(entries, sizeof(CompletionEntry)));
  SOFTHCA_TRY(check_aligned(doorbells.value_or(0), sizeof(Be32)));
  // One entry is kept for the mark that a resize leaves.
  const std::uint32_t count = std::bit_ceil(completions + 1);
  return adapter::CqLayout{
      {.entries = entries,
       .record = doorbells.value_or(0),
       .count = count,
       .log_stride = log_of(entry_size),
       .record_size = static_cast<std::uint8_t>(doorbells ? sizeof(CqDoorbells) : 0)},
      count - 1};
}

}  // namespace softhca::model::mlx5
