// Small pieces of the grammars of options, configuration files and faults.
#pragma once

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

/// Decimal, or hexadecimal after "0x". `what` names it in the complaint.
Outcome<std::uint64_t> parse_number(std::string_view what, std::string_view text,
                                    std::uint64_t least, std::uint64_t most);

/// "; did you mean 'NEAREST'?", or nothing if no choice is near `word`.
std::string suggestion(std::string_view word, std::span<const std::string_view> choices);

}  // namespace softhca
