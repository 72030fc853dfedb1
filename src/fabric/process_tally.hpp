// What a program counts for its run's report. It lies in the shared state, so it outlasts a crash.
#pragma once

#include <array>
#include <atomic>

#include "base/strict_checks.hpp"

namespace softhca::fabric {

enum class Figure : std::uint8_t {
  sends,
  writes,
  reads,
  atomics,
  other_requests,
  receives,
  completions,
  failed_completions,
  sent_bytes,
  written_bytes,
  read_bytes,
  received_bytes,
  size,
};

struct alignas(64) ProcessTally {
  std::array<std::atomic<std::uint64_t>, raw(Figure::size)> figures;
  /// A bit for each check of strict mode that has changed what the program sees, without a report.
  std::atomic<std::uint32_t> silent_checks;
  /// Its run wants to hear of each packet that a fault strikes.
  std::atomic<bool> traced;

  void add(Figure figure, std::uint64_t amount = 1) {
    figures[raw(figure)].fetch_add(amount, std::memory_order_relaxed);
  }
  void note(Check check) { silent_checks.fetch_or(1U << raw(check), std::memory_order_relaxed); }
  [[nodiscard]] bool has_noted(Check check) const {
    return (silent_checks.load() >> raw(check) & 1) != 0;
  }
};

}  // namespace softhca::fabric
