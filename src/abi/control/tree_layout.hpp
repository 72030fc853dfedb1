// The made-up names that the sysfs tree and the preload library's redirection agree on.
#pragma once

#include <array>
#include <string_view>

#include "abi/control/device_nodes.hpp"

namespace softhca::control {

/// Below a fabric's directory: what stands in for "/". Under `--devices` the name goes on with the
/// text of a DeviceSet, which is also in `view_variable`.
inline constexpr std::string_view tree_root = "/root";
inline constexpr const char* view_variable = "SOFTHCA_VIEW";

/// How the PCI address of every adapter starts: a domain that real machines do not use.
inline constexpr std::string_view pci_domain_prefix = "50f7:";
/// The entry of /sys/devices that holds the adapters.
inline constexpr std::string_view pci_host_bridge = "pci50f7:00";

/// A directory of the machine in which the fabric's entries appear.
struct Junction {
  const char* directory;
  /// Entries that start so are the fabric's, and hide the machine's. Empty: those that it has.
  std::string_view prefix;
};
inline constexpr std::string_view pci_links = "/sys/bus/pci/devices";
inline constexpr std::array<Junction, 6> junctions{{
    {"/sys/class", "infiniband"},
    {"/sys/class/misc", rdma_cm_node},
    {"/dev", "infiniband"},
    {"/sys/devices", pci_host_bridge},
    {pci_links.data(), pci_domain_prefix},
    {"/sys/bus/pci/drivers", ""},
}};

/// The one attribute that can be written.
inline constexpr std::string_view function_count_file = "sriov_numvfs";

}  // namespace softhca::control
