#include "config/strict_option.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace softhca::config {
namespace {

constexpr std::string_view negation = "no-";

}  // namespace

Outcome<Check> parse_check(std::string_view name) {
  std::string plain = lowercase(name);
  std::ranges::replace(plain, '_', '-');
  const auto* found = std::ranges::find(check_names, plain);
  if (found != check_names.end()) return static_cast<Check>(found - check_names.begin());
  const std::string hint = suggestion(name, check_names);
  return complain("--strict has no check " + in_quotes(name) +
                  (hint.empty() ? "; the" : hint + " The") + " checks are " + list_of(check_names));
}

Outcome<Checks> parse_checks(std::string_view text) {
  Checks checks = Checks::usual();
  if (text.empty()) return checks;
  for (const std::string_view word : split(text, ',')) {
    const std::string_view name = trimmed(word);
    const bool on = !lowercase(name).starts_with(negation) && !lowercase(name).starts_with("no_");
    const Outcome<Check> check = parse_check(on ? name : name.substr(negation.size()));
    if (!check) return complain(check.error().text + ", and 'no-CHECK' switches one off");
    checks.set(*check, on);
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
