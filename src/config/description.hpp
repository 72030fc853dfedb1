// All that a user can say about a fabric. `run` builds it from options and a file, the daemon
// builds the fabric from it, and a later `run` compares its own with it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "softhca/topology.hpp"
#include "softhca/types.hpp"

namespace softhca::config {

/// A new field needs a row in options.cpp.
struct Description {
  /// Complete ones.
  std::vector<AdapterSpec> adapters;
  Topology topology;
  /// An IP address in its usual spelling, or empty for all of the machine's.
  std::optional<std::string> listen;
  /// An absolute path.
  std::optional<std::string> capture;
  /// In the grammar of `--fault`.
  std::vector<std::string> faults;
  std::optional<std::uint64_t> seed;
  /// What follows `--strict=`, if anything does.
  std::optional<std::string> strict;
  /// The uids that may join, beside the owner's.
  std::vector<std::uint32_t> allowed_users;

  bool operator==(const Description&) const = default;
};

}  // namespace softhca::config
