// One machine of a fabric: its adapters, its IP addresses and its rdma_cm ports.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "adapter/adapter.hpp"
#include "cm/rdma_cm/host_tables.hpp"

namespace softhca::host {

class Host {
 public:
  /// The seed decides which ephemeral ports it picks.
  explicit Host(std::uint64_t seed) : cm_tables_(seed) {}

  /// The adapter's Ethernet ports get the addresses of `interface`, or all if that is empty.
  Result<> add_adapter(adapter::Adapter& adapter, const std::string& interface);
  void remove_adapter(const adapter::Adapter& adapter) {
    std::erase_if(slots_, [&](const Slot& slot) { return slot.adapter == &adapter; });
  }
  /// Gives them to rdma_cm, and as GIDs to the Ethernet ports. Without `mtu`, they follow that of
  /// their first.
  void set_addresses(std::vector<GidEntry> addresses, std::optional<std::uint32_t> mtu = {});

  [[nodiscard]] cm::HostTables& cm_tables() { return cm_tables_; }

 private:
  struct Slot {
    adapter::Adapter* adapter;
    std::string interface;
  };

  std::vector<Slot> slots_;
  cm::HostTables cm_tables_;
};

}  // namespace softhca::host
