// What iproute2's `devlink` asks about adapters, over generic netlink.
#pragma once

#include <vector>

#include "abi/netlink/inventory.hpp"
#include "base/device_set.hpp"
#include "softhca/reason.hpp"

namespace softhca::netlink {

/// The visible devices that devlink lists.
std::vector<std::string> devlink_devices(const Inventory& inventory, const DeviceSet& visible);

/// The bodies of the messages that answer one of this type and body.
Result<std::vector<Bytes>> answer_devlink(const std::vector<std::string>& devices,
                                          std::uint16_t type, bool dumps, ByteView body);

}  // namespace softhca::netlink
