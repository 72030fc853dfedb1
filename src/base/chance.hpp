// Seeded pseudo-random numbers. All of a fabric's chance comes from its one seed.
#pragma once

#include <cstdint>

namespace softhca {

/// SplitMix64. It is one word, so it can lie in shared memory, or be made afresh for each decision
/// from numbers that name the decision: `Chance(seed).about(qp).about(index).below(10)`.
class Chance {
 public:
  Chance() = default;
  constexpr explicit Chance(std::uint64_t seed) : state_(seed) {}

  /// An independent sequence, which depends only on this one's state and on `subject`.
  [[nodiscard]] constexpr Chance about(std::uint64_t subject) const {
    return Chance(Chance(Chance(*this).next() ^ subject).next());
  }

  constexpr std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  /// From 0 to `limit` - 1. `limit` is not 0.
  constexpr std::uint64_t below(std::uint64_t limit) { return next() % limit; }

 private:
  std::uint64_t state_ = 0;
};

}  // namespace softhca
