// What rdma_cm keeps for each host: its IP addresses and its port spaces. host::Host owns them.
#pragma once

#include <algorithm>
#include <span>
#include <unordered_map>
#include <vector>

#include "cm/rdma_cm/port_table.hpp"

namespace softhca::cm {

struct HostTables {
  explicit HostTables(std::uint64_t seed) : ports(seed) {}

  [[nodiscard]] bool has_address(const Gid& address) const {
    return std::ranges::find(addresses, address, &GidEntry::gid) != addresses.end();
  }
  /// The host of an adapter.
  HostTables& owner_of(std::uint32_t adapter) {
    const auto found = std::ranges::find_if(
        all_hosts, [&](const HostTables* host) { return host->devices.has(adapter); });
    return found != all_hosts.end() ? **found : *this;
  }
  /// Null unless it is the address of another of the fabric's hosts.
  [[nodiscard]] const HostTables* peer_at(const Gid& address) const {
    const auto found = std::ranges::find_if(all_hosts, [&](const HostTables* host) {
      return host != this && host->has_address(address);
    });
    return found != all_hosts.end() ? *found : nullptr;
  }

  /// Of the fabric, this one included. It may be empty if there is no other.
  std::span<HostTables* const> all_hosts;
  DeviceSet devices;
  bool crashed = false;
  /// An InfiniBand port has no table for them, and stands in for all.
  std::vector<GidEntry> addresses;
  PortTable ports;
  /// How many ids have each `served_port`.
  std::unordered_map<std::uint16_t, std::uint32_t> served_ports;
};

}  // namespace softhca::cm
