// The part of the subnet that one built-in manager sees, and the records that describe it.
#pragma once

#include "fabric/subnet.hpp"
#include "subnet/selection.hpp"

namespace softhca::subnet {

class ManagedSubnet {
 public:
  ManagedSubnet(fabric::Subnet& subnet, const fabric::SubnetPort& manager);

  [[nodiscard]] fabric::Subnet& subnet() const { return subnet_; }
  [[nodiscard]] const fabric::SubnetPort& manager() const { return manager_; }
  [[nodiscard]] const std::vector<fabric::SubnetPort*>& end_ports() const { return end_ports_; }
  /// Null if there is none. A virtual function's GID is found at its physical port.
  [[nodiscard]] fabric::SubnetPort* port_with(const Gid& gid) const;

 private:
  fabric::Subnet& subnet_;
  const fabric::SubnetPort& manager_;
  std::vector<fabric::SubnetPort*> end_ports_;
};

/// For the kinds that show the nodes' attributes and the links. False for any other kind.
bool select_descriptions(const ManagedSubnet& managed, wire::RecordKind kind, Instant now,
                         Selection& selection);
OrRefusal<> select_paths(const ManagedSubnet& managed, Selection& selection);

}  // namespace softhca::subnet
