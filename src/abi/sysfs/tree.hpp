// The fabric's part of /sys and /dev, as real files that the preload library redirects paths to.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "abi/control/device_nodes.hpp"
#include "base/device_set.hpp"
#include "softhca/reason.hpp"
#include "wire/port_state.hpp"

namespace softhca::sysfs {

using wire::PhysicalState;
using wire::PortState;

/// The values are those of `ibv_port_attr::active_speed`.
enum class LaneSpeed : std::uint8_t {
  sdr = 1,
  ddr = 2,
  qdr = 4,
  fdr10 = 8,
  fdr = 16,
  edr = 32,
  hdr = 64,
  ndr = 128
};

struct Port {
  LinkLayer link_layer = LinkLayer::infiniband;
  PortState state = PortState::active;
  PhysicalState physical_state = PhysicalState::link_up;
  Lid lid{};
  std::uint8_t lid_mask_count = 0;
  Lid sm_lid{};
  std::uint8_t sm_service_level = 0;
  std::uint8_t lanes = 4;
  LaneSpeed speed = LaneSpeed::fdr;
  std::uint32_t capabilities = 0;
  /// Whole tables, empty rows included.
  std::vector<GidEntry> gids;
  std::vector<Pkey> pkeys;

  bool operator==(const Port&) const = default;
};

struct Device {
  /// As in "mlx4_0".
  std::string name;
  /// The N of uverbsN. It also gives the PCI address.
  std::uint32_t index = 0;
  std::uint16_t pci_vendor = 0;
  std::uint16_t pci_device = 0;
  /// The index of a virtual function's physical one, which was added before it.
  std::optional<std::uint32_t> physical_function;
  /// Of a physical function: how many it has, and could have. None if its model has no SR-IOV.
  std::uint32_t virtual_functions = 0;
  std::optional<std::uint32_t> most_virtual_functions;
  /// As in "mlx4_core".
  std::string driver;
  /// The provider's.
  std::uint32_t abi_version = 0;
  std::string board_id;
  std::string hca_type;
  std::uint32_t hardware_revision = 0;
  std::string firmware_version;
  Guid node_guid{};
  Guid system_image_guid{};
  std::string node_description;
  /// Or else its node type is unspecified.
  bool channel_adapter = true;
  /// Port 1 first.
  std::vector<Port> ports;

  bool operator==(const Device&) const = default;
};

struct Counter {
  std::string_view name;
  std::uint64_t value = 0;
};

class Tree {
 public:
  static constexpr std::size_t max_views = 1024;

  /// Makes `directory`/root, without devices.
  static Result<Tree> create(const std::string& directory);
  Tree(Tree&&) noexcept;
  Tree& operator=(Tree&&) noexcept;
  ~Tree();

  /// Adds the device with this index, or rewrites those of its files that have changed. Its name,
  /// its PCI identity and the sizes of its tables stay as they first were.
  Result<> update(const Device& device);

  /// Takes a virtual function out of the tree and its views, if it is there.
  void remove(std::uint32_t device_index);
  /// The device whose `sriov_numvfs` has this inode.
  [[nodiscard]] std::optional<std::uint32_t> owner_of_function_count(std::uint64_t inode) const;

  /// Adds the root for programs that see only these devices, unless it is there, and keeps it up.
  /// ENOSPC beyond `max_views`.
  Result<> add_view(const DeviceSet& shown);

  /// Adds or rewrites files in a port's `counters` and `hw_counters`. They are rewritten in place,
  /// so that a reader who keeps one open sees the new value.
  Result<> update_counters(std::uint32_t device_index, PortNumber port,
                           std::span<const Counter> counters, std::span<const Counter> hw_counters);

  /// Adds a umad or an issm device, for a port of a device that is there, unless it has it.
  Result<> add_mad_node(control::MadNode node, std::uint32_t device_index, PortNumber port);

  /// Adds /dev/infiniband/rdma_cm and its entry in /sys/class/misc.
  Result<> add_rdma_cm(std::uint32_t abi_version);

 private:
  struct State;
  explicit Tree(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace softhca::sysfs
