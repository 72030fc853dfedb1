// A set of small numbers that any process adds to without waiting, and one drains.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

namespace softhca {

/// All zero is empty.
template <std::uint32_t Size>
class FlagSet {
 public:
  void add(std::uint32_t number) {
    words_[number / 64].fetch_or(bit(number));
    summary_[number / 64 / 64].fetch_or(bit(number / 64));
  }

  template <class Visitor>
  void drain(Visitor visit) {
    for (std::uint32_t group = 0; group < summary_.size(); ++group) {
      take_bits(summary_[group], group,
                [&](std::uint32_t word) { take_bits(words_[word], word, visit); });
    }
  }

 private:
  static constexpr std::uint64_t bit(std::uint32_t number) { return 1ULL << (number % 64); }

  template <class Visitor>
  static void take_bits(std::atomic<std::uint64_t>& word, std::uint32_t position, Visitor&& visit) {
    if (word.load() == 0) return;
    for (std::uint64_t bits = word.exchange(0); bits != 0; bits &= bits - 1) {
      visit(position * 64 + static_cast<std::uint32_t>(std::countr_zero(bits)));
    }
  }

  static constexpr std::uint32_t word_count = (Size + 63) / 64;
  std::array<std::atomic<std::uint64_t>, (word_count + 63) / 64> summary_;
  std::array<std::atomic<std::uint64_t>, word_count> words_;
};

}  // namespace softhca
