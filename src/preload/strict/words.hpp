// Numbers in the words of a report. fmt would bring static constructors into the library.
#pragma once

#include <string>

#include "base/bytes.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "memory/key_table.hpp"

namespace softhca::preload::strict {

using memory::AddressRange;

inline std::string text_of(AddressRange range) {
  return count_of(range.size(), "byte") + " at " + hex(range.begin);
}

inline std::string text_of(Duration time) {
  const auto micros = std::chrono::duration_cast<std::chrono::microseconds>(time).count();
  return micros < 10'000 ? std::to_string(micros) + " us" : std::to_string(micros / 1000) + " ms";
}

}  // namespace softhca::preload::strict
