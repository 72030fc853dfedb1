// The values in a fault's spec: names, times, rates and percentages.
#pragma once

#include "base/complaint.hpp"
#include "fabric/faults/spec.hpp"

namespace softhca::fabric {

/// The index of `word` in `choices`, whatever its case, and with '_' for '-' or the reverse.
std::optional<std::size_t> find_word(std::string_view word,
                                     std::span<const std::string_view> choices);
/// "unknown WHAT 'WORD'", with the nearest choice and all of them.
Complaint unknown(std::string_view what, std::string_view word,
                  std::span<const std::string_view> choices);

/// Out of FaultSpec::certain.
Outcome<std::uint32_t> parse_percentage(std::string_view text);
/// More than zero.
Outcome<Duration> parse_time(std::string_view text, std::chrono::seconds most);
/// In bits per second.
Outcome<std::uint64_t> parse_rate(std::string_view text);
Outcome<Verb> parse_verb(std::string_view text);
Outcome<std::uint16_t> parse_errno(std::string_view text);
Outcome<Status> parse_status(std::string_view text);

}  // namespace softhca::fabric
