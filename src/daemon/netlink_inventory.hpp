// The fabric's devices, ports and objects in the terms of RDMA netlink.
#pragma once

#include "abi/netlink/inventory.hpp"
#include "abi/ucma/device.hpp"
#include "engine/core.hpp"

namespace softhca::daemon {

class NetlinkInventory final : public netlink::Inventory {
 public:
  /// Nothing, for what is not a program that is alive.
  using PidFinder = std::function<std::optional<int>(ProcessId)>;

  NetlinkInventory(engine::Core& core, ucma::Device& rdma_cm, PidFinder pid_of)
      : core_(core), rdma_cm_(rdma_cm), pid_of_(std::move(pid_of)) {}

  [[nodiscard]] std::uint32_t device_count() const override;
  [[nodiscard]] bool present(std::uint32_t device) const override;
  [[nodiscard]] std::uint32_t shown_index(std::uint32_t device) const override {
    return core_.adapters()[device].kernel_index;
  }
  [[nodiscard]] std::string_view name(std::uint32_t device) const override;
  [[nodiscard]] PortNumber port_count(std::uint32_t device) const override;
  [[nodiscard]] std::optional<std::string> devlink_address(std::uint32_t device) const override;
  [[nodiscard]] netlink::Attributes describe_device(std::uint32_t device) const override;
  [[nodiscard]] netlink::Attributes describe_port(std::uint32_t device,
                                                  PortNumber number) const override;
  [[nodiscard]] std::optional<netlink::Attributes> describe_node(
      std::string_view type, std::optional<std::uint32_t> device, PortNumber port) const override;
  [[nodiscard]] std::vector<netlink::Counter> counters(std::uint32_t device,
                                                       PortNumber port) const override;
  [[nodiscard]] std::vector<netlink::Resource> resources(std::uint32_t device,
                                                         netlink::ResourceKind kind) const override;

 private:
  [[nodiscard]] netlink::Attributes owner(std::optional<ProcessId> process) const;
  [[nodiscard]] std::vector<netlink::Resource> cm_ids(std::uint32_t device) const;

  engine::Core& core_;
  ucma::Device& rdma_cm_;
  PidFinder pid_of_;
};

}  // namespace softhca::daemon
