#include "cli/fabric_arguments.hpp"

#include <algorithm>

#include "config/file.hpp"
#include "config/hosts.hpp"
#include "config/taps.hpp"

namespace softhca::cli {
namespace {

using config::Option;

/// After an option whose value may be left out, a word can also be the program.
bool is_optional_value(const Option& option, std::span<const std::string> rest) {
  if (rest.empty() || rest.front().starts_with('-')) return false;
  config::Description trial;
  return (rest.size() > 1 && rest[1] == "--") || option.set(trial, rest.front()).has_value();
}

/// Puts the file and the line in front, if one of the file's lines alone draws the same complaint.
Complaint with_place(const Complaint& complaint, const config::Wanted& wanted,
                     const std::string& file) {
  for (const auto& [option, value, line] : wanted.lines) {
    config::Description alone{.adapters = config::adapters_of(wanted.description)};
    const Outcome<> checked =
        option->set(alone, value).and_then([&alone] { return config::check_taps(alone); });
    if (checked || checked.error().text != complaint.text) continue;
    return {printable(file) + ":" + std::to_string(line) + ": " + complaint.text};
  }
  return complaint;
}

}  // namespace

Outcome<std::size_t> FabricArguments::take(std::span<const std::string> words) {
  const std::string& word = words.front();
  const std::string name = word.substr(0, word.find('='));
  const Option* option = name.starts_with("--") ? config::find_option(name.substr(2)) : nullptr;
  if (name == "--config") option = &file_option;
  if (option == nullptr || option->help.empty()) return 0;
  const auto is_same = [&](const auto& setting) { return setting.first == option; };
  if (option->form != Option::Form::repeatable && std::ranges::any_of(settings_, is_same)) {
    return complain(name + " is given twice");
  }
  const std::span<const std::string> rest = words.subspan(1);
  if (name != word ||
      (option->form == Option::Form::optional_value && !is_optional_value(*option, rest))) {
    settings_.emplace_back(option, word.substr(std::min(name.size() + 1, word.size())));
    return 1;
  }
  if (rest.empty() || rest.front().starts_with("--")) {
    return complain(name + " needs a value: " + std::string(option->value_name));
  }
  settings_.emplace_back(option, rest.front());
  return 2;
}

Outcome<config::Wanted> FabricArguments::wanted() const {
  config::Wanted wanted;
  std::string file;
  for (const auto& [option, value] : settings_) {
    if (option != &file_option) continue;
    file = value;
    SOFTHCA_LET(from_file, config::read_configuration(value));
    wanted = std::move(from_file);
  }
  for (const auto& [option, value] : settings_) {
    if (option != &file_option) SOFTHCA_TRY(wanted.set(*option, value));
  }
  wanted.finish();
  SOFTHCA_TRY(config::check_hosts(wanted.description));
  if (const Outcome<> checked = config::check_taps(wanted.description); !checked) {
    return refuse(with_place(checked.error(), wanted, file));
  }
  return wanted;
}

}  // namespace softhca::cli
