// What the interposer keeps about the provider's objects, found by their addresses.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "base/bytes.hpp"

namespace softhca::preload::interposer {

/// A hash table without a lock. An entry is never freed: it outlasts a fork, as its object does,
/// and passes to the next object that has the same address.
template <class State>
class ByAddress {
 public:
  /// Null if no object at this address was ever added.
  [[gnu::always_inline]] State* find(const void* object) const {
    Node* node = buckets_[bucket_of(object)].load(std::memory_order_acquire);
    while (node != nullptr && node->object != object) [[unlikely]] {
        node = node->next;
      }
    return node;
  }

  /// One thread at a time for each address.
  State& add(const void* object) {
    if (State* known = find(object)) return *known;
    std::atomic<Node*>& first = buckets_[bucket_of(object)];
    auto* node = new Node{{}, object, first.load()};
    while (!first.compare_exchange_weak(node->next, node)) {
    }
    return *node;
  }

 private:
  struct Node : State {
    const void* object;
    Node* next;
  };

  /// Fibonacci hashing, since allocators hand out addresses at regular steps.
  static std::uint32_t bucket_of(const void* object) {
    return static_cast<std::uint32_t>(address_of(object)) * 0x9e3779b1U >> 16;
  }

  std::array<std::atomic<Node*>, 1 << 16> buckets_{};
};

}  // namespace softhca::preload::interposer
