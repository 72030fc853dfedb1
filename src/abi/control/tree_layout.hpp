// The made-up names that the sysfs tree and the preload library's redirection agree on.
#pragma once

#include <string_view>

namespace softhca::control {

/// Below a fabric's directory: what stands in for "/". Under `--devices` the name goes on with the
/// text of a DeviceSet, which is also in `view_variable`.
inline constexpr std::string_view tree_root = "/root";
inline constexpr const char* view_variable = "SOFTHCA_VIEW";

/// How the PCI address of every adapter starts: a domain that real machines do not use.
inline constexpr std::string_view pci_domain_prefix = "50f7:";
/// The entry of /sys/devices that holds the adapters.
inline constexpr std::string_view pci_host_bridge = "pci50f7:00";
/// The one attribute that can be written.
inline constexpr std::string_view function_count_file = "sriov_numvfs";

}  // namespace softhca::control
