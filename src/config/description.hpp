// All that a user can say about a fabric. `run` builds it from options and a file, the daemon
// builds the fabric from it, and a later `run` compares its own with it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/host_names.hpp"
#include "softhca/topology.hpp"
#include "softhca/types.hpp"

namespace softhca::config {

struct HostSpec {
  std::string name;
  /// 0: the lowest that no other host has.
  HostNumber number{};
  /// Empty: those of the description.
  std::vector<AdapterSpec> adapters;

  bool operator==(const HostSpec&) const = default;
};

/// A new field needs a row in options.cpp.
struct Description {
  /// Complete ones. With hosts, each has these; see `adapters_of`.
  std::vector<AdapterSpec> adapters;
  /// Of `--hosts`.
  std::uint32_t host_count = 0;
  std::vector<HostSpec> named_hosts;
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

  [[nodiscard]] bool has_hosts() const { return host_count != 0 || !named_hosts.empty(); }
  bool operator==(const Description&) const = default;
};

}  // namespace softhca::config
