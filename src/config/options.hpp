// The options that describe a fabric. One table serves the command line, its help, the
// configuration file, the way to the daemon, and the comparison with a running fabric.
#pragma once

#include <span>

#include "base/complaint.hpp"
#include "config/description.hpp"

namespace softhca::config {

using Values = std::vector<std::string>;

struct Option {
  enum class Form : std::uint8_t { one_value, optional_value, repeatable };

  std::string_view name;
  Form form{};
  /// Both are empty for what only a file can say.
  std::string_view value_name;
  std::string_view help;
  /// Checks a value and takes it in. One that was left out is empty.
  Outcome<> (*set)(Description&, std::string_view) = nullptr;
  /// The values that would make this part of a description; none if it has its default.
  Values (*show)(const Description&) = nullptr;
};

std::span<const Option> options();
/// Null if there is none.
const Option* find_option(std::string_view name);

/// A description, with the options that the user named: a running fabric must agree on those.
struct Wanted {
  Outcome<> set(const Option& option, std::string_view value);
  /// Fills in the default adapters.
  void finish();

  Description description;
  std::vector<const Option*> named;

  struct Line {
    const Option* option = nullptr;
    std::string value;
    std::uint32_t number = 0;
  };
  /// Where a file has set options, for the checks that must wait until all adapters are known.
  std::vector<Line> lines;
};

/// The first named option on which `running` disagrees, as in "with --seed 7" or "without --seed".
std::optional<std::string> contradiction(const Wanted& wanted, const Description& running);

/// Whether a fabric that has been used is as good as a new one.
bool is_reusable(const Description& description);

/// The file in a fabric's directory that holds its description.
Outcome<> save(const Description& description, const std::string& directory);
Outcome<Description> load(const std::string& directory);

}  // namespace softhca::config
