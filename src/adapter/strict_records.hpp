// What the processes of a strict fabric share. All zero is a fabric that is not strict.
#pragma once

#include "base/process_table.hpp"
#include "base/strict_checks.hpp"
#include "memory/key_table.hpp"

namespace softhca::adapter {

/// Memory that a process has given up under a live region.
struct Loss {
  enum class Kind : std::uint8_t { freed, unmapped };

  Kind kind;
  std::uint8_t adapter;
  Lkey region;
  memory::AddressRange range;
  Instant when;
};

/// The latest losses of one process, which alone writes them. Its peers check their requests.
struct LossTable {
  static constexpr std::uint32_t capacity = 64;

  /// Odd during a change.
  std::atomic<std::uint32_t> version;
  std::atomic<std::uint32_t> count;
  std::int32_t pid;
  std::array<Loss, capacity> losses;
};

struct StrictState {
  Checks checks;
  /// By process slot.
  std::array<LossTable, ProcessTable::capacity> losses;
};

}  // namespace softhca::adapter
