// The words of a command line that describe a fabric.
#pragma once

#include "config/options.hpp"

namespace softhca::cli {

/// It has no row in the table, because it stands for all the others.
inline constexpr config::Option file_option{
    "config", config::Option::Form::one_value, "FILE",
    "Read adapters, switches, cables and these options from a TOML file"};

class FabricArguments {
 public:
  /// How many of the first words were an option of the fabric and its value: 0, 1 or 2.
  Outcome<std::size_t> take(std::span<const std::string> words);

  /// What the file says, and on top of that what the other options say.
  [[nodiscard]] Outcome<config::Wanted> wanted() const;

 private:
  std::vector<std::pair<const config::Option*, std::string>> settings_;
};

}  // namespace softhca::cli
