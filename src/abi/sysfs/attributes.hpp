// The text of each sysfs file, in Linux's formats.
#pragma once

#include <string>
#include <vector>

#include "abi/sysfs/tree.hpp"

namespace softhca::sysfs {

struct Attribute {
  std::string name;
  std::string text;
};
using Attributes = std::vector<Attribute>;

/// A directory whose files are named by their row's number. Reading a row without text fails with
/// EINVAL, as on Linux.
struct Table {
  const char* name;
  std::vector<std::string> rows;
};

/// A file of the machine's that cannot be read, for a row without text to link to. Null if it has
/// none: such a row then has no file.
const char* unreadable_file();

/// As in "0002:c903:0000:0001".
std::string guid_text(Guid guid);
std::string pci_address(const Device& device);
std::string uverbs_name(const Device& device);

Attributes pci_attributes(const Device& device);
Attributes uverbs_attributes(const Device& device);
Attributes node_attributes(const Device& device);
Attributes port_attributes(const Port& port);
std::string mad_node_name(control::MadNode node);
Attributes mad_attributes(control::MadNode node, const Device& device, PortNumber port);
Attributes rdma_cm_attributes(std::uint32_t abi_version);
std::vector<Table> port_tables(const Port& port);

/// The interface of the first GID of each Ethernet port.
std::vector<std::string> network_interfaces(const Device& device);

}  // namespace softhca::sysfs
