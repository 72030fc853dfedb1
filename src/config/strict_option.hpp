// The value of --strict: names of checks to switch on, or after "no-" to switch off.
#pragma once

#include "base/complaint.hpp"
#include "base/strict_checks.hpp"

namespace softhca::config {

Outcome<Check> parse_check(std::string_view name);
Outcome<Checks> parse_checks(std::string_view text);
/// One spelling for each set, so that two can be compared. Empty for the usual ones.
std::string option_text(Checks checks);

}  // namespace softhca::config
