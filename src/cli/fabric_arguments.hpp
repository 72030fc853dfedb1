// The words of a command line that describe a fabric.
#pragma once

#include "config/options.hpp"

namespace softhca::cli {

class FabricArguments {
 public:
  /// How many of the first words were an option of the fabric and its value: 0, 1 or 2.
  Outcome<std::size_t> take(std::span<const std::string> words);

  [[nodiscard]] Outcome<config::Wanted> wanted() const;

 private:
  std::vector<std::pair<const config::Option*, std::string>> settings_;
};

}  // namespace softhca::cli
