// The kernel's namespaces of a fabric's hosts. Descriptors alone hold them, and no process does, so
// they go with the daemon and the last program in them.
#pragma once

#include <array>
#include <string>

#include "base/complaint.hpp"
#include "base/system.hpp"

namespace softhca::daemon {

/// What all hosts share.
struct CommonNamespaces {
  /// None if the daemon has the privileges to do without.
  UniqueFd user;
  /// An rtnetlink socket in the network namespace that holds their switch.
  UniqueFd netlink;
};

struct HostNamespaces {
  /// In the order in which they are entered.
  enum Kind : std::uint8_t { network, uts, ipc, mount, kinds };

  std::array<UniqueFd, kinds> of;
  /// An rtnetlink socket in its network namespace.
  UniqueFd netlink;
};

Outcome<CommonNamespaces> make_common_namespaces();

/// With the host's name, /sys, /dev/shm and control::host_files, and no interface yet. `directory`
/// is the fabric's. Files that are missing there or on the machine are left out.
Outcome<HostNamespaces> make_host_namespaces(const CommonNamespaces& common,
                                             const std::string& directory, const std::string& name);

}  // namespace softhca::daemon
