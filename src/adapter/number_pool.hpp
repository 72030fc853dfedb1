// Handing out object numbers, and the memory of the records behind them.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "adapter/shared_fabric.hpp"

namespace softhca::adapter {

/// Every step of a creation that takes something asks here first, so that a test can fail any one.
class AllocationGate {
 public:
  /// The `nth` allocation from now fails; 1 is the next, and 0 none.
  void fail_allocation(std::uint32_t nth) { countdown_ = nth; }
  [[nodiscard]] bool armed() const { return countdown_ != 0; }

  Result<> pass() {
    if (countdown_ != 0 && --countdown_ == 0) return refuse(reasons::SystemError{ENOMEM});
    return {};
  }

 private:
  std::uint32_t countdown_ = 0;
};

/// The numbers from `first` up to `end`. Reuse is round-robin, so that a late packet or a stale key
/// does not meet a new object.
class NumberPool {
 public:
  NumberPool(ObjectKind kind, std::uint32_t first, std::uint32_t end, AllocationGate& gate);

  /// `count` consecutive numbers, from a multiple of `alignment`.
  Result<std::uint32_t> reserve(std::uint32_t count = 1, std::uint32_t alignment = 1);
  /// The next search begins at a place that `chance` picks.
  void skip(std::uint32_t chance) { cursor_ = first_ + chance % size(); }
  /// Numbers that are not the pool's are left alone.
  void release(std::uint32_t first, std::uint32_t count = 1);

  [[nodiscard]] std::uint32_t size() const { return end_ - first_; }
  [[nodiscard]] std::uint32_t taken() const { return taken_; }
  /// How often the search has wrapped around.
  [[nodiscard]] std::uint32_t laps() const { return laps_; }

 private:
  [[nodiscard]] std::optional<std::uint32_t> search(std::uint32_t from, std::uint32_t count,
                                                    std::uint32_t alignment) const;

  ObjectKind kind_;
  std::uint32_t first_, end_, cursor_;
  std::uint32_t taken_ = 0;
  std::uint32_t laps_ = 0;
  std::vector<bool> used_;
  AllocationGate& gate_;
};

/// A table's memory is taken by the chunk on first use, and given back after a chunk's last record.
class RecordMemory {
 public:
  /// `annex` has as many rows. They take memory when they are written, and give it back likewise.
  template <class Record, std::size_t Size>
  RecordMemory(const SharedFabric& fabric, const std::array<Record, Size>& table,
               AllocationGate& gate, ByteView annex = {})
      : fabric_(fabric),
        table_(std::as_bytes(std::span(table))),
        annex_(annex),
        record_size_(sizeof(Record)),
        gate_(gate) {}

  Result<> retain(std::uint32_t index);
  void release(std::uint32_t index);
  [[nodiscard]] std::size_t bytes_in_use() const {
    return users_.size() * records_per_chunk * record_size_;
  }

 private:
  static constexpr std::uint32_t records_per_chunk = 64;
  [[nodiscard]] ByteView bytes_of_chunk(ByteView table, std::uint32_t chunk) const;

  const SharedFabric& fabric_;
  ByteView table_, annex_;
  std::size_t record_size_;
  AllocationGate& gate_;
  std::unordered_map<std::uint32_t, std::uint32_t> users_;
  /// One empty chunk is kept, so that a create-and-destroy loop makes no system call.
  std::optional<std::uint32_t> spare_;
};

/// Owns a number from a pool, its record's memory, or both.
class Number {
 public:
  Number() = default;
  Number(Number&& other) noexcept { swap(other); }
  Number& operator=(Number other) noexcept {
    swap(other);
    return *this;
  }
  ~Number();

  static Result<Number> take(NumberPool& pool, RecordMemory* memory = nullptr);
  /// For a number that somebody else has reserved.
  static Result<Number> adopt(std::uint32_t value, RecordMemory& memory);

  [[nodiscard]] std::uint32_t value() const { return value_; }

 private:
  void swap(Number& other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(memory_, other.memory_);
    std::swap(value_, other.value_);
  }

  NumberPool* pool_ = nullptr;
  RecordMemory* memory_ = nullptr;
  std::uint32_t value_ = 0;
};

}  // namespace softhca::adapter
