// A counter with one writer at a time, which anybody may read.
#pragma once

#include <atomic>
#include <cstdint>

namespace softhca {

class Tally {
 public:
  /// Not a locked instruction: the caller holds the lock that makes it the only writer.
  void operator+=(std::uint64_t amount) { value_.store(get() + amount, std::memory_order_relaxed); }
  [[nodiscard]] std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_;
};

}  // namespace softhca
