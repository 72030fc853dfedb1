// The body of an `open_netlink` request. The reply brings a socket that speaks RDMA netlink.
#pragma once

#include "base/device_set.hpp"

namespace softhca::control {

struct NetlinkOpening {
  /// The socket's address, which replies carry.
  std::uint32_t port_id = 0;
  DeviceSet devices;
  /// It speaks devlink instead. ENODEV if that would list no device.
  std::uint32_t devlink = 0;
};

}  // namespace softhca::control
