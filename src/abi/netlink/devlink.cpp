#include "abi/netlink/devlink.hpp"

#include <linux/devlink.h>
#include <linux/genetlink.h>

#include <algorithm>

#include "base/result.hpp"

namespace softhca::netlink {
namespace {

/// Linux gives out these numbers as modules load.
constexpr std::uint16_t devlink_family = GENL_START_ALLOC;
constexpr std::string_view roce_parameter = "enable_roce";

Bytes generic_message(std::uint8_t command, const Attributes& attributes) {
  Bytes body = to_bytes(genlmsghdr{command, DEVLINK_GENL_VERSION});
  body.insert(body.end(), attributes.bytes().begin(), attributes.bytes().end());
  return body;
}

Result<std::vector<Bytes>> find_family(std::uint8_t command, ByteView attributes) {
  if (command != CTRL_CMD_GETFAMILY) return refuse(reasons::SystemError{EOPNOTSUPP});
  if (find_text(attributes, CTRL_ATTR_FAMILY_NAME) != DEVLINK_GENL_NAME) {
    return refuse(reasons::SystemError{ENOENT});
  }
  return std::vector<Bytes>{
      generic_message(CTRL_CMD_NEWFAMILY, Attributes()
                                              .add_text(CTRL_ATTR_FAMILY_NAME, DEVLINK_GENL_NAME)
                                              .add(CTRL_ATTR_FAMILY_ID, bytes_in(devlink_family))
                                              .add_u32(CTRL_ATTR_MAXATTR, DEVLINK_ATTR_MAX))};
}

/// It is on, and only a reload of the driver could change that.
Attributes describe_roce_parameter() {
  constexpr std::uint8_t flag_type = 6;
  const Attributes value =
      Attributes()
          .add_u8(DEVLINK_ATTR_PARAM_VALUE_CMODE, DEVLINK_PARAM_CMODE_DRIVERINIT)
          .add(DEVLINK_ATTR_PARAM_VALUE_DATA, {});
  return Attributes()
      .add_text(DEVLINK_ATTR_PARAM_NAME, roce_parameter)
      .add(DEVLINK_ATTR_PARAM_GENERIC, {})
      .add_u8(DEVLINK_ATTR_PARAM_TYPE, flag_type)
      .nest(DEVLINK_ATTR_PARAM_VALUES_LIST, Attributes().nest(DEVLINK_ATTR_PARAM_VALUE, value));
}

}  // namespace

std::vector<std::string> devlink_devices(const Inventory& inventory, const DeviceSet& visible) {
  std::vector<std::string> addresses;
  for (std::uint32_t device = 0; device < inventory.device_count(); ++device) {
    if (!visible.has(device) || !inventory.present(device)) continue;
    if (const auto address = inventory.devlink_address(device)) addresses.push_back(*address);
  }
  return addresses;
}

Result<std::vector<Bytes>> answer_devlink(const std::vector<std::string>& devices,
                                          std::uint16_t type, bool dumps, ByteView body) {
  if (body.size() < sizeof(genlmsghdr)) return refuse(reasons::SystemError{EINVAL});
  const std::uint8_t command = load<genlmsghdr>(body.data()).cmd;
  const ByteView asked = body.subspan(sizeof(genlmsghdr));
  if (type == GENL_ID_CTRL) return find_family(command, asked);
  if (type != devlink_family) return refuse(reasons::SystemError{ENOENT});

  const std::string_view named = find_text(asked, DEVLINK_ATTR_DEV_NAME);
  if (!dumps && (find_text(asked, DEVLINK_ATTR_BUS_NAME) != "pci" ||
                 std::ranges::find(devices, named) == devices.end())) {
    return refuse(reasons::SystemError{ENODEV});
  }
  std::vector<Bytes> messages;
  for (const std::string& device : devices) {
    if (!dumps && device != named) continue;
    Attributes line;
    line.add_text(DEVLINK_ATTR_BUS_NAME, "pci").add_text(DEVLINK_ATTR_DEV_NAME, device);
    if (command == DEVLINK_CMD_GET) {
      messages.push_back(generic_message(DEVLINK_CMD_NEW, line));
    } else if (command == DEVLINK_CMD_PARAM_GET) {
      if (!dumps && find_text(asked, DEVLINK_ATTR_PARAM_NAME) != roce_parameter) {
        return refuse(reasons::SystemError{EINVAL});
      }
      messages.push_back(
          generic_message(command, line.nest(DEVLINK_ATTR_PARAM, describe_roce_parameter())));
    } else if (!dumps) {
      // A dump of what it lacks is empty: ports, traps, health reporters and so on.
      return refuse(reasons::SystemError{EOPNOTSUPP});
    }
  }
  return messages;
}

}  // namespace softhca::netlink
