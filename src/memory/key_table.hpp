// An adapter's regions and windows, by key.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "base/process_table.hpp"
#include "softhca/reason.hpp"
#include "softhca/types.hpp"

namespace softhca::memory {

/// A protection domain's number on its adapter.
enum class Domain : std::uint32_t {};
inline constexpr std::uint32_t domain_capacity = 1U << 15;

struct AddressRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  [[nodiscard]] bool empty() const { return begin >= end; }
  [[nodiscard]] std::uint64_t size() const { return end - begin; }
  [[nodiscard]] bool overlaps(AddressRange other) const {
    return begin < other.end && other.begin < end;
  }
  [[nodiscard]] AddressRange within(AddressRange other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  bool operator==(const AddressRange&) const = default;
};

enum class KeyKind : std::uint8_t {
  free,
  region,
  window_one,
  window_two,
  /// See indirect_keys.hpp.
  indirect,
  /// An lkey of every domain. It reads as zero, and what is written to it is dropped.
  null,
};

/// How a region's own addresses are reached.
enum class Way : std::uint8_t {
  system_call,
  /// By pointer in its owner, and by system call from other processes.
  own_pointer,
  /// By pointer from everywhere: it lies in its owner's shared file, or nobody else executes.
  pointer,
};

/// A shared file that the daemon holds open, so that every executor can map it.
enum class FileId : std::uint32_t { none };
inline constexpr std::uint32_t file_capacity = 1024;

/// Names the memory that atomics have to agree on: a process's private pages, or a shared object
/// however it is mapped. It is a hash, and a collision costs only a wait.
enum class ObjectId : std::uint32_t {};

/// A run of a region's pages. A region that is not simply private memory at the addresses that it
/// was registered with has a sorted list of these, which covers it.
struct PageExtent {
  /// The addresses that they were registered with.
  AddressRange registered;
  /// Where they lie in the owner now; 0 if nowhere.
  std::uint64_t address;
  /// In a shared object. That of a private page is its `address`.
  std::uint64_t offset;
  ObjectId object;
  FileId file;
  bool shared;
  /// Touching a page of a file raises SIGBUS once the file has been truncated.
  bool in_file;
  /// The program has given the addresses up, and softhca keeps the pages somewhere else.
  bool set_aside;
  /// The owner is changing the mapping.
  bool frozen;
  /// How the program has discarded them, if it has.
  reasons::StaleKey::Cause discarded_by;

  [[nodiscard]] AddressRange present() const {
    return {address, address == 0 ? 0 : address + registered.size()};
  }
};

struct alignas(64) KeyEntry {
  /// The whole key while it may be used, else 0. Written last.
  std::atomic<std::uint32_t> key;
  KeyKind kind;
  std::atomic<Way> way;
  Access access;
  ProcessId owner;
  Domain domain;
  /// Where the key's users think that it starts.
  std::uint64_t iova;
  std::uint64_t length;
  /// Where it starts in its owner, or for a window in its region's iovas. Of an indirect key: its
  /// own index.
  std::uint64_t address;
  /// Its PageExtents, if it has any: an offset in the owner's shared file. The owner writes them.
  std::atomic<std::uint64_t> extents;
  std::atomic<std::uint32_t> extent_count;
  /// Odd while those two change.
  std::atomic<std::uint32_t> version;
  /// Of a region: the windows bound to it. Of a window: its region's key, or 0.
  std::atomic<std::uint32_t> link;
  /// The QP that a type 2 window is tied to.
  Qpn qp;

  [[nodiscard]] bool covers(std::uint64_t start, std::uint64_t size) const {
    return start >= iova && size <= length && start - iova <= length - size;
  }
};
static_assert(sizeof(KeyEntry) == 64);

inline bool is_window(const KeyEntry& entry) {
  return entry.kind == KeyKind::window_one || entry.kind == KeyKind::window_two;
}

/// Bytes of another key, which an indirect one stands for.
struct KeyPart {
  std::uint64_t address;
  std::uint32_t length;
  /// How far `address` moves on with each round.
  std::uint32_t stride;
  Lkey key;
  /// The length of the parts before it.
  std::uint64_t start = 0;
};

/// The rest of an indirect key's entry.
struct KeyLayout {
  /// Its room in the table's parts.
  std::uint32_t first;
  std::uint16_t capacity, count;
  std::uint32_t rounds;
  /// Requests may change and invalidate it.
  std::atomic<bool> changeable;
  bool peers_invalidate;
};

/// A key is an index and an 8-bit tag.
inline constexpr std::uint32_t key_capacity = 1U << 19;
constexpr std::uint32_t index_of_key(std::uint32_t key) { return (key >> 8) % key_capacity; }

struct KeyTable {
  std::array<KeyEntry, key_capacity> entries;
  std::array<KeyLayout, key_capacity> layouts;
  std::array<KeyPart, key_capacity / 2> parts;
  /// By domain: see adapter::Allowance::keyless_fence.
  std::array<bool, domain_capacity> answers_fences;

  KeyEntry& operator[](std::size_t index) { return entries[index]; }
  const KeyEntry& operator[](std::size_t index) const { return entries[index]; }
  [[nodiscard]] const KeyEntry* data() const { return entries.data(); }
};

}  // namespace softhca::memory
