// The machine's IP addresses, as the GID table of an Ethernet port.
#pragma once

#include <span>
#include <vector>

#include "base/system.hpp"

namespace softhca::host {

inline constexpr std::size_t max_host_gids = 128;

/// In the order in which their addresses are listed.
enum class InterfaceRole : std::uint8_t {
  primary,
  other,
  loopback,
  /// Without a MAC address, so libibverbs cannot make an address handle from it.
  tunnel,
};

struct HostAddress {
  /// Its type does not matter.
  GidEntry entry;
  InterfaceRole role = InterfaceRole::other;
  unsigned interface_index = 0;
};

/// Of the interfaces that are up.
Result<std::vector<HostAddress>> read_host_addresses();

/// A RoCE v1 and a RoCE v2 row for each address: within an interface the link-local address first,
/// then IPv4, then the rest. Rows of `previous` that still hold keep their index, since queue pairs
/// name them by it; those that do not are left empty or given to new addresses.
std::vector<GidEntry> gid_table(std::vector<HostAddress> addresses,
                                std::span<const GidEntry> previous);

/// Of the interface that the first row belongs to; UINT32_MAX if that is not known.
std::uint32_t interface_mtu(std::span<const GidEntry> gids);

/// A non-blocking socket that becomes readable when an address or an interface changes; none where
/// netlink is forbidden.
UniqueFd subscribe_to_address_changes();
void discard_notifications(const UniqueFd& subscription);

}  // namespace softhca::host
