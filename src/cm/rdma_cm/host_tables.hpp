// What rdma_cm keeps for each host: its IP addresses and its port spaces. host::Host owns them.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "cm/rdma_cm/port_table.hpp"

namespace softhca::cm {

struct HostTables {
  explicit HostTables(std::uint64_t seed) : ports(seed) {}

  [[nodiscard]] bool has_address(const Gid& address) const {
    return std::ranges::find(addresses, address, &GidEntry::gid) != addresses.end();
  }

  /// An InfiniBand port has no table for them, and stands in for all.
  std::vector<GidEntry> addresses;
  PortTable ports;
  /// How many ids have each `served_port`.
  std::unordered_map<std::uint16_t, std::uint32_t> served_ports;
};

}  // namespace softhca::cm
