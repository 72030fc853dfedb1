#include "subnet/port_settings.hpp"

namespace softhca::subnet {
namespace {

using wire::PhysicalState;
using wire::PortState;

bool set_addresses(wire::PortInfo& info, const wire::PortInfo& wanted, bool on_switch) {
  info.management_key = wanted.management_key;
  info.key_lease_seconds = wanted.key_lease_seconds;
  info.key_protection = wanted.key_protection;
  info.key_violations = wanted.key_violations;
  info.gid_prefix = wanted.gid_prefix;
  info.lid = wanted.lid;
  info.lid_mask_count = on_switch ? 0 : wanted.lid_mask_count;
  info.manager_lid = wanted.manager_lid;
  info.manager_level = wanted.manager_level;
  info.subnet_timeout = wanted.subnet_timeout;
  info.reregister = wanted.reregister && !on_switch;
  return wanted.lid < first_multicast_lid && wanted.manager_lid < first_multicast_lid;
}

/// 0 changes nothing, and all ones enable all that the port has.
bool enable(wire::LinkOptions& options, std::uint8_t wanted) {
  if (wanted != 0) options.enabled = wanted & options.supported;
  return options.enabled != 0;
}

/// Widths and speeds count from the link's next training.
bool set_link(wire::PortInfo& info, const wire::PortInfo& wanted) {
  constexpr std::uint8_t no_extended_speed = 30;
  static_cast<void>(enable(info.extended_speed, wanted.extended_speed.enabled));
  if (wanted.extended_speed.enabled == no_extended_speed) info.extended_speed.enabled = 0;
  if (wanted.neighbour_mtu != Mtu{}) info.neighbour_mtu = wanted.neighbour_mtu;
  if (wanted.operational_lanes != 0) info.operational_lanes = wanted.operational_lanes;
  if (wanted.state_when_down != PhysicalState::unchanged) {
    info.state_when_down = wanted.state_when_down;
  }
  info.high_priority_limit = wanted.high_priority_limit;
  info.stall_count = wanted.stall_count;
  info.head_of_queue_life = wanted.head_of_queue_life;
  info.physical_error_limit = wanted.physical_error_limit;
  info.overrun_limit = wanted.overrun_limit;
  return enable(info.width, wanted.width.enabled) && enable(info.speed, wanted.speed.enabled) &&
         info.neighbour_mtu <= info.mtu_capability &&
         info.operational_lanes <= info.lane_capability &&
         info.state_when_down <= PhysicalState::polling;
}

/// Down is left to the link's training, which takes both ends there.
bool set_states(wire::PortInfo& info, const wire::PortInfo& wanted) {
  if (wanted.physical_state > PhysicalState::disabled) return false;
  if (wanted.physical_state == PhysicalState::disabled) {
    info.physical_state = PhysicalState::disabled;
  } else if (wanted.physical_state != PhysicalState::unchanged) {
    info.physical_state = PhysicalState::polling;
  }
  if (wanted.state <= PortState::down) return true;
  if (wanted.state != PortState::armed && wanted.state != PortState::active) return false;
  const PortState before = std::exchange(info.state, wanted.state);
  return before == wanted.state || raw(before) + 1 == raw(wanted.state);
}

void clear_violations(adapter::PortRecord& port, const wire::PortInfo& wanted) {
  if (wanted.pkey_violations == 0) port.counts[raw(adapter::Count::bad_pkey)] = 0;
  if (wanted.qkey_violations == 0) port.counts[raw(adapter::Count::bad_qkey)] = 0;
}

}  // namespace

bool configure(fabric::Subnet& subnet, fabric::SubnetPort& port, const wire::PortInfo& wanted) {
  const bool on_switch = port.address.on_switch();
  // An Ethernet port is none of the subnet's business.
  if (!on_switch && port.host == nullptr) return false;
  const bool has_link = port.address.port != 0;
  wire::PortInfo info = port.info;
  if (port.is_end_port() && !set_addresses(info, wanted, on_switch)) return false;
  if (has_link && !(set_link(info, wanted) && set_states(info, wanted))) return false;

  port.info = info;
  port.retrains =
      wanted.state == PortState::down || wanted.physical_state != PhysicalState::unchanged;
  if (port.host != nullptr) clear_violations(port.host->record(), wanted);
  subnet.apply(port);
  return true;
}

}  // namespace softhca::subnet
