// The file of `--suppressions`: a rule a line, as CHECK:PATTERN.
#pragma once

#include <vector>

#include "base/complaint.hpp"

namespace softhca::config {

inline constexpr std::size_t max_suppressions_size = std::size_t{1} << 20;

struct Suppression {
  /// A check's name, or "*".
  std::string check;
  std::string pattern;

  [[nodiscard]] bool is_for(std::string_view name) const { return check == "*" || check == name; }
  /// `function` may have its parameters.
  [[nodiscard]] bool names_function(const std::string& function) const;
  /// Of a library, a program or a source file. The pattern may leave out folders and suffixes.
  [[nodiscard]] bool names_file(const std::string& path) const;
};

Outcome<std::vector<Suppression>> read_suppressions(const std::string& path);

}  // namespace softhca::config
