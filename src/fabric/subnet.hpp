// The InfiniBand subnet as the fabric's owner keeps it: nodes, cables, and each port's settings.
// What the data path needs of it goes into the shared records.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

#include "adapter/adapter.hpp"
#include "fabric/forwarding.hpp"
#include "softhca/topology.hpp"
#include "wire/subnet_attributes.hpp"

namespace softhca::fabric {

struct SubnetPort {
  PortAddress address;
  /// The other end of its cable, if it has one.
  PortAddress peer;
  /// Null for a switch's port, and for an Ethernet port beside InfiniBand ones.
  adapter::Port* host = nullptr;
  wire::PortInfo info;
  bool plugged = true;
  bool qp0_open = true;
  /// A program holds its issm device.
  bool runs_manager = false;
  /// The link must go down and come up again.
  bool retrains = false;
  /// When the M_Key stops protecting it, since its manager has not been heard from.
  Instant key_lease_ends = never;
  /// Lane mappings by input port, and arbitration tables by block, where they have been set.
  std::map<std::uint32_t, wire::SmpData> lane_mappings, lane_arbitration;
  /// Of a switch's port, under the names that sysfs gives an adapter's.
  std::map<std::string_view, std::uint64_t> counts;

  [[nodiscard]] bool linked() const { return info.state >= PortState::init; }
  /// It can have a LID.
  [[nodiscard]] bool is_end_port() const {
    return address.on_switch() ? address.port == 0 : host != nullptr;
  }
};

struct SubnetNode {
  std::string name;
  /// But for the fields that depend on the port which is asked.
  wire::NodeInfo info;
  /// By number. An adapter has no port 0.
  std::vector<SubnetPort> ports;
  // Of a switch only.
  wire::SwitchInfo switch_info;
  std::vector<Pkey> pkeys;

  [[nodiscard]] bool is_switch() const { return info.type == wire::NodeType::switch_node; }
  [[nodiscard]] std::string description() const { return is_switch() ? name : "softhca " + name; }
};

/// What a path can carry.
struct PathLimits {
  Mtu mtu{};
  /// As a path record codes it.
  std::uint8_t rate = 0;
};

class Subnet final : private adapter::LinkKeeper {
 public:
  static Result<std::unique_ptr<Subnet>> create(adapter::SharedFabric& shared,
                                                std::deque<adapter::Adapter>& adapters,
                                                const Topology& topology);
  Subnet(adapter::SharedFabric& shared, std::deque<adapter::Adapter>& adapters)
      : shared_(shared), hardware_(adapters) {}
  Subnet(const Subnet&) = delete;
  Subnet& operator=(const Subnet&) = delete;
  ~Subnet();

  [[nodiscard]] const adapter::SharedFabric& shared() const { return shared_; }
  [[nodiscard]] bool manages_itself() const {
    return shared_.state().subnet_manager == SubnetManager::builtin;
  }

  [[nodiscard]] std::span<SubnetNode> switches() { return switches_; }
  // These two must exist.
  [[nodiscard]] SubnetNode& node(PortAddress at) {
    return (at.on_switch() ? switches_ : adapters_)[at.node];
  }
  [[nodiscard]] SubnetPort& port(PortAddress at) { return node(at).ports[at.port]; }
  /// Null if there is none. A virtual function's ports are not the subnet's.
  [[nodiscard]] SubnetPort* find(PortAddress at);
  [[nodiscard]] SubnetPort* find(std::string_view node_name, std::uint32_t number);
  /// Those that can have a LID: the adapters' InfiniBand ports, then each switch's port 0.
  [[nodiscard]] const std::vector<SubnetPort*>& end_ports() { return end_ports_; }
  [[nodiscard]] Guid guid_of(const SubnetPort& end_port);
  /// Its own, and then one for each virtual function that it has room for: 0 unless that is there.
  [[nodiscard]] std::vector<Guid> guids_of(const SubnetPort& end_port);
  [[nodiscard]] Gid gid_of(const SubnetPort& end_port);
  [[nodiscard]] std::span<const Pkey> pkeys_of(const SubnetPort& end_port);
  /// Whether the built-in manager is at this end port.
  [[nodiscard]] bool hosts_manager(const SubnetPort& end_port) const;
  /// Nothing, unless the tables lead from `from` to the LID `to` over active links.
  [[nodiscard]] std::optional<PathLimits> path(const SubnetPort& from, Lid to);

  /// Plugs the port's cable in, or pulls it.
  void plug(SubnetPort& port, bool plugged);
  /// Puts into effect what has been changed in `port`, which may take its link up or down.
  void apply(SubnetPort& port);
  /// For one who changes a switch's tables: the routes are resolved anew afterwards.
  void reroute(const std::function<void()>& change);
  /// Shows a port's settings to its adapter and to the data path.
  void publish(SubnetPort& port);

  // Counters: subnet_counters.cpp.
  /// For a packet that no QP has sent or received, and so has not counted.
  void count_packet(PortAddress out, PortAddress in, std::uint32_t bytes);
  /// The data path counts at its two ends only. This adds its traffic to the switches on the way.
  void update_switch_counters();

  /// Hears of what an end port would tell its manager.
  std::function<void(PortAddress end_port, wire::Trap trap)> on_trap;
  /// The built-in manager's multicast groups: the end ports that have joined each LID.
  std::map<Lid, std::vector<PortAddress>> groups;

 private:
  void plug(adapter::Port& port, bool plugged) override;
  void open_qp0(adapter::Port& port, bool open) override;

  // Building: subnet_cabling.cpp.
  void add_adapter(adapter::Adapter& adapter);
  Result<> add_switch(const SwitchSpec& spec);
  Result<> add_cable(const Cable& cable, std::size_t index);
  Result<> build(const Topology& topology);

  void train(SubnetPort& port);
  void enter(SubnetPort& port, PortState state);
  void count_on_the_way(PortAddress from, Lid lid, std::uint64_t packets, std::uint64_t bytes);

  adapter::SharedFabric& shared_;
  std::deque<adapter::Adapter>& hardware_;
  /// By index. One without InfiniBand ports has no ports here.
  std::vector<SubnetNode> adapters_;
  std::vector<SubnetNode> switches_;
  std::vector<SubnetPort*> end_ports_;
};

}  // namespace softhca::fabric
