// A fabric inside this process: its clock, its adapters and their ports. It is for one thread.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "softhca/domains.hpp"
#include "softhca/faults.hpp"
#include "softhca/topology.hpp"

namespace softhca {

class Port {
 public:
  Port(embedded::Handle<embedded::Device> device, PortNumber number)
      : device_(std::move(device)), number_(number) {}

  [[nodiscard]] PortNumber number() const { return number_; }
  [[nodiscard]] LinkLayer link_layer() const;
  [[nodiscard]] Lid lid() const;
  [[nodiscard]] Mac mac() const;
  [[nodiscard]] bool up() const;
  /// Plugs the cable in, or pulls it.
  void set_up(bool up) const;

  /// The active MTU. A FastLinQ clamps a path's to it.
  [[nodiscard]] Mtu mtu() const;
  /// The largest IP packet of an Ethernet port's network interface. At first there is no limit.
  void set_interface_mtu(std::uint32_t bytes) const;

  /// The whole table. An unused row has an empty GID.
  [[nodiscard]] std::vector<GidEntry> gids() const;
  /// Replaces an Ethernet port's GIDs. Rows that stay keep their index.
  Result<> set_gids(std::span<const GidEntry> gids) const;
  [[nodiscard]] std::vector<Pkey> pkeys() const;
  Result<> set_pkey(std::uint16_t index, Pkey pkey) const;
  /// On a virtual function: its row `index` shows the physical port's row `physical`, or nothing.
  /// At first each row shows the one of the same index.
  Result<> map_pkey(std::uint16_t index, std::optional<std::uint16_t> physical) const;

  /// The way from here to `peer`. Ethernet needs a GID, and unless told takes the first row that
  /// the peer can answer; InfiniBand uses one only if told. The peer's GID is its first of the same
  /// type and family.
  [[nodiscard]] Result<Address> address_of(const Port& peer,
                                           std::optional<std::uint8_t> gid_index = {}) const;

  /// The source MACs and the VLANs that RoCE paths use, each with its number of references.
  [[nodiscard]] std::map<Mac, std::uint32_t> mac_references() const;
  [[nodiscard]] std::map<std::uint16_t, std::uint32_t> vlan_references() const;
  /// The network interface QPs that are registered here.
  [[nodiscard]] std::vector<Qpn> steered_qps() const;
  /// By their names in sysfs, under `counters` and `hw_counters`.
  [[nodiscard]] std::map<std::string, std::uint64_t> counters() const;

 private:
  embedded::Handle<embedded::Device> device_;
  PortNumber number_;
};

struct Event {
  EventType type{};
  // Whichever of these it is about; the others are 0.
  Qpn qp{};
  Srqn srq{};
  std::uint32_t cq = 0;
  PortNumber port = 0;

  bool operator==(const Event&) const = default;
};

struct CqOptions {
  std::uint32_t entries = 255;
  /// On mlx4 a timestamp takes the place of the sender's LID and service level.
  bool timestamps = false;
};

/// The largest sizes that an adapter grants.
struct AdapterLimits {
  std::uint32_t qp_requests, segments, cq_entries, srq_requests, srq_segments;
  std::uint32_t initiator_depth, responder_depth, message_bytes;
  std::uint32_t multicast_groups, multicast_members;
};

/// What an adapter has handed out.
struct Usage {
  std::size_t domains = 0, xrc_domains = 0, keys = 0, cqs = 0, srqs = 0, qps = 0, qp_numbers = 0;
  std::size_t multicast_groups = 0, flows = 0;
  /// Of rings, doorbell records and regions that own their memory.
  std::size_t allocated_bytes = 0;
  /// Of the adapter's own tables.
  std::size_t context_bytes = 0;

  bool operator==(const Usage&) const = default;
};

class Adapter : public embedded::Handle<embedded::Device> {
 public:
  using Handle::Handle;

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] AdapterLimits limits() const;
  [[nodiscard]] Usage usage() const;
  [[nodiscard]] PortNumber port_count() const;
  [[nodiscard]] Result<Port> port(PortNumber number) const;

  Result<ProtectionDomain> create_domain() const;
  Result<CompletionQueue> create_cq(const CqOptions& options = {}) const;
  Result<XrcDomain> create_xrc_domain() const;
  /// Those who name the same file get the same domain. `open_flags` may have O_CREAT and O_EXCL.
  Result<XrcDomain> open_xrc_domain(int file, int open_flags) const;
  /// `alignment` is a power of two.
  Result<QpNumberRange> reserve_qp_numbers(std::uint32_t count, std::uint32_t alignment = 1) const;

  /// The oldest asynchronous event, after the fabric has done the work that is due.
  std::optional<Event> take_event() const;

  /// False for a virtual function that has been removed.
  [[nodiscard]] bool present() const;
  [[nodiscard]] std::uint32_t virtual_functions() const;
  /// As writing `sriov_numvfs`: 0 removes them all, and another number needs there to be none.
  /// A removed function's objects can only be polled and dropped, even after it has come back.
  Result<> set_virtual_functions(std::uint32_t count) const;

  /// A fatal error: every QP is flushed, and only polling and destroying still work.
  void fail() const;
  /// The `nth` allocation step from now fails with ENOMEM; 1 is the next, and 0 none.
  void fail_allocation(std::uint32_t nth) const;
};

enum class Clock : std::uint8_t {
  /// Starts at zero, and moves only when the fabric is run: straight to the next deadline.
  virtual_time,
  real_time,
};

struct FabricOptions {
  std::vector<AdapterSpec> adapters{{.model = "mlx4"}};
  Clock clock = Clock::virtual_time;
  /// Messages travel packet by packet, as on a wire, instead of in one piece.
  bool single_packets = false;
  /// If not 0, a QP sends that many single packets and then rests for 500 µs, so that traffic
  /// stays in flight.
  std::uint32_t packets_per_turn = 0;
  /// Of all that is left to chance.
  std::uint64_t seed = 1;
  Topology topology;
  /// If not empty, all packets go to this pcapng file.
  std::string capture;
};

class Fabric : public embedded::Handle<embedded::Runtime> {
 public:
  using Handle::Handle;

  static Result<Fabric> create(const FabricOptions& options = {});

  /// Those that are present.
  [[nodiscard]] std::vector<Adapter> adapters() const;
  [[nodiscard]] Instant now() const;
  /// Plugs in the cable at an InfiniBand port of a switch or an adapter, or pulls it.
  Result<> set_cable(const CableEnd& end, bool plugged) const;

  /// `spec` is what `softhca run --fault` takes, such as "drop=2%,opcode=ack".
  tl::expected<FaultId, FaultError> add_fault(std::string_view spec) const;
  [[nodiscard]] std::vector<Fault> faults() const;
  /// False if there is no such fault.
  bool clear_fault(FaultId id) const;
  void clear_faults() const;

  /// Runs timers, flushes and callbacks for that long.
  void advance(Duration duration) const;
  /// False if there was still something to do when `limit` had passed.
  bool run_until_idle(Duration limit = std::chrono::minutes(1)) const;
  /// False if the fabric fell idle, or `limit` passed, before `condition` held.
  bool run_until(const std::function<bool()>& condition,
                 Duration limit = std::chrono::minutes(1)) const;
};

}  // namespace softhca
