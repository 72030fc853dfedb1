// The names and addresses of a fabric's hosts. With hosts, a device is called "HOST/DEVICE"
// wherever the whole fabric is in view, and just "DEVICE" on its own host.
#pragma once

#include <cstdint>
#include <string_view>

#include "softhca/types.hpp"

namespace softhca {

inline constexpr std::size_t max_host_name = 32;

/// Empty in a fabric without hosts.
constexpr std::string_view host_of_device(std::string_view device) {
  return device.substr(0, device.find('/') == device.npos ? 0 : device.find('/'));
}
constexpr std::string_view name_on_host(std::string_view device) {
  return device.substr(device.find('/') + 1);
}

/// The last byte of a host's IPv4 address.
enum class HostNumber : std::uint8_t {};
inline constexpr std::size_t max_hosts = 254;

/// The first three: of hosts that have namespaces, and of those that share the machine's loopback
/// interface. rdma_cm does not take the latter for loopback addresses.
using HostPrefix = std::array<std::uint8_t, 3>;
inline constexpr HostPrefix isolated_prefix{192, 0, 2};
inline constexpr HostPrefix loopback_prefix{127, 192, 2};

/// It ends as each of the host's GIDs does.
constexpr Mac mac_of(HostNumber host) { return {0x02, 0, 192, 0, 2, raw(host)}; }

}  // namespace softhca
