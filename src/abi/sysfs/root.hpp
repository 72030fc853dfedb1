// What stands in for "/": the classes in /sys/class, and /dev/infiniband. The whole tree has one,
// and so has each view, whose entries link into the whole tree so that attributes stay live.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "abi/sysfs/folder.hpp"
#include "base/device_set.hpp"

namespace softhca::sysfs {

/// A device's entry in a class.
struct ClassEntry {
  std::string class_name;
  /// Of its directory, below sys/.
  std::string path;
  /// Whether /dev/infiniband has a file of the same name.
  bool has_node = false;

  [[nodiscard]] std::string name() const { return path.substr(path.rfind('/') + 1); }
};

struct InterfaceLink {
  std::string interface;
  std::uint32_t device_index = 0;
  /// Of the device's PCI function, below sys/.
  std::string path;
};

class Root {
 public:
  /// In a fabric's directory, without devices.
  static Result<Root> create(const Folder& fabric, const DeviceSet& shown);

  [[nodiscard]] const Folder& sys() const { return sys_; }
  // These two pass over a device that it does not show.
  [[nodiscard]] Result<> add(std::uint32_t device_index, const ClassEntry& entry) const;
  void remove(std::uint32_t device_index, const ClassEntry& entry) const;
  [[nodiscard]] Result<> add_rdma_cm(std::uint32_t abi_version) const;
  /// Makes /sys/class/net/IF/device of each interface lead to the first function that it shows.
  [[nodiscard]] Result<> link_interfaces(const std::vector<InterfaceLink>& links);

 private:
  Root(Folder sys, Folder nodes, const DeviceSet& shown)
      : sys_(std::move(sys)), nodes_(std::move(nodes)), shown_(shown) {}

  Folder sys_;
  Folder nodes_;
  DeviceSet shown_;
  /// Where the link in each interface's directory leads; both below sys/.
  std::map<std::string, std::string> linked_;
};

}  // namespace softhca::sysfs
