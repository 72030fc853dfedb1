// Reading a ConnectX's receive WQEs.
#pragma once

#include <algorithm>

#include "adapter/codec.hpp"
#include "model/connectx/formats.hpp"

namespace softhca::model::connectx {

using adapter::RingView;

inline std::uint32_t count_receives(const RingView& ring, std::uint32_t consumed) {
  return std::min((read_word(ring.record) - consumed) & receive_count_mask, ring.count);
}

inline std::uint32_t linked_slot(const RingView& ring, std::uint32_t slot) {
  return load<SrqLink>(ring.entry(slot)).next.get() & (ring.count - 1);
}

/// A consumer that refills a full ring writes to the very line that is being consumed. So, as the
/// hardware does, read a line once all of its entries are posted, and take them from the copy.
inline const std::byte* own_receive_entry(const RingView& ring, std::uint32_t position) {
  static_assert(adapter::receive_note_words * sizeof *ring.notes > cache_line);
  const std::uint32_t per_line = cache_line >> ring.log_stride;
  if (per_line <= 1 || ring.count < per_line) return ring.entry(position);
  const std::uint32_t within = position & (per_line - 1);
  // The line's first position, made unlike the zero that the notes start with.
  const std::uint64_t name = ~std::uint64_t{position - within};
  auto* copy = reinterpret_cast<std::byte*>(ring.notes + 1);
  if (ring.notes[0] != name) {
    ring.notes[0] = 0;
    if (within + ring.posted < per_line) return ring.entry(position);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    // A compiler that takes this for a rare path makes a slow `rep movs` of one memcpy.
    const std::byte* line = ring.entry(position - within);
#pragma GCC unroll 4
    for (std::size_t at = 0; at < cache_line; at += unit) std::memcpy(copy + at, line + at, unit);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    ring.notes[0] = name;
  }
  return copy + (within << ring.log_stride);
}

/// The scatter list starts `skipped` bytes into the entry.
inline void read_receive(const RingView& ring, std::uint32_t position, bool shared,
                         std::size_t skipped, transport::ReceiveWqe& wqe) {
  const std::byte* entry = shared ? ring.entry(position) : own_receive_entry(ring, position);
  const std::byte* end = entry + (1U << ring.log_stride);
  wqe.id = 0;
  wqe.sges.clear();
  for (const std::byte* at = entry + skipped; at < end; at += unit) {
    const auto segment = load<DataSegment>(at);
    if (segment.lkey.get() == invalid_lkey) break;
    wqe.sges.add({segment.address.get(), segment.length.get(), Lkey{segment.lkey.get()}});
  }
}

}  // namespace softhca::model::connectx
