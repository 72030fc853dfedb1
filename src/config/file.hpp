// `--config FILE`: a fabric's description in TOML.
#pragma once

#include "config/options.hpp"

namespace softhca::config {

inline constexpr std::size_t max_file_size = std::size_t{4} << 20;
inline constexpr std::size_t max_line_length = 4096;

/// A complaint starts with "NAME:LINE: ".
Outcome<Wanted> parse_file(std::string_view text, std::string_view name);
Outcome<Wanted> read_configuration(const std::string& path);

}  // namespace softhca::config
