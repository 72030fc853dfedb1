// What joins the two libraries of a strict program. The second one only hooks the allocator
// and exit, and is a library of its own so that no other program has those hooks.
#pragma once

#include <atomic>
#include <cstdint>

namespace softhca::heapwatch {

inline constexpr const char* watch_symbol = "softhca_heap_watch";

/// Called from inside the allocator's entry points: it must not call them, and keeps errno.
class Listener {
 public:
  /// Just before the block goes back to the allocator.
  virtual void freeing(std::uint64_t begin, std::uint64_t end) = 0;
  virtual void allocated(std::uint64_t begin, std::uint64_t end) = 0;
  /// After the fact: regions that were registered from `epoch` on have the new pages.
  virtual void unmapped(std::uint64_t begin, std::uint64_t end, std::uint64_t epoch) = 0;
  virtual void exiting() = 0;

 protected:
  ~Listener() = default;
};

struct Watch {
  std::atomic<Listener*> listener;
  /// Counts registrations.
  std::atomic<std::uint64_t> epoch;
};

}  // namespace softhca::heapwatch
