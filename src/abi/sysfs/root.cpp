#include "abi/sysfs/root.hpp"

#include <filesystem>

#include "abi/control/device_nodes.hpp"
#include "abi/control/tree_layout.hpp"
#include "base/result.hpp"

namespace softhca::sysfs {

Result<Root> Root::create(const Folder& fabric, const DeviceSet& shown) {
  const std::string whole(control::tree_root.substr(1));
  const std::string name = whole + shown.text();
  SOFTHCA_LET(sys, fabric.enter(name + "/sys"));
  SOFTHCA_LET(nodes, fabric.enter(name + "/dev/infiniband"));
  SOFTHCA_TRY(sys.enter("class/infiniband"));
  SOFTHCA_LET(verbs, sys.enter("class/infiniband_verbs"));
  SOFTHCA_TRY(verbs.add_file("abi_version", "6\n"));
  SOFTHCA_LET(mads, sys.enter("class/infiniband_mad"));
  SOFTHCA_TRY(mads.add_file("abi_version", "5\n"));
  if (name != whole) {
    SOFTHCA_TRY(sys.add_link("devices", "../../" + whole + "/sys/devices"));
    SOFTHCA_TRY(sys.add_link("bus", "../../" + whole + "/sys/bus"));
  }
  return Root(std::move(sys), std::move(nodes), shown);
}

Result<> Root::add(std::uint32_t device_index, const ClassEntry& entry) const {
  if (!shown_.has(device_index)) return {};
  if (entry.has_node) SOFTHCA_TRY(nodes_.add_file(entry.name(), "", 0666));
  return sys_.add_link("class/" + entry.class_name + "/" + entry.name(), "../../" + entry.path);
}

void Root::remove(std::uint32_t device_index, const ClassEntry& entry) const {
  if (!shown_.has(device_index)) return;
  sys_.remove("class/" + entry.class_name + "/" + entry.name());
  if (entry.has_node) nodes_.remove(entry.name());
}

Result<> Root::add_rdma_cm(std::uint32_t abi_version) const {
  const std::string name(control::rdma_cm_node);
  SOFTHCA_LET(folder, sys_.enter("class/misc/" + name));
  SOFTHCA_TRY(folder.write({}, rdma_cm_attributes(abi_version)));
  return nodes_.add_file(name, "", 0666);
}

Result<> Root::link_interfaces(const std::vector<InterfaceLink>& links) {
  std::map<std::string, std::string> wanted;
  for (const auto& [interface, device_index, path] : links) {
    if (!shown_.has(device_index)) continue;
    wanted.emplace("class/net/" + interface, path);
    // For programs that follow links one by one. The views share this part with the whole tree.
    std::error_code error;
    const std::string real = std::filesystem::canonical("/sys/class/net/" + interface, error);
    if (shown_.text().empty() && real.starts_with("/sys/devices/")) {
      wanted.emplace(real.substr(real.find("devices/")), path);
    }
  }
  if (wanted == linked_) return {};
  for (const auto& [place, path] : linked_) sys_.remove(place + "/device");
  for (const auto& [place, path] : wanted) {
    std::string up = "../";
    for (const char letter : place) up += letter == '/' ? "../" : "";
    SOFTHCA_LET(folder, sys_.enter(place));
    SOFTHCA_TRY(folder.add_link("device", up + path));
  }
  linked_ = std::move(wanted);
  return {};
}

}  // namespace softhca::sysfs
