// Listing a directory without exceptions. Not for the preload library.
#pragma once

#include <filesystem>
#include <vector>

namespace softhca {

/// As many as could be read.
inline std::vector<std::filesystem::path> entries_of(const std::filesystem::path& directory) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator at(directory, error), end; !error && at != end;
       at.increment(error)) {
    entries.push_back(at->path());
  }
  return entries;
}

}  // namespace softhca
