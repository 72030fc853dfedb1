// A port as its driver manages it: the link, the tables and the counters.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "adapter/address_table.hpp"

namespace softhca::adapter {

class Adapter;
class Port;

struct TrafficTotals {
  std::uint64_t sent_bytes = 0, sent_packets = 0, received_bytes = 0, received_packets = 0;

  void add(const Traffic& traffic);
};

/// Under the names that sysfs gives them.
struct PortCounters {
  std::vector<NamedCount> counters;
  std::vector<NamedCount> hw_counters;
};

/// What a port's link has negotiated, and what the subnet manager has set.
struct LinkStatus {
  PortState state = PortState::down;
  PhysicalState physical_state = PhysicalState::polling;
  Lid lid{};
  std::uint8_t lid_mask_count = 0;
  Lid manager_lid{};
  std::uint8_t manager_level = 0;
  std::uint8_t subnet_timeout = 0;
  std::uint64_t gid_prefix = 0;
  Mtu mtu{};
  std::uint8_t lanes = 0;
  /// As ibv_port_attr has these two.
  std::uint8_t speed = 0;
  std::uint8_t virtual_lanes = 1;
  std::uint32_t capabilities = 0;

  bool operator==(const LinkStatus&) const = default;
};

/// The subnet, which decides what becomes of an InfiniBand port's link.
class LinkKeeper {
 public:
  virtual void plug(Port& port, bool plugged) = 0;
  virtual void open_qp0(Port& port, bool open) = 0;

 protected:
  ~LinkKeeper() = default;
};

/// While one lives, its row of the GID table is given to no other address.
using GidHold = std::shared_ptr<const void>;

class Port {
 public:
  Port(Adapter& adapter, PortNumber number, LinkLayer link_layer);

  [[nodiscard]] PortNumber number() const { return number_; }
  [[nodiscard]] PortRecord& record() const { return record_; }
  [[nodiscard]] bool ethernet() const { return record_.link_layer == LinkLayer::ethernet; }
  /// What programs are told.
  [[nodiscard]] LinkLayer shown_link_layer() const;
  [[nodiscard]] bool up() const { return record_.up.load(); }
  [[nodiscard]] const LinkStatus& link() const { return link_; }
  // The next four as PortInfo has them.
  [[nodiscard]] std::uint8_t state() const { return raw(link_.state); }
  [[nodiscard]] std::uint8_t physical_state() const { return raw(link_.physical_state); }
  [[nodiscard]] Lid subnet_manager() const { return link_.manager_lid; }
  [[nodiscard]] std::uint32_t capabilities() const { return link_.capabilities; }
  [[nodiscard]] std::uint8_t speed() const { return link_.speed; }
  [[nodiscard]] std::uint8_t lanes() const { return link_.lanes; }
  /// The active MTU.
  [[nodiscard]] Mtu mtu() const;
  [[nodiscard]] std::span<const GidEntry> gids() const;
  [[nodiscard]] std::span<const Pkey> pkeys() const;
  [[nodiscard]] PortCounters counters() const;
  /// How often a subnet manager has asked its clients to register again.
  [[nodiscard]] std::uint32_t reregistrations() const { return reregistrations_; }

  /// Plugs the cable in, or pulls it. On a virtual function it switches only that function's link.
  void set_up(bool up);
  /// Tells the adapter's users what has changed.
  void set_link(const LinkStatus& link, bool reregister = false);
  void clear_counter(std::string_view name);
  /// Rows that stay keep their index. Those that do not fit are left out.
  void set_gids(std::span<const GidEntry> gids);
  /// Of an address that has been checked.
  GidHold hold_source_of(const Address& address);
  Result<> set_pkey(std::uint16_t index, Pkey pkey) { return set_pkeys(index, {&pkey, 1}); }
  Result<> set_pkeys(std::uint16_t first, std::span<const Pkey> pkeys);
  /// On a virtual function: its row `index` shows the physical port's row `physical`, or nothing.
  Result<> map_pkey(std::uint16_t index, std::optional<std::uint16_t> physical);
  /// The largest IP packet that an Ethernet port's network interface carries.
  void set_interface_mtu(std::uint32_t bytes);

  /// With its virtual function. It then has no link and no address.
  void remove();
  /// As new, with the GIDs that it has been given last.
  void restore();

  /// Null on Ethernet.
  LinkKeeper* keeper = nullptr;
  AddressTable macs;
  AddressTable vlans;
  /// Of QPs that no longer exist.
  TrafficTotals past_traffic;

 private:
  void announce(EventType type);
  /// Gives a virtual function's port the state of the physical one.
  void follow_physical(bool reregister = false);
  /// The same for its view of the P_Keys.
  void follow_physical_pkeys();

  Adapter& adapter_;
  PortNumber number_;
  PortRecord& record_;
  LinkStatus link_;
  bool held_down_ = false;
  std::uint32_t reregistrations_ = 0;
  /// While it is removed: the GIDs that it will have.
  std::optional<std::vector<GidEntry>> gids_in_store_;
  /// What each counter stood at when it was last cleared.
  std::map<std::string_view, std::uint64_t> cleared_;
  std::map<std::size_t, GidHold::weak_type> gid_holds_;
  /// The rows of a virtual function that do not show the physical row of the same index.
  std::map<std::uint16_t, std::optional<std::uint16_t>> pkey_map_;
  std::uint32_t interface_mtu_ = UINT32_MAX;
};

}  // namespace softhca::adapter
