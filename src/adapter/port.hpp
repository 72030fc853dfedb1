// A port as its driver manages it: the link, the tables and the counters.
#pragma once

#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "adapter/address_table.hpp"

namespace softhca::adapter {

class Adapter;

struct TrafficTotals {
  std::uint64_t sent_bytes = 0, sent_packets = 0, received_bytes = 0, received_packets = 0;

  void add(const Traffic& traffic);
};

struct NamedCount {
  std::string_view name;
  std::uint64_t value;
};

/// Under the names that sysfs gives them.
struct PortCounters {
  std::vector<NamedCount> counters;
  std::vector<NamedCount> hw_counters;
};

class Port {
 public:
  Port(Adapter& adapter, PortNumber number, LinkLayer link_layer, Lid lid);

  [[nodiscard]] PortNumber number() const { return number_; }
  [[nodiscard]] PortRecord& record() const { return record_; }
  [[nodiscard]] bool ethernet() const { return record_.link_layer == LinkLayer::ethernet; }
  [[nodiscard]] bool up() const { return record_.up.load(); }
  // The next four as PortInfo has them.
  [[nodiscard]] std::uint8_t state() const;
  [[nodiscard]] std::uint8_t physical_state() const;
  [[nodiscard]] Lid subnet_manager() const { return ethernet() ? Lid{} : Lid{1}; }
  [[nodiscard]] std::uint32_t capabilities() const;
  [[nodiscard]] std::uint8_t speed() const;
  [[nodiscard]] std::uint8_t lanes() const;
  /// The active MTU.
  [[nodiscard]] Mtu mtu() const;
  [[nodiscard]] std::span<const GidEntry> gids() const;
  [[nodiscard]] std::span<const Pkey> pkeys() const;
  [[nodiscard]] PortCounters counters() const;

  /// Plugs the cable in, or pulls it.
  void set_up(bool up);
  /// Rows that stay keep their index. Those that do not fit are left out.
  void set_gids(std::span<const GidEntry> gids);
  Result<> set_pkey(std::uint16_t index, Pkey pkey);
  /// The largest IP packet that an Ethernet port's network interface carries.
  void set_interface_mtu(std::uint32_t bytes);

  AddressTable macs;
  AddressTable vlans;
  /// The network interface QPs that are registered for steering.
  std::set<Qpn> steered_qps;
  /// Of QPs that no longer exist.
  TrafficTotals past_traffic;

 private:
  void announce(EventType type);

  Adapter& adapter_;
  PortNumber number_;
  PortRecord& record_;
  std::uint32_t interface_mtu_ = UINT32_MAX;
};

}  // namespace softhca::adapter
