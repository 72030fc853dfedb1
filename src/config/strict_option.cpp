#include "config/strict_option.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace softhca::config {
namespace {

constexpr std::string_view negation = "no-";

}  // namespace

Outcome<Checks> parse_checks(std::string_view text) {
  Checks checks = Checks::usual();
  if (text.empty()) return checks;
  for (std::string_view name : split(text, ',')) {
    const bool on = !name.starts_with(negation);
    if (!on) name.remove_prefix(negation.size());
    const auto* found = std::ranges::find(check_names, name);
    if (found == check_names.end()) {
      const std::string hint = suggestion(name, check_names);
      return complain("--strict has no check " + in_quotes(name) + (hint.empty() ? ";" : hint) +
                      " 'no-CHECK' switches one off, and the checks are " + list_of(check_names));
    }
    checks.set(static_cast<Check>(found - check_names.begin()), on);
  }
  return checks;
}

std::string option_text(Checks checks) {
  std::string text;
  for (std::size_t i = 0; i < check_names.size(); ++i) {
    const auto check = static_cast<Check>(i);
    if (checks.has(check) == Checks::usual().has(check)) continue;
    text.append(text.empty() ? "" : ",")
        .append(checks.has(check) ? "" : negation)
        .append(check_names[i]);
  }
  return text;
}

}  // namespace softhca::config
