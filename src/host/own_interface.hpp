// The network interface of a host that the fabric has made, and the GIDs that come from it.
#pragma once

#include <vector>

#include "base/host_names.hpp"

namespace softhca::host {

// In the host's network namespace. A host without one has only an address on loopback.
inline constexpr std::string_view own_interface = "eth0";
inline constexpr int own_interface_index = 2;
inline constexpr std::uint32_t own_interface_mtu = 9000;

/// As on a real RoCE port: the link-local address at 0 and 1, and the IPv4 address at 2 and 3.
std::vector<GidEntry> own_gids(HostNumber host, bool has_namespaces);

/// Of the interface in a row of a device's GID table, as the device's programs know it; 0 for none.
unsigned interface_index(std::string_view device, const GidEntry& row);

}  // namespace softhca::host
