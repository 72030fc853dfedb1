// An adapter's regions and windows, by key.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "base/process_table.hpp"
#include "softhca/types.hpp"

namespace softhca::memory {

/// A protection domain's number on its adapter.
enum class Domain : std::uint32_t {};

struct AddressRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  [[nodiscard]] bool empty() const { return begin >= end; }
  [[nodiscard]] std::uint64_t size() const { return end - begin; }
  [[nodiscard]] bool overlaps(AddressRange other) const {
    return begin < other.end && other.begin < end;
  }
  bool operator==(const AddressRange&) const = default;
};

enum class KeyKind : std::uint8_t { free, region, window_one, window_two };

struct alignas(64) KeyEntry {
  /// The whole key while it may be used, else 0. Written last.
  std::atomic<std::uint32_t> key;
  KeyKind kind;
  /// Whether `shared_pages` still holds.
  std::atomic<bool> shared;
  Access access;
  ProcessId owner;
  Domain domain;
  /// Where the key's users think that it starts.
  std::uint64_t iova;
  std::uint64_t length;
  /// Where it starts in its owner, or for a window in its region's iovas.
  std::uint64_t address;
  /// The owner's addresses that lie in its shared file.
  AddressRange shared_pages;
  /// Of a region: the windows bound to it. Of a window: its region's key, or 0.
  std::atomic<std::uint32_t> link;
  /// The QP that a type 2 window is tied to.
  Qpn qp;

  [[nodiscard]] bool covers(std::uint64_t start, std::uint64_t size) const {
    return start >= iova && size <= length && start - iova <= length - size;
  }
};
static_assert(sizeof(KeyEntry) == 64);

/// A key is an index and an 8-bit tag.
inline constexpr std::uint32_t key_capacity = 1U << 19;
constexpr std::uint32_t index_of_key(std::uint32_t key) { return (key >> 8) % key_capacity; }

using KeyTable = std::array<KeyEntry, key_capacity>;

}  // namespace softhca::memory
