// Hands out the lowest number that is free.
#pragma once

#include <cstdint>
#include <optional>
#include <queue>
#include <vector>

namespace softhca::mad {

class HandlePool {
 public:
  /// The numbers run from 0 to `limit` - 1.
  explicit HandlePool(std::uint32_t limit) : limit_(limit) {}

  std::optional<std::uint32_t> take() {
    if (returned_.empty()) return fresh_ < limit_ ? std::optional(fresh_++) : std::nullopt;
    const std::uint32_t lowest = returned_.top();
    returned_.pop();
    return lowest;
  }
  void give_back(std::uint32_t number) { returned_.push(number); }
  [[nodiscard]] std::uint32_t limit() const { return limit_; }

 private:
  std::uint32_t limit_;
  std::uint32_t fresh_ = 0;
  std::priority_queue<std::uint32_t, std::vector<std::uint32_t>, std::greater<>> returned_;
};

}  // namespace softhca::mad
