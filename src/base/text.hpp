// Small pieces of reading and writing text.
#pragma once

#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/complaint.hpp"

namespace softhca {

/// An empty text has one part.
std::vector<std::string_view> split(std::string_view text, char separator);
/// Without the white space at its ends.
std::string_view trimmed(std::string_view text);
std::string lowercase(std::string_view text);
/// With commas between.
std::string list_of(std::span<const std::string_view> words);

/// With "0x".
std::string hex(std::uint64_t number);
/// As in "1 byte" and "2 bytes".
std::string count_of(std::uint64_t count, std::string_view noun);

/// The text in a field of fixed size, which has no null character if it is full.
inline std::string_view field_text(std::span<const char> field) {
  return {field.data(), ::strnlen(field.data(), field.size())};
}

/// Decimal, or hexadecimal after "0x". `what` names it in the complaint.
Outcome<std::uint64_t> parse_number(std::string_view what, std::string_view text,
                                    std::uint64_t least, std::uint64_t most);

/// "; did you mean 'NEAREST'?", or nothing if no choice is near `word`.
std::string suggestion(std::string_view word, std::span<const std::string_view> choices);

}  // namespace softhca
