// A counter with one writer at a time, which anybody may read.
#pragma once

#include <atomic>
#include <cstdint>

namespace softhca {

class Tally {
 public:
  /// Not a locked instruction: the caller holds the lock that makes it the only writer.
  void operator+=(std::uint64_t amount) {
#if defined(__x86_64__)
    // Compilers make three instructions of an atomic's load, add and store.
    asm("addq %1, %0" : "+m"(value_) : "er"(amount));
#else
    value_.store(get() + amount, std::memory_order_relaxed);
#endif
  }
  [[nodiscard]] std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_;
};

}  // namespace softhca
