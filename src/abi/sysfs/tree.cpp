#include "abi/sysfs/tree.hpp"

#include <algorithm>
#include <map>

#include "abi/control/device_nodes.hpp"
#include "abi/control/tree_layout.hpp"
#include "abi/sysfs/attributes.hpp"
#include "abi/sysfs/root.hpp"
#include "base/result.hpp"

namespace softhca::sysfs {
namespace {

using CounterValues = std::map<std::string, std::uint64_t, std::less<>>;

struct WrittenCounters {
  CounterValues standard;
  CounterValues hardware;
};

struct WrittenDevice {
  Device device;
  std::vector<WrittenCounters> counters;
  std::vector<ClassEntry> entries;
};

// Paths below sys/.
std::string pci_path(const Device& device) {
  return "devices/" + std::string(control::pci_host_bridge) + "/" + pci_address(device);
}
std::string node_path(const Device& device) {
  return pci_path(device) + "/infiniband/" + device.name;
}
std::string uverbs_path(const Device& device) {
  return pci_path(device) + "/infiniband_verbs/" + uverbs_name(device);
}
std::string port_path(const Device& device, std::size_t number) {
  return node_path(device) + "/ports/" + std::to_string(number);
}

/// Soft-RoCE is not.
bool is_on_pci_bus(const Device& device) { return device.pci_vendor != 0; }

std::string function_count_path(const Device& device) {
  return pci_path(device) + "/" + std::string(control::function_count_file);
}
/// In the directory of its physical function, which has that index.
std::string virtual_link_name(const Device& device, std::uint32_t physical) {
  return "virtfn" + std::to_string(device.index - physical - 1);
}

Result<> add_link(const Folder& parent, const std::string& path, const std::string& name,
                  const std::string& target) {
  SOFTHCA_LET(folder, parent.enter(path));
  return folder.add_link(name, target);
}

Result<> write_tables(const Folder& folder, const Port* before, const Port& port) {
  const std::vector<Table> tables = port_tables(port);
  const auto old_tables =
      before != nullptr ? port_tables(*before) : std::vector<Table>(tables.size());
  for (std::size_t i = 0; i < tables.size(); ++i) {
    SOFTHCA_LET(table, folder.enter(tables[i].name));
    SOFTHCA_TRY(table.write(old_tables[i], tables[i]));
  }
  return {};
}

Result<> write_port(const Folder& folder, const Port* before, const Port& port) {
  // A subnet manager changes a port many times, and seldom its tables.
  if (before == nullptr || before->gids != port.gids || before->pkeys != port.pkeys) {
    SOFTHCA_TRY(write_tables(folder, before, port));
  }
  return folder.write(before != nullptr ? port_attributes(*before) : Attributes{},
                      port_attributes(port));
}

/// What may change during a device's life. `before` is null the first time.
Result<> write_state(const Folder& sys, const Device* before, const Device& device) {
  SOFTHCA_LET(node, sys.enter(node_path(device)));
  SOFTHCA_TRY(node.write(before != nullptr ? node_attributes(*before) : Attributes{},
                         node_attributes(device)));
  for (std::size_t i = 0; i < device.ports.size(); ++i) {
    const Port* old_port = before != nullptr ? &before->ports[i] : nullptr;
    if (old_port != nullptr && *old_port == device.ports[i]) continue;
    SOFTHCA_LET(port, sys.enter(port_path(device, i + 1)));
    SOFTHCA_TRY(write_port(port, old_port, device.ports[i]));
  }

  const auto interfaces = network_interfaces(device);
  if (before != nullptr && network_interfaces(*before) == interfaces) return {};
  SOFTHCA_LET(net, sys.enter(pci_path(device) + "/net"));
  if (before != nullptr) {
    for (const std::string& name : network_interfaces(*before)) net.remove(name);
  }
  for (const std::string& name : interfaces) {
    SOFTHCA_TRY(net.add_link(name, "/sys/class/net/" + name));
  }
  // Programs take the folder as a promise of an interface.
  if (interfaces.empty()) sys.remove(pci_path(device) + "/net");
  return {};
}

/// Links a virtual function and its physical one, or tells how many a physical one has.
Result<> add_sr_iov(const Folder& sys, const Folder& pci, const Device& device) {
  if (const auto index = device.physical_function) {
    const Device physical{.index = *index};
    SOFTHCA_TRY(pci.add_link("physfn", "../" + pci_address(physical)));
    return add_link(sys, pci_path(physical), virtual_link_name(device, *index),
                    "../" + pci_address(device));
  }
  if (!device.most_virtual_functions) return {};
  SOFTHCA_TRY(sys.add_file(function_count_path(device),
                           std::to_string(device.virtual_functions) + "\n", 0644));
  return pci.add_file("sriov_totalvfs", std::to_string(*device.most_virtual_functions) + "\n");
}

Result<> add_pci_function(const Folder& sys, const Device& device) {
  const std::string driver = "bus/pci/drivers/" + device.driver;
  SOFTHCA_LET(pci, sys.enter(pci_path(device)));
  SOFTHCA_TRY(pci.write({}, pci_attributes(device)));
  SOFTHCA_TRY(add_sr_iov(sys, pci, device));
  SOFTHCA_TRY(pci.add_link("driver", "../../../" + driver));
  SOFTHCA_TRY(pci.add_link("subsystem", "../../../bus/pci"));
  SOFTHCA_TRY(add_link(sys, driver, pci_address(device), "../../../../" + pci_path(device)));
  if (!is_on_pci_bus(device)) return {};
  return add_link(sys, "bus/pci/devices", pci_address(device), "../../../" + pci_path(device));
}

Result<> write_counters(const Folder& sys, const std::string& path, CounterValues& written,
                        std::span<const Counter> counters) {
  std::optional<Folder> folder;
  for (const auto& [name, value] : counters) {
    const auto known = written.find(name);
    if (known != written.end() && known->second == value) continue;
    if (!folder) {
      SOFTHCA_LET(entered, sys.enter(path));
      folder = std::move(entered);
    }
    const std::string file(name);
    const std::string text = std::to_string(value) + "\n";
    SOFTHCA_TRY(known == written.end() ? folder->add_file(file, text, 0644)
                                       : folder->overwrite(file, text));
    written[file] = value;
  }
  return {};
}

}  // namespace

struct Tree::State {
  [[nodiscard]] const Folder& sys() const { return roots.begin()->second.sys(); }

  /// Links an entry's directory with its PCI function and its class.
  Result<> add_to_class(WrittenDevice& written, ClassEntry entry) const {
    const auto& [class_name, path, has_node] = written.entries.emplace_back(std::move(entry));
    SOFTHCA_TRY(add_link(sys(), path, "device", "../../../" + pci_address(written.device)));
    SOFTHCA_TRY(add_link(sys(), path, "subsystem", "../../../../../class/" + class_name));
    for (const auto& [name, root] : roots) {
      SOFTHCA_TRY(root.add(written.device.index, written.entries.back()));
    }
    return {};
  }

  Result<> link_interfaces() {
    std::vector<InterfaceLink> links;
    for (const auto& [index, written] : devices) {
      if (!is_on_pci_bus(written.device)) continue;
      for (const std::string& interface : network_interfaces(written.device)) {
        links.push_back({interface, index, pci_path(written.device)});
      }
    }
    for (auto& [name, root] : roots) SOFTHCA_TRY(root.link_interfaces(links));
    return {};
  }

  Folder fabric;
  /// By the text of what they show, which puts the whole tree's first.
  std::map<std::string, Root> roots;
  std::map<std::uint32_t, WrittenDevice> devices;
  std::optional<std::uint32_t> rdma_cm_version;
};

Tree::Tree(std::unique_ptr<State> state) : state_(std::move(state)) {}
Tree::Tree(Tree&&) noexcept = default;
Tree& Tree::operator=(Tree&&) noexcept = default;
Tree::~Tree() = default;

Result<Tree> Tree::create(const std::string& directory) {
  SOFTHCA_LET(fabric, Folder::open(directory));
  Tree tree(std::make_unique<State>(State{std::move(fabric)}));
  SOFTHCA_TRY(tree.add_view({}));
  return tree;
}

Result<> Tree::add_view(const DeviceSet& shown) {
  if (state_->roots.contains(shown.text())) return {};
  if (state_->roots.size() > max_views) return refuse(reasons::SystemError{ENOSPC});
  const auto make = [&]() -> Result<> {
    SOFTHCA_LET(root, Root::create(state_->fabric, shown));
    if (const auto version = state_->rdma_cm_version) SOFTHCA_TRY(root.add_rdma_cm(*version));
    for (const auto& [index, written] : state_->devices) {
      for (const ClassEntry& entry : written.entries) SOFTHCA_TRY(root.add(index, entry));
    }
    state_->roots.emplace(shown.text(), std::move(root));
    return {};
  };
  const Result<> made = make();
  if (!made) state_->fabric.remove_all(std::string(control::tree_root.substr(1)) + shown.text());
  return made.and_then([&] { return state_->link_interfaces(); });
}

Result<> Tree::update(const Device& device) {
  const Folder& sys = state_->sys();
  if (const auto known = state_->devices.find(device.index); known != state_->devices.end()) {
    Device& written = known->second.device;
    if (written == device) return {};
    if (device.ports.size() != written.ports.size()) {
      return refuse(reasons::InvalidValue{Quantity::port, device.ports.size()});
    }
    SOFTHCA_TRY(write_state(sys, &written, device));
    if (written.virtual_functions != device.virtual_functions) {
      SOFTHCA_TRY(sys.overwrite(function_count_path(device),
                                std::to_string(device.virtual_functions) + "\n"));
    }
    const bool moved = network_interfaces(written) != network_interfaces(device);
    written = device;
    return moved ? state_->link_interfaces() : Result<>{};
  }

  SOFTHCA_TRY(add_pci_function(sys, device));
  SOFTHCA_TRY(write_state(sys, nullptr, device));
  SOFTHCA_LET(uverbs, sys.enter(uverbs_path(device)));
  SOFTHCA_TRY(uverbs.write({}, uverbs_attributes(device)));
  WrittenDevice& written =
      state_->devices[device.index] = {device, std::vector<WrittenCounters>(device.ports.size())};
  if (!network_interfaces(device).empty()) SOFTHCA_TRY(state_->link_interfaces());
  SOFTHCA_TRY(state_->add_to_class(written, {"infiniband", node_path(device)}));
  return state_->add_to_class(written, {"infiniband_verbs", uverbs_path(device), true});
}

void Tree::remove(std::uint32_t device_index) {
  const auto written = state_->devices.extract(device_index);
  if (!written) return;
  for (const auto& [name, root] : state_->roots) {
    for (const ClassEntry& entry : written.mapped().entries) root.remove(device_index, entry);
  }
  const Folder& sys = state_->sys();
  const Device& device = written.mapped().device;
  if (const auto index = device.physical_function) {
    sys.remove(pci_path({.index = *index}) + "/" + virtual_link_name(device, *index));
  }
  sys.remove("bus/pci/drivers/" + device.driver + "/" + pci_address(device));
  sys.remove("bus/pci/devices/" + pci_address(device));
  sys.remove_all(pci_path(device));
  static_cast<void>(state_->link_interfaces());
}

std::optional<std::uint32_t> Tree::owner_of_function_count(std::uint64_t inode) const {
  for (const auto& [index, written] : state_->devices) {
    if (inode != 0 && state_->sys().inode_of(function_count_path(written.device)) == inode) {
      return index;
    }
  }
  return std::nullopt;
}

Result<> Tree::update_counters(std::uint32_t device_index, PortNumber port,
                               std::span<const Counter> counters,
                               std::span<const Counter> hw_counters) {
  const auto known = state_->devices.find(device_index);
  if (known == state_->devices.end() || port == 0 || port > known->second.counters.size()) {
    return refuse(reasons::InvalidValue{Quantity::port, port});
  }
  WrittenCounters& written = known->second.counters[port - 1];
  const std::string path = port_path(known->second.device, port);
  SOFTHCA_TRY(write_counters(state_->sys(), path + "/counters", written.standard, counters));
  return write_counters(state_->sys(), path + "/hw_counters", written.hardware, hw_counters);
}

Result<> Tree::add_mad_node(control::MadNode node, std::uint32_t device_index, PortNumber port) {
  WrittenDevice& written = state_->devices.at(device_index);
  const Device& device = written.device;
  const std::string path = pci_path(device) + "/infiniband_mad/" + mad_node_name(node);
  if (std::ranges::count(written.entries, path, &ClassEntry::path) != 0) return {};
  SOFTHCA_LET(folder, state_->sys().enter(path));
  SOFTHCA_TRY(folder.write({}, mad_attributes(node, device, port)));
  return state_->add_to_class(written, {"infiniband_mad", path, true});
}

Result<> Tree::add_rdma_cm(std::uint32_t abi_version) {
  state_->rdma_cm_version = abi_version;
  for (const auto& [name, root] : state_->roots) SOFTHCA_TRY(root.add_rdma_cm(abi_version));
  return {};
}

}  // namespace softhca::sysfs
