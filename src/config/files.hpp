// Whole files, for configurations and descriptions.
#pragma once

#include "base/complaint.hpp"
#include "base/system.hpp"

namespace softhca::config {

/// Reads to the end, so a pipe will do.
Outcome<std::string> read_file(const std::string& path, std::size_t most_bytes);
Outcome<> write_file(const std::string& path, std::string_view text);
/// `path` names the file in a complaint.
Outcome<> write_all(const UniqueFd& file, const std::string& path, std::string_view text);

/// `path` as a process with another working directory must name it.
Outcome<std::string> absolute_path(std::string_view path);

}  // namespace softhca::config
