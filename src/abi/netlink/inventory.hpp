// What RDMA netlink can tell of a fabric. Devices go by their index; all that are named exist.
#pragma once

#include <string>

#include "abi/netlink/attributes.hpp"
#include "softhca/ids.hpp"

namespace softhca::netlink {

enum class ResourceKind : std::uint8_t { pd, cq, qp, cm_id, mr, ctx, srq };

struct Resource {
  /// What a request for it alone names.
  std::uint32_t number = 0;
  /// 0 if it has none.
  PortNumber port = 0;
  /// All the others.
  Attributes attributes;
};

struct Counter {
  std::string_view name;
  std::uint64_t value = 0;
};

class Inventory {
 public:
  [[nodiscard]] virtual std::uint32_t device_count() const = 0;
  /// The indexes have gaps where virtual functions have been removed.
  [[nodiscard]] virtual bool present(std::uint32_t /*device*/) const { return true; }
  /// The index that netlink shows. It only swaps two, so it also leads back.
  [[nodiscard]] virtual std::uint32_t shown_index(std::uint32_t device) const { return device; }
  [[nodiscard]] virtual std::string_view name(std::uint32_t device) const = 0;
  [[nodiscard]] virtual PortNumber port_count(std::uint32_t device) const = 0;

  /// Its PCI address, if devlink lists it.
  [[nodiscard]] virtual std::optional<std::string> devlink_address(std::uint32_t /*device*/) const {
    return std::nullopt;
  }

  // These leave out the device's index and name, and the port's number.
  [[nodiscard]] virtual Attributes describe_device(std::uint32_t device) const = 0;
  [[nodiscard]] virtual Attributes describe_port(std::uint32_t device, PortNumber port) const = 0;
  /// The character device of this type, as in "uverbs", if there is one. `port` may be 0.
  [[nodiscard]] virtual std::optional<Attributes> describe_node(std::string_view type,
                                                                std::optional<std::uint32_t> device,
                                                                PortNumber port) const = 0;

  [[nodiscard]] virtual std::vector<Counter> counters(std::uint32_t device,
                                                      PortNumber port) const = 0;
  [[nodiscard]] virtual std::vector<Resource> resources(std::uint32_t device,
                                                        ResourceKind kind) const = 0;

 protected:
  ~Inventory() = default;
};

}  // namespace softhca::netlink
