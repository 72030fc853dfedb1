// Describing the adapters to the sysfs tree.
#include <fmt/ranges.h>

#include "abi/umad/devices.hpp"
#include "base/host_names.hpp"
#include "daemon/publishing.hpp"

namespace softhca::daemon {
namespace {

sysfs::Port describe(const adapter::Port& port) {
  return {.link_layer = port.shown_link_layer(),
          .state = sysfs::PortState{port.state()},
          .physical_state = sysfs::PhysicalState{port.physical_state()},
          .lid = port.record().lid,
          .lid_mask_count = port.link().lid_mask_count,
          .sm_lid = port.subnet_manager(),
          .sm_service_level = port.link().manager_level,
          .lanes = port.lanes(),
          .speed = sysfs::LaneSpeed{port.speed()},
          .capabilities = port.capabilities(),
          .gids = {port.gids().begin(), port.gids().end()},
          .pkeys = {port.pkeys().begin(), port.pkeys().end()}};
}

sysfs::Device describe(adapter::Adapter& adapter) {
  const adapter::Identity& identity = adapter.model().identity();

  sysfs::Device device{.name = std::string(name_on_host(adapter.name())),
                       .index = adapter.state().index,
                       .pci_vendor = identity.pci_vendor,
                       .pci_device = adapter.pci_device(),
                       .virtual_functions = adapter.virtual_functions_present(),
                       .driver = std::string(identity.kernel_driver),
                       .abi_version = identity.abi_version,
                       .board_id = std::string(identity.board_id),
                       .hca_type = std::string(identity.hca_type),
                       .hardware_revision = identity.hardware_revision,
                       .firmware_version = firmware_text(identity),
                       .node_guid = adapter.state().guid,
                       .system_image_guid = adapter.system_image_guid(),
                       .node_description = "softhca " + adapter.name()};
  device.channel_adapter = !identity.closed_network;
  if (identity.virtual_functions != 0) {
    device.most_virtual_functions = adapter.state().virtual_functions;
  }
  if (adapter.state().is_virtual()) device.physical_function = adapter.state().physical;
  for (const adapter::Port& port : adapter.ports()) device.ports.push_back(describe(port));
  return device;
}

std::vector<sysfs::Counter> describe(const std::vector<adapter::NamedCount>& counts) {
  std::vector<sysfs::Counter> counters;
  counters.reserve(counts.size());
  for (const auto& [name, value] : counts) counters.push_back({name, value});
  return counters;
}

}  // namespace

std::string firmware_text(const adapter::Identity& identity) {
  return fmt::format("{}", fmt::join(identity.firmware, "."));
}

Result<> publish_devices(Trees trees, engine::Core& core) {
  for (adapter::Adapter& adapter : core.adapters()) {
    if (adapter.present()) {
      SOFTHCA_TRY(trees[adapter.state().host].update(describe(adapter)));
    } else {
      trees[adapter.state().host].remove(adapter.state().index);
    }
  }
  return publish_counters(trees, core);
}

Result<> publish_changed_ports(Trees trees, engine::Core& core) {
  for (adapter::Adapter& adapter : core.adapters()) {
    if (!std::exchange(adapter.ports_changed, false) || !adapter.present()) continue;
    SOFTHCA_TRY(trees[adapter.state().host].update(describe(adapter)));
  }
  return {};
}

Result<> publish_mad_devices(Trees trees, engine::Core& core) {
  std::uint32_t index = 0;
  for (const adapter::PortAddress port : umad::ports_of(core)) {
    sysfs::Tree& tree = trees[core.adapters()[port.node].state().host];
    if (core.adapters()[port.node].present()) {
      SOFTHCA_TRY(tree.add_mad_node({index, false}, port.node, port.port));
    }
    if (core.subnet().find(port) != nullptr) {
      SOFTHCA_TRY(tree.add_mad_node({index, true}, port.node, port.port));
    }
    ++index;
  }
  return {};
}

Result<> publish_counters(Trees trees, engine::Core& core) {
  for (adapter::Adapter& adapter : core.adapters()) {
    if (!adapter.present()) continue;
    for (const adapter::Port& port : adapter.ports()) {
      const adapter::PortCounters now = port.counters();
      SOFTHCA_TRY(trees[adapter.state().host].update_counters(
          adapter.state().index, port.number(), describe(now.counters), describe(now.hw_counters)));
    }
  }
  return {};
}

}  // namespace softhca::daemon
