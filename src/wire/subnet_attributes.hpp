// What a subnet management agent tells and is told. Each `layout` lists an attribute's components
// in order, the reserved ones too, as the administrator's component masks count them.
#pragma once

#include <array>

#include "softhca/types.hpp"
#include "wire/port_state.hpp"

namespace softhca::wire {

/// An SMP's payload.
using SmpData = std::array<std::byte, 64>;

enum class SmpAttribute : std::uint16_t {
  notice = 0x02,
  node_description = 0x10,
  node_info = 0x11,
  switch_info = 0x12,
  guid_info = 0x14,
  port_info = 0x15,
  pkey_table = 0x16,
  lane_mapping = 0x17,
  lane_arbitration = 0x18,
  unicast_table = 0x19,
  multicast_table = 0x1b,
  manager_info = 0x20,
  /// Mellanox's own, for FDR10. Tools ask its parts for it.
  vendor_port_info = 0xff90,
};

enum class NodeType : std::uint8_t { adapter = 1, switch_node = 2 };

struct NodeInfo {
  std::uint8_t base_version = 1, class_version = 1;
  NodeType type{};
  PortNumber port_count = 0;
  Guid system_guid{}, node_guid{}, port_guid{};
  std::uint16_t pkeys = 0, device_id = 0;
  std::uint32_t revision = 0;
  PortNumber local_port = 0;
  std::uint32_t vendor_id = 0;

  void layout(auto&& io) {
    io.field(base_version, 8);
    io.field(class_version, 8);
    io.field(type, 8);
    io.field(port_count, 8);
    io.field(system_guid, 64);
    io.field(node_guid, 64);
    io.field(port_guid, 64);
    io.field(pkeys, 16);
    io.field(device_id, 16);
    io.field(revision, 32);
    io.field(local_port, 8);
    io.field(vendor_id, 24);
  }
};

/// Widths or speeds, a bit for each.
struct LinkOptions {
  std::uint8_t supported = 0, enabled = 0, active = 0;
};

inline constexpr std::uint8_t width_1x = 1, width_4x = 2;

struct PortInfo {
  std::uint64_t management_key = 0;
  std::uint64_t gid_prefix = 0;
  Lid lid{}, manager_lid{};
  std::uint32_t capabilities = 0;
  std::uint16_t key_lease_seconds = 0;
  PortNumber local_port = 0;
  LinkOptions width, speed, extended_speed;
  PortState state = PortState::down;
  PhysicalState physical_state = PhysicalState::polling;
  PhysicalState state_when_down = PhysicalState::polling;
  std::uint8_t key_protection = 0, lid_mask_count = 0, manager_level = 0;
  Mtu neighbour_mtu{}, mtu_capability{};
  /// 1 to 5, for 1, 2, 4, 8 or 15 data lanes.
  std::uint8_t lane_capability = 0, operational_lanes = 0;
  std::uint8_t high_priority_limit = 0, arbitration_rows = 0;
  std::uint8_t stall_count = 0, head_of_queue_life = 0;
  std::uint16_t key_violations = 0, pkey_violations = 0, qkey_violations = 0;
  std::uint8_t guids = 0;
  bool reregister = false;
  std::uint8_t subnet_timeout = 0, response_time = 0;
  std::uint8_t physical_error_limit = 0, overrun_limit = 0;

  void layout(auto&& io) {
    io.field(management_key, 64);
    io.field(gid_prefix, 64);
    io.field(lid, 16);
    io.field(manager_lid, 16);
    io.field(capabilities, 32);
    io.reserved(16);  // The diagnostic code.
    io.field(key_lease_seconds, 16);
    io.field(local_port, 8);
    io.field(width.enabled, 8);
    io.field(width.supported, 8);
    io.field(width.active, 8);
    io.field(speed.supported, 4);
    io.field(state, 4);
    io.field(physical_state, 4);
    io.field(state_when_down, 4);
    io.field(key_protection, 2);
    io.reserved(3);
    io.field(lid_mask_count, 3);
    io.field(speed.active, 4);
    io.field(speed.enabled, 4);
    io.field(neighbour_mtu, 4);
    io.field(manager_level, 4);
    io.field(lane_capability, 4);
    io.reserved(4);  // InitType.
    io.field(high_priority_limit, 8);
    io.field(arbitration_rows, 8);  // Of high priority,
    io.field(arbitration_rows, 8);  // and of low.
    io.reserved(4);                 // InitTypeReply.
    io.field(mtu_capability, 4);
    io.field(stall_count, 3);
    io.field(head_of_queue_life, 5);
    io.field(operational_lanes, 4);
    // Partition enforcement and raw packet filters, in and out.
    for (int filter = 0; filter < 4; ++filter) io.reserved(1);
    io.field(key_violations, 16);
    io.field(pkey_violations, 16);
    io.field(qkey_violations, 16);
    io.field(guids, 8);
    io.field(reregister, 1);
    io.reserved(2);
    io.field(subnet_timeout, 5);
    io.reserved(3);
    io.field(response_time, 5);
    io.field(physical_error_limit, 4);
    io.field(overrun_limit, 4);
    // The credit hint, a gap, the round-trip latency and the second capability mask.
    for (const unsigned bits : {16, 8, 24, 16}) io.reserved(bits);
    io.field(extended_speed.active, 4);
    io.field(extended_speed.supported, 4);
    io.reserved(3);
    io.field(extended_speed.enabled, 5);
  }

  [[nodiscard]] std::uint8_t lanes() const { return width.active == width_1x ? 1 : 4; }
  /// As ibv_port_attr::active_speed codes it.
  [[nodiscard]] std::uint8_t lane_speed() const {
    return extended_speed.active != 0 ? static_cast<std::uint8_t>(extended_speed.active << 4)
                                      : speed.active;
  }
};

struct SwitchInfo {
  std::uint16_t unicast_capacity = 0, multicast_capacity = 0;
  Lid unicast_top{};
  std::uint8_t life_time = 0;
  bool port_state_changed = false;

  void layout(auto&& io) {
    io.field(unicast_capacity, 16);
    io.reserved(16);  // There is no random forwarding table,
    io.field(multicast_capacity, 16);
    io.field(unicast_top, 16);
    for (int port = 0; port < 3; ++port) io.reserved(8);  // and so no default port.
    io.field(life_time, 5);
    io.field(port_state_changed, 1);
    for (const unsigned bits : {2, 16, 16, 1, 1, 1, 1, 1, 3, 8, 16}) io.reserved(bits);
  }
};

struct ManagerInfo {
  static constexpr std::uint8_t master = 3;

  Guid guid{};
  std::uint64_t key = 0;
  std::uint32_t activity = 0;
  std::uint8_t priority = 0, state = 0;

  void layout(auto&& io) {
    io.field(guid, 64);
    io.field(key, 64);
    io.field(activity, 32);
    io.field(priority, 4);
    io.field(state, 4);
  }
};

enum class Trap : std::uint16_t { link_state_changed = 128, capabilities_changed = 144 };

struct Notice {
  Trap trap{};
  NodeType producer{};
  Lid issuer{};
  std::uint32_t capabilities = 0;

  void layout(auto&& io) {
    bool generic = true;
    std::uint8_t urgency = trap == Trap::link_state_changed ? 1 : 4;
    io.field(generic, 1);
    io.field(urgency, 7);
    io.field(producer, 24);
    io.field(trap, 16);
    io.field(issuer, 16);
    io.reserved(trap == Trap::link_state_changed ? 16 : 32);
    io.field(issuer, 16);
    io.reserved(16);
    io.field(capabilities, 32);
  }
};

/// What every class but subnet management answers for attribute 1.
struct ClassInfo {
  static constexpr std::uint16_t attribute = 0x01;

  std::uint8_t base_version = 1, class_version = 1;
  std::uint16_t capabilities = 0;
  std::uint8_t response_time = 16;

  void layout(auto&& io) {
    io.field(base_version, 8);
    io.field(class_version, 8);
    io.field(capabilities, 16);
    io.reserved(27);
    io.field(response_time, 5);
  }
};

}  // namespace softhca::wire
