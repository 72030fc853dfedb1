// Checked pieces of memory, in any process, and copying between them.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <optional>

#include "memory/key_table.hpp"
#include "memory/transfer.hpp"

namespace softhca::memory {

struct Extent {
  /// Set if all of it can be reached by pointer.
  std::byte* direct;
  std::uint32_t length;
  /// Others reach the same bytes by system call, so a write by `direct` must be announced.
  bool exposed;
  /// Of an indirect key or the null one: it is the target of a copy.
  bool written;
  /// The rest is unset for bytes that belong to no region.
  Space* space;
  std::uint64_t address;
  const KeyEntry* region;
};

inline Extent extent_of(const void* bytes, std::size_t length) {
  return {.direct = pointer_to(address_of(bytes)), .length = static_cast<std::uint32_t>(length)};
}

/// Of bytes that the region covers. `space` is its owner's. It is filled in place, since copying a
/// struct that was just stored field by field stalls until all earlier stores are done.
inline void find_extent(const KeyEntry& region, Space& space, std::uint64_t iova,
                        std::uint32_t length, Extent& extent) {
  const std::uint64_t address = region.address + (iova - region.iova);
  extent = {nullptr, length, false, false, &space, address, &region};
  const Way way = region.way.load();
  if (way == Way::own_pointer && space.is_own() && region.extent_count.load() == 0) {
    extent.direct = pointer_to(address);
    extent.exposed = true;
  } else if (way == Way::pointer && length <= Space::contiguous_bytes) {
    extent.direct = space.queue(address);
  }
}

/// `length` bytes of a list of extents, from `offset` on. It owns nothing.
struct Payload {
  const Extent* extents = nullptr;
  std::uint32_t offset = 0;
  std::uint32_t length = 0;

  [[nodiscard]] Payload slice(std::uint32_t from, std::uint32_t size) const {
    return {extents, offset + from, size};
  }
};

inline Payload payload_of(const Extent& extent) { return {&extent, 0, extent.length}; }

enum class Copied : std::uint8_t {
  yes,
  bad_source,
  bad_target,
  source_gone,
  target_gone,
  /// The pages are being moved, or an atomic holds a word of them. Nobody is at fault: some bytes
  /// may have been copied, and the whole copy has to be repeated later.
  busy,
};

/// The bytes of a piece that share its last aligned word. Programs spin on them.
inline std::size_t tail_of(std::uint64_t address, std::size_t length) {
  return std::min<std::size_t>(length, (address + length - 1) % 8 + 1);
}

inline void copy_with_tail_last(std::byte* to, const std::byte* from, std::size_t length) {
  const std::size_t tail = tail_of(address_of(to), length);
  const std::size_t head = length - tail;
  if (head != 0) std::memmove(to, from, head);
  std::atomic_thread_fence(std::memory_order_release);
  if (tail == 8) {
    store(to + head, load<std::uint64_t>(from + head));
    return;
  }
  for (std::size_t i = head; i < length; ++i) {
    std::atomic_ref(to[i]).store(from[i], std::memory_order_release);
  }
}

/// Whether a reader may watch the last byte, and take it to mean that all have arrived.
enum class Order : std::uint8_t { any, last_byte_last };

inline void copy_in_order(std::byte* to, const std::byte* from, std::size_t length, Order order) {
  if (order == Order::any) {
    std::memmove(to, from, length);
  } else {
    copy_with_tail_last(to, from, length);
  }
}

Copied copy_piecewise(const Payload& to, const Payload& from, Order order);

/// For whoever empties receive slots. `from` is not empty.
inline Copied copy_at_once(const Payload& to, const Payload& from, Order order) {
  const Extent& target = to.extents[0];
  const Extent& source = from.extents[0];
  if (target.direct != nullptr && source.direct != nullptr &&
      to.offset + from.length <= target.length && from.offset + from.length <= source.length)
      [[likely]] {
    std::optional<Transfer> transfer;
    if (target.exposed) {
      transfer.emplace(target.space->home(), private_object(target.region->owner),
                       target.address + to.offset, from.length, Transfer::Kind::write);
      if (!*transfer) return Copied::busy;
    }
    copy_in_order(target.direct + to.offset, source.direct + from.offset, from.length, order);
    return Copied::yes;
  }
  return copy_piecewise(to, from, order);
}

/// Copies `from`; `to` is at least as long. Earlier sends to either side land first.
inline Copied copy(const Payload& to, const Payload& from, Order order = Order::any) {
  if (from.length == 0) return Copied::yes;
  const auto is_clear = [](Space* space) { return space == nullptr || space->place_waiting(); };
  if (!is_clear(to.extents->space) || !is_clear(from.extents->space)) [[unlikely]] {
    return Copied::busy;
  }
  return copy_at_once(to, from, order);
}

}  // namespace softhca::memory
