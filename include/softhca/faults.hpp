// Faults that are injected on purpose. docs/reference/faults.md has their grammar.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tl/expected.hpp>

namespace softhca {

/// A fabric numbers its faults from 1, and never uses a number again.
enum class FaultId : std::uint32_t { none };

struct Fault {
  FaultId id{};
  std::string spec;
  /// The packets, calls or requests that its filters have matched, and how often it has struck.
  std::uint64_t matched = 0, struck = 0;
};

/// Why a spec was refused.
struct FaultError {
  /// Of the first character that is wrong, from 0.
  std::size_t position = 0;
  /// One line, with the valid choices.
  std::string message;
};

/// One line with the spec, the column and the message.
std::string describe(const FaultError& error, std::string_view spec);

}  // namespace softhca
