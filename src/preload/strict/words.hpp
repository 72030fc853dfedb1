// Numbers in the words of a report. fmt would bring static constructors into the library.
#pragma once

#include <array>
#include <charconv>
#include <string>

#include "base/bytes.hpp"
#include "base/system.hpp"
#include "memory/key_table.hpp"

namespace softhca::preload::strict {

using memory::AddressRange;

inline std::string hex(std::uint64_t number) {
  std::array<char, 16> digits{};
  return "0x" +
         std::string(digits.begin(), std::to_chars(digits.begin(), digits.end(), number, 16).ptr);
}

/// As in "1 byte" and "2 bytes".
inline std::string count_of(std::uint64_t count, std::string_view noun) {
  return std::to_string(count).append(" ").append(noun).append(count == 1 ? "" : "s");
}

inline std::string text_of(AddressRange range) {
  return count_of(range.size(), "byte") + " at " + hex(range.begin);
}

inline std::string text_of(Duration time) {
  const auto micros = std::chrono::duration_cast<std::chrono::microseconds>(time).count();
  return micros < 10'000 ? std::to_string(micros) + " us" : std::to_string(micros / 1000) + " ms";
}

}  // namespace softhca::preload::strict
