#include "abi/sysfs/attributes.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/pci_regs.h>
#include <unistd.h>

#include <algorithm>

#include "abi/control/device_nodes.hpp"
#include "abi/control/tree_layout.hpp"
#include "base/system.hpp"
#include "base/text.hpp"

namespace softhca::sysfs {
namespace {

constexpr std::uint32_t network_controller_class = 0x028000;

std::string gid_text(const Gid& gid) {
  std::string text;
  for (std::size_t at = 0; at < gid.bytes.size(); at += 2) {
    text += fmt::format("{:02x}{:02x}:", gid.bytes[at], gid.bytes[at + 1]);
  }
  text.back() = '\n';
  return text;
}

std::string interface_of(const GidEntry& entry) {
  return entry.gid.empty() ? "" : std::string(field_text(entry.interface));
}

const char* name_of(PortState state) {
  switch (state) {
    case PortState::down: return "DOWN";
    case PortState::init: return "INIT";
    case PortState::armed: return "ARMED";
    case PortState::active: return "ACTIVE";
    default: return "UNKNOWN";
  }
}

const char* name_of(PhysicalState state) {
  switch (state) {
    case PhysicalState::sleep: return "Sleep";
    case PhysicalState::polling: return "Polling";
    case PhysicalState::disabled: return "Disabled";
    case PhysicalState::training: return "PortConfigurationTraining";
    case PhysicalState::link_up: return "LinkUp";
    default: return "<unknown>";
  }
}

const char* link_layer_text(LinkLayer link_layer) {
  if (link_layer == LinkLayer::unspecified) return "Unknown\n";
  return link_layer == LinkLayer::ethernet ? "Ethernet\n" : "InfiniBand\n";
}

std::string rate_text(const Port& port) {
  const auto rate = [&](double per_lane, const char* name) {
    return fmt::format("{} Gb/sec ({}X {})\n", per_lane * port.lanes, port.lanes, name);
  };
  switch (port.speed) {
    case LaneSpeed::sdr: break;
    case LaneSpeed::ddr: return rate(5, "DDR");
    case LaneSpeed::qdr: return rate(10, "QDR");
    case LaneSpeed::fdr10: return rate(10, "FDR10");
    case LaneSpeed::fdr: return rate(14, "FDR");
    case LaneSpeed::edr: return rate(25, "EDR");
    case LaneSpeed::hdr: return rate(50, "HDR");
    case LaneSpeed::ndr: return rate(100, "NDR");
  }
  return rate(2.5, "SDR");
}

/// The lowest `count` bits, in hexadecimal words of 32 with commas between them.
std::string cpu_mask(long count) {
  const long leading = (count - 1) % 32 + 1;
  std::string mask = fmt::format("{:x}", (std::uint64_t{1} << leading) - 1);
  for (long done = leading; done < count; done += 32) mask += ",ffffffff";
  return mask + "\n";
}

/// The configuration space of a PCI Express endpoint with 8 lanes of 8 GT/s, and no BARs.
std::string pci_configuration(const Device& device) {
  constexpr std::uint32_t express = 0x60, version_2 = 2;
  constexpr std::uint32_t link = PCI_EXP_LNKSTA_CLS_8_0GB | PCI_EXP_LNKSTA_NLW_X8;
  std::string space(PCI_CFG_SPACE_SIZE, '\0');
  const auto put = [&](std::size_t at, std::uint32_t value) {
    for (; value != 0; value >>= 8) space[at++] = static_cast<char>(value);
  };
  for (const std::size_t at : {PCI_VENDOR_ID, PCI_SUBSYSTEM_VENDOR_ID}) put(at, device.pci_vendor);
  for (const std::size_t at : {PCI_DEVICE_ID, PCI_SUBSYSTEM_ID}) put(at, device.pci_device);
  put(PCI_COMMAND, PCI_COMMAND_MEMORY | PCI_COMMAND_MASTER);
  put(PCI_STATUS, PCI_STATUS_CAP_LIST);
  put(PCI_CLASS_REVISION, network_controller_class << 8 | (device.hardware_revision & 0xff));
  put(PCI_CAPABILITY_LIST, express);
  put(express + PCI_CAP_LIST_ID, PCI_CAP_ID_EXP);
  put(express + PCI_EXP_FLAGS, version_2);
  put(express + PCI_EXP_LNKCAP, link);
  put(express + PCI_EXP_LNKSTA, link);
  return space;
}

/// Six BARs and the ROM, all unused.
std::string pci_resources() {
  std::string text;
  for (int row = 0; row <= PCI_STD_NUM_BARS; ++row) {
    text += fmt::format("0x{0:016x} 0x{0:016x} 0x{0:016x}\n", 0);
  }
  return text;
}

Attributes device_node_attributes(std::string_view node, dev_t number) {
  return {{"dev", fmt::format("{}:{}\n", major(number), minor(number))},
          {"uevent", fmt::format("MAJOR={}\nMINOR={}\nDEVNAME=infiniband/{}\nDEVMODE=0666\n",
                                 major(number), minor(number), node)}};
}

}  // namespace

std::string guid_text(Guid guid) {
  const auto word = [&](int shift) { return (raw(guid) >> shift) & 0xffff; };
  return fmt::format("{:04x}:{:04x}:{:04x}:{:04x}", word(48), word(32), word(16), word(0));
}

const char* unreadable_file() {
  static constexpr const char* path = "/sys/class/net/lo/speed";
  static const bool refuses = [] {
    char first = 0;
    return ::read(open_file(path, O_RDONLY).get(), &first, 1) < 0 && errno == EINVAL;
  }();
  return refuses ? path : nullptr;
}

std::string pci_address(const Device& device) {
  return fmt::format("{}{:02x}:{:02x}.0", control::pci_domain_prefix, device.index % 256,
                     device.index / 256);
}

std::string uverbs_name(const Device& device) {
  return fmt::format("{}{}", control::uverbs_node_prefix, device.index);
}

Attributes pci_attributes(const Device& device) {
  const long cpus = std::max(::sysconf(_SC_NPROCESSORS_CONF), 1L);
  const std::string vendor = fmt::format("0x{:04x}\n", device.pci_vendor);
  const std::string part = fmt::format("0x{:04x}\n", device.pci_device);
  const std::string modalias = fmt::format(
      "pci:v{0:08X}d{1:08X}sv{0:08X}sd{1:08X}bc{2:02X}sc{3:02X}i00\n", device.pci_vendor,
      device.pci_device, network_controller_class >> 16, (network_controller_class >> 8) & 0xff);
  return {
      {"vendor", vendor},
      {"device", part},
      {"subsystem_vendor", vendor},
      {"subsystem_device", part},
      {"class", fmt::format("0x{:06x}\n", network_controller_class)},
      {"revision", fmt::format("0x{:02x}\n", device.hardware_revision & 0xff)},
      {"modalias", modalias},
      {"config", pci_configuration(device)},
      {"resource", pci_resources()},
      {"irq", "0\n"},
      {"numa_node", "-1\n"},
      {"local_cpus", cpu_mask(cpus)},
      {"local_cpulist", cpus == 1 ? "0\n" : fmt::format("0-{}\n", cpus - 1)},
      {"current_link_speed", "8.0 GT/s PCIe\n"},
      {"current_link_width", "8\n"},
      {"max_link_speed", "8.0 GT/s PCIe\n"},
      {"max_link_width", "8\n"},
      {"uevent", fmt::format("DRIVER={0}\nPCI_CLASS={1:X}\nPCI_ID={2:04X}:{3:04X}\n"
                             "PCI_SUBSYS_ID={2:04X}:{3:04X}\nPCI_SLOT_NAME={4}\nMODALIAS={5}",
                             device.driver, network_controller_class, device.pci_vendor,
                             device.pci_device, pci_address(device), modalias)},
  };
}

Attributes uverbs_attributes(const Device& device) {
  Attributes attributes =
      device_node_attributes(uverbs_name(device), control::uverbs_device_number(device.index));
  attributes.push_back({"ibdev", device.name + "\n"});
  attributes.push_back({"abi_version", fmt::format("{}\n", device.abi_version)});
  return attributes;
}

std::string mad_node_name(control::MadNode node) {
  return fmt::format("{}{}", node.is_issm ? control::issm_node_prefix : control::umad_node_prefix,
                     node.index);
}

Attributes mad_attributes(control::MadNode node, const Device& device, PortNumber port) {
  Attributes attributes =
      device_node_attributes(mad_node_name(node), control::mad_device_number(node));
  attributes.push_back({"ibdev", device.name + "\n"});
  attributes.push_back({"port", fmt::format("{}\n", port)});
  return attributes;
}

Attributes rdma_cm_attributes(std::uint32_t abi_version) {
  Attributes attributes =
      device_node_attributes(control::rdma_cm_node, control::rdma_cm_device_number());
  attributes.push_back({"abi_version", fmt::format("{}\n", abi_version)});
  return attributes;
}

Attributes node_attributes(const Device& device) {
  return {
      {"node_type", device.channel_adapter ? "1: CA\n" : "7: unspecified\n"},
      {"node_guid", guid_text(device.node_guid) + "\n"},
      {"sys_image_guid", guid_text(device.system_image_guid) + "\n"},
      {"node_desc", device.node_description + "\n"},
      {"fw_ver", device.firmware_version + "\n"},
      {"board_id", device.board_id + "\n"},
      {"hca_type", device.hca_type + "\n"},
      {"hw_rev", fmt::format("{:x}\n", device.hardware_revision)},
      {"uevent", "NAME=" + device.name + "\n"},
  };
}

Attributes port_attributes(const Port& port) {
  return {
      {"link_layer", link_layer_text(port.link_layer)},
      {"lid", fmt::format("0x{:x}\n", raw(port.lid))},
      {"lid_mask_count", fmt::format("{}\n", port.lid_mask_count)},
      {"sm_lid", fmt::format("0x{:x}\n", raw(port.sm_lid))},
      {"sm_sl", fmt::format("{}\n", port.sm_service_level)},
      {"cap_mask", fmt::format("0x{:08x}\n", port.capabilities)},
      {"rate", rate_text(port)},
      {"phys_state",
       fmt::format("{}: {}\n", raw(port.physical_state), name_of(port.physical_state))},
      {"state", fmt::format("{}: {}\n", raw(port.state), name_of(port.state))},
  };
}

std::vector<Table> port_tables(const Port& port) {
  Table gids{"gids"};
  Table types{"gid_attrs/types"};
  Table interfaces{"gid_attrs/ndevs"};
  Table pkeys{"pkeys"};
  for (const GidEntry& entry : port.gids) {
    gids.rows.push_back(gid_text(entry.gid));
    // libibverbs takes EINVAL to mean the first type, and a missing file for an error.
    const char* type = entry.gid.empty() && unreadable_file() != nullptr ? "" : "IB/RoCE v1\n";
    if (!entry.gid.empty() && entry.type == GidType::roce_v2) type = "RoCE v2\n";
    types.rows.emplace_back(type);
    const std::string interface = interface_of(entry);
    interfaces.rows.push_back(interface.empty() ? "" : interface + "\n");
  }
  for (const Pkey pkey : port.pkeys) pkeys.rows.push_back(fmt::format("0x{:04x}\n", raw(pkey)));
  return {std::move(gids), std::move(types), std::move(interfaces), std::move(pkeys)};
}

std::vector<std::string> network_interfaces(const Device& device) {
  std::vector<std::string> names;
  for (const Port& port : device.ports) {
    const auto first = std::find_if(port.gids.begin(), port.gids.end(), [](const GidEntry& entry) {
      return !interface_of(entry).empty();
    });
    if (first == port.gids.end()) continue;
    const std::string name = interface_of(*first);
    if (std::find(names.begin(), names.end(), name) == names.end()) names.push_back(name);
  }
  return names;
}

}  // namespace softhca::sysfs
