// The half of an adapter model that commands see: identity, limits, and the provider's own fields.
#pragma once

#include <array>
#include <memory>
#include <string_view>

#include "adapter/codec.hpp"
#include "base/bytes.hpp"
#include "softhca/reason.hpp"

namespace softhca::adapter {

struct AdapterState;
struct TrafficTotals;
class Driver;
class PageSource;
struct Method;

enum class ModelId : std::uint8_t {};

inline constexpr std::size_t max_ports = 2;
inline constexpr std::uint32_t completion_vectors = 16;

struct Identity {
  std::string_view name;
  /// A device's name is this and a number.
  std::string_view device_prefix;
  std::string_view kernel_driver;
  /// enum rdma_driver_id.
  std::uint32_t driver_id;
  std::uint32_t abi_version;
  std::uint16_t pci_vendor;
  std::uint16_t pci_device;
  /// Also the top of its GUIDs and MACs.
  std::uint32_t vendor_id;
  std::uint32_t hardware_revision;
  std::array<std::uint16_t, 3> firmware;
  std::string_view board_id;
  std::string_view hca_type;
  /// ib_uverbs_device_cap_flags.
  std::uint64_t capabilities;
  std::array<LinkLayer, max_ports> default_ports;
  std::uint8_t default_port_count;
  std::uint8_t most_ports;
  bool infiniband;
  bool ethernet;
  /// ibv_port_attr::active_speed, of each lane.
  std::uint8_t infiniband_speed;
  std::uint8_t ethernet_speed;
  std::uint8_t ethernet_lanes = 4;
  /// ibv_device_attr::fw_ver, for a provider that does not take it as three 16-bit numbers.
  std::uint64_t packed_firmware = 0;
  /// The device allocates the queues, and the provider maps them from the device file, at the
  /// offset that equals their address. A layout's `data` is then `allocated_at` their first page.
  bool allocates_queues = false;
  /// The provider maps fresh pages for each ring, unless the program has given it an allocator.
  bool maps_queues = false;
  /// Its doorbells are the commands POST_SEND and REQ_NOTIFY_CQ, and it has no doorbell pages.
  bool rings_by_command = false;
  /// Whether its Ethernet ports have RoCE v1 rows beside the v2 ones.
  bool roce_v1 = true;
  /// Its one port is Ethernet, and reaches only others of its kind: it has no IP interface, no QP1
  /// and no rdma_cm, and shows no link layer. See closed_network.hpp.
  bool closed_network = false;
  /// The most that it can have, and the PCI device id that they show.
  std::uint8_t virtual_functions = 0;
  std::uint16_t virtual_pci_device = 0;
  /// Its provider fills in an ibv_cq_ex before the command that creates it, and not after.
  bool presets_extended_calls = false;
  /// devlink lists it, with the parameter `enable_roce`.
  bool has_devlink = false;
};

struct Limits {
  /// One bit for each QpType.
  std::uint32_t qp_types;
  std::uint32_t qp_requests;
  std::uint32_t segments;
  std::uint32_t read_segments;
  std::uint32_t cq_entries;
  std::uint32_t srq_requests;
  std::uint32_t srq_segments;
  std::uint8_t initiator_depth;
  std::uint8_t responder_depth;
  std::uint8_t ack_delay;
  std::uint32_t max_message;
  Mtu mtu;
  std::uint16_t pkeys;
  std::uint16_t gids;
  std::uint32_t multicast_groups;
  std::uint32_t multicast_members;
  bool windows;
  bool timestamps;
  bool flow_steering;
  /// Where numbers must end, for formats with narrow fields.
  std::uint32_t qp_numbers = UINT32_MAX;
  std::uint32_t srq_numbers = UINT32_MAX;
  std::uint32_t key_numbers = UINT32_MAX;
  /// The driver lowers a path MTU to the port's.
  bool clamps_path_mtu = false;
  /// The limit counts that is given when an SRQ is made.
  bool srq_starts_armed = false;
  /// The driver moves a QP to ERR before it destroys it.
  bool destroys_through_error = false;
  /// 0 if the provider keeps addresses to itself.
  std::uint32_t address_handles = 0;
  bool on_demand_paging = false;
  /// Atomic write, and flush for global visibility.
  bool placement = false;
  /// Each of its provider's CQs has the room of an ibv_cq_ex.
  bool extended_cqs = false;
  /// Each of its QPs has the room of an ibv_qp_ex, which is zero unless the program asked for one.
  bool extended_qps = false;
  bool cq_moderation = false;
  bool ignorable_overrun = false;
  /// A failed CQE has its opcode, and libraries rely on that.
  bool failures_have_opcodes = false;
  /// Programs commonly post to it with no call, so the daemon expects that from the start.
  bool direct_verbs = false;
  /// `qp_requests` counts blocks of this size in a send queue, of which a request takes several.
  std::uint32_t send_block = 0;
  /// The most work queues in an indirection table; 0 if it has neither.
  std::uint32_t indirection_entries = 0;
  bool atomics = true;
  /// The longest datagram, where that is not the MTU. The port shows it as its longest message.
  std::uint32_t datagram_bytes = 0;
  /// A table may name any work queues, and an RSS QP receives as soon as it has been made.
  bool free_indirection = false;
  /// See FlowRule::extended.
  bool extended_flows = false;
  /// Its size, and the page of the device file at which it starts.
  std::uint32_t device_memory = 0;
  std::uint32_t device_memory_page = 0;
  /// See KeyKind::null; 0 if it has none. It is one of the firmware's.
  std::uint32_t null_key = 0;

  [[nodiscard]] constexpr bool has(QpType type) const {
    return raw(type) < 32 && (qp_types >> raw(type) & 1) != 0;
  }
};

/// IBV_QPT_DRIVER: the provider's part of the command says what it is.
inline constexpr QpType drivers_own_qp_type{0xff};

/// What creating a QP asks of its queues.
struct QpShape {
  QpType type{};
  QpCapacity capacity;
  bool shared_receives = false;

  [[nodiscard]] bool has_send_queue() const { return type != QpType::xrc_target; }
  [[nodiscard]] bool has_receive_queue() const {
    return !shared_receives && type != QpType::xrc_initiator && type != QpType::xrc_target;
  }
};

struct WqLayout {
  QpLayout queues;
  /// It starts a range of this many numbers, which the next work queues take.
  std::uint32_t range = 1;
};

/// What receive-side scaling hashes, with the Toeplitz function.
struct ReceiveHash {
  std::array<std::uint8_t, 40> key;
  /// The addresses of these; and then the ports of these.
  bool ipv4, ipv6, tcp, udp;
  /// Of those, a bit for each that is left out: source address, destination address, then ports.
  std::uint8_t omitted = 0;
};

struct NamedCount {
  std::string_view name;
  std::uint64_t value;
};

/// For a device that allocates its queues: their address, and then the provider's own fields.
inline Bytes allocated_at(std::uint64_t address, ByteView provider) {
  Bytes data = to_bytes(address);
  data.insert(data.end(), provider.begin(), provider.end());
  return data;
}

struct Doorbells {
  bool send = false;
  bool arm = false;
};

/// Stateless.
class Device {
 public:
  [[nodiscard]] virtual const Identity& identity() const = 0;
  [[nodiscard]] virtual const Limits& limits() const = 0;
  [[nodiscard]] virtual const Codec& codec() const = 0;

  /// The privileged side, for one adapter.
  [[nodiscard]] virtual std::unique_ptr<Driver> open_driver(PageSource& pages) const = 0;

  // The provider's private parts of commands and responses.

  /// The answer to opening a context. `firmware_commands`: see AdapterSpec.
  [[nodiscard]] virtual Result<Bytes> open_context(ByteView /*data*/,
                                                   bool /*firmware_commands*/) const {
    return context_data();
  }
  [[nodiscard]] virtual Bytes context_data() const = 0;
  [[nodiscard]] virtual Bytes device_data() const = 0;
  [[nodiscard]] virtual Bytes object_data(ObjectKind kind, std::uint32_t number) const = 0;
  [[nodiscard]] virtual Result<CqLayout> cq_layout(std::uint32_t entries, ByteView data) const = 0;
  /// Without a record: the CQ keeps its own.
  [[nodiscard]] virtual Result<CqLayout> resized_cq_layout(std::uint32_t entries,
                                                           ByteView data) const = 0;
  [[nodiscard]] virtual Result<SrqLayout> srq_layout(std::uint32_t requests, std::uint32_t segments,
                                                     ByteView data) const = 0;
  [[nodiscard]] virtual Result<QpType> driver_qp_type(ByteView /*data*/) const {
    return refuse(reasons::Unsupported{Quantity::qp_type, raw(drivers_own_qp_type)});
  }
  /// A command's shape, with the driver's own type named.
  [[nodiscard]] Result<QpShape> shape_in(QpShape shape, ByteView data) const {
    if (shape.type != drivers_own_qp_type) return shape;
    return driver_qp_type(data).map([&](QpType type) { return shape.type = type, shape; });
  }
  [[nodiscard]] virtual Result<QpLayout> qp_layout(const QpShape& shape, ByteView data) const = 0;
  [[nodiscard]] virtual Bytes modified_qp_data(Qpn /*number*/) const { return {}; }
  /// Whether the provider registers this region only to name a ring by its key.
  [[nodiscard]] virtual bool registers_ring(std::uint64_t /*iova*/, Access /*access*/,
                                            ByteView /*data*/) const {
    return false;
  }

  /// The ioctl methods of its own driver; see methods.hpp.
  [[nodiscard]] virtual std::span<const Method> methods() const { return {}; }

  // Only for a device with indirection tables.

  [[nodiscard]] virtual Result<WqLayout> wq_layout(const QpCapacity& /*asked*/,
                                                   ByteView /*data*/) const {
    return refuse(reasons::Unsupported{Quantity::qp_type, raw(QpType::raw_packet)});
  }
  [[nodiscard]] virtual Result<ReceiveHash> receive_hash(ByteView /*data*/) const {
    return refuse(reasons::Unsupported{Quantity::qp_type, raw(QpType::raw_packet)});
  }

  // Only for a device that allocates its queues.

  /// Tells the provider where they are. `receive` is a QP's, and `ring` any other.
  [[nodiscard]] virtual Bytes queue_data(const Ring& /*ring*/, const Ring& /*receive*/) const {
    return {};
  }
  [[nodiscard]] virtual Result<SrqLayout> resized_srq_layout(const Ring& /*former*/,
                                                             std::uint32_t /*requests*/,
                                                             ByteView /*data*/) const {
    return refuse(reasons::InvalidValue{Quantity::attribute_mask, 1});
  }
  /// Where the provider's part of that command wants the `queue_data`.
  [[nodiscard]] virtual std::uint64_t resized_srq_response(ByteView /*data*/) const { return 0; }

  // Only for rings that report progress.

  /// Makes a work queue empty, with both indices at 0.
  virtual void clear_requests(const RingView& /*ring*/) const {}
  /// Prepares `to`, with the receives of `from` that lie beyond the first `consumed`.
  virtual void move_receives(const RingView& /*from*/, const RingView& /*to*/,
                             std::uint32_t /*consumed*/) const {}

  /// A port's hw_counters, under the driver's names. None: they are those of mlx4.
  [[nodiscard]] virtual std::vector<NamedCount> hw_counters(
      const AdapterState& /*adapter*/, PortNumber /*port*/,
      const TrafficTotals& /*traffic*/) const {
    return {};
  }

  /// Rounds a checked modify as the adapter does.
  virtual void adjust(QpChange& change) const = 0;
  /// Shows a queried QP as the adapter does.
  virtual void report(QpAttributes& attributes) const = 0;

  // Doorbells: the pages that the provider maps from the device file.

  [[nodiscard]] virtual std::size_t doorbell_bytes() const = 0;
  /// Fills in what the provider reads there.
  virtual void prepare_pages(std::byte* /*pages*/) const {}
  /// What has been rung since the last call.
  virtual Doorbells take_doorbells(std::byte* pages) const = 0;
  /// Where in the pages a ring's record lies, if it is a doorbell; never in the first page.
  /// `number` is the QP's or the CQ's.
  [[nodiscard]] virtual std::uint32_t doorbell_offset(RingKind /*kind*/,
                                                      std::uint32_t /*number*/) const {
    return 0;
  }
  /// Whether a send that the provider refuses makes it link the next one wrongly, so that only the
  /// doorbell would describe it. That one is then posted alone, and `mend_link` follows.
  [[nodiscard]] virtual bool refusal_breaks_link() const { return false; }
  virtual void mend_link(const RingView& /*ring*/) const {}

 protected:
  ~Device() = default;
};

/// A model is a Device, which names its Codec.
using Model = Device;

}  // namespace softhca::adapter
