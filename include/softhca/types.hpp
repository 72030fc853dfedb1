// The vocabulary of verbs. Enumerators have the values that the kernel's ABI gives them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "softhca/ids.hpp"

namespace softhca {

/// No port has `unspecified`. It is what programs are told of EFA's, which is Ethernet underneath.
enum class LinkLayer : std::uint8_t { unspecified = 0, infiniband = 1, ethernet = 2 };

enum class QpType : std::uint8_t {
  smi = 0,
  gsi = 1,
  rc = 2,
  uc = 3,
  ud = 4,
  raw_packet = 8,
  xrc_initiator = 9,
  xrc_target = 10,
  /// EFA's scalable reliable datagrams. To the kernel it is a driver's own type.
  srd = 12,
  /// mlx5's dynamically connected transport, likewise.
  dc_initiator = 13,
  dc_target = 14,
};

constexpr bool is_special(QpType type) { return type == QpType::smi || type == QpType::gsi; }
constexpr bool is_datagram(QpType type) {
  return type == QpType::ud || type == QpType::srd || is_special(type);
}
constexpr bool is_dc(QpType type) {
  return type == QpType::dc_initiator || type == QpType::dc_target;
}
constexpr bool is_reliable(QpType type) {
  return type == QpType::rc || type == QpType::xrc_initiator || type == QpType::xrc_target ||
         is_dc(type);
}
constexpr bool is_connected(QpType type) { return is_reliable(type) || type == QpType::uc; }
/// Its requests are answered, and sent again if they are not.
constexpr bool is_acknowledged(QpType type) { return is_reliable(type) || type == QpType::srd; }

enum class QpState : std::uint8_t { reset, init, rtr, rts, sqd, sqe, error };
enum class MigrationState : std::uint8_t { migrated, rearm, armed };
enum class WindowType : std::uint8_t { one = 1, two = 2 };
enum class Notify : std::uint8_t { none, solicited, any };

enum class Mtu : std::uint8_t { bytes_256 = 1, bytes_512, bytes_1024, bytes_2048, bytes_4096 };
constexpr std::uint32_t bytes_of(Mtu mtu) { return 128U << raw(mtu); }

enum class Access : std::uint16_t {
  none = 0,
  local_write = 1,
  remote_write = 2,
  remote_read = 4,
  remote_atomic = 8,
  bind_window = 16,
  zero_based = 32,
  /// Of a region: its pages are not pinned, and need not exist until they are used.
  on_demand = 64,
  flush_global = 256,
  flush_persistent = 512,
  /// Of a region. It is only noted: writes stay in order.
  relaxed_ordering = 1024,
};
constexpr Access operator|(Access a, Access b) { return static_cast<Access>(raw(a) | raw(b)); }
constexpr Access operator&(Access a, Access b) { return static_cast<Access>(raw(a) & raw(b)); }
constexpr bool allows(Access granted, Access wanted) { return (granted & wanted) == wanted; }
inline constexpr Access remote_access =
    Access::remote_write | Access::remote_read | Access::remote_atomic;

/// What a send request asks for.
enum class Opcode : std::uint8_t {
  write,
  write_with_immediate,
  send,
  send_with_immediate,
  read,
  compare_and_swap,
  fetch_and_add,
  local_invalidate,
  bind_window,
  send_with_invalidate,
  large_send,
  no_op,
  atomic_write,
  flush,
  // Only mlx5's direct verbs post these.
  masked_compare_and_swap,
  masked_fetch_and_add,
  change_key,
  copy,
};

/// How a request ended.
enum class Status : std::uint8_t {
  success = 0,
  local_length_error = 1,
  local_qp_operation_error = 2,
  local_protection_error = 4,
  flushed = 5,
  window_bind_error = 6,
  bad_response = 7,
  local_access_error = 8,
  remote_invalid_request = 9,
  remote_access_error = 10,
  remote_operation_error = 11,
  retries_exceeded = 12,
  rnr_retries_exceeded = 13,
  // Only on SRD.
  no_remote_qp = 15,
  response_timeout = 20,
};

enum class EventType : std::uint8_t {
  cq_error = 0,
  qp_fatal = 1,
  qp_invalid_request = 2,
  qp_access_error = 3,
  communication_established = 4,
  send_queue_drained = 5,
  path_migrated = 6,
  path_migration_failed = 7,
  device_fatal = 8,
  port_active = 9,
  port_error = 10,
  lid_change = 11,
  pkey_change = 12,
  manager_change = 13,
  srq_limit_reached = 15,
  last_wqe_reached = 16,
  client_reregister = 17,
  gid_change = 18,
};

struct GlobalRoute {
  Gid destination;
  std::uint32_t flow_label = 0;
  std::uint8_t source_gid_index = 0;
  std::uint8_t hop_limit = 0;
  std::uint8_t traffic_class = 0;

  bool operator==(const GlobalRoute&) const = default;
};

/// The way to a peer: an address vector.
struct Address {
  PortNumber port = 0;
  Lid lid{};
  std::uint8_t service_level = 0;
  std::uint8_t source_path_bits = 0;
  std::uint8_t static_rate = 0;
  std::optional<GlobalRoute> global;

  bool operator==(const Address&) const = default;
};

struct Path {
  Address address;
  std::uint16_t pkey_index = 0;
  /// The acknowledgement timeout is 4.096 µs × 2^timeout; 0 waits for ever.
  std::uint8_t timeout = 0;

  bool operator==(const Path&) const = default;
};

struct QpCapacity {
  std::uint32_t send_requests = 0;
  std::uint32_t receive_requests = 0;
  std::uint32_t send_segments = 0;
  std::uint32_t receive_segments = 0;
  std::uint32_t inline_bytes = 0;

  bool operator==(const QpCapacity&) const = default;
};

/// One modify-QP call. The fields that are set make up its attribute mask.
struct QpChange {
  std::optional<QpState> state;
  std::optional<QpState> current_state;
  std::optional<bool> notify_when_drained;
  std::optional<Access> access;
  std::optional<std::uint16_t> pkey_index;
  std::optional<PortNumber> port;
  std::optional<Qkey> qkey;
  std::optional<Address> address;
  std::optional<Mtu> mtu;
  std::optional<std::uint8_t> timeout;
  std::optional<std::uint8_t> retry_count;
  std::optional<std::uint8_t> rnr_retry_count;
  std::optional<Psn> receive_psn;
  std::optional<std::uint8_t> initiator_depth;
  std::optional<Path> alternate_path;
  std::optional<std::uint8_t> min_rnr_timer;
  std::optional<Psn> send_psn;
  std::optional<std::uint8_t> responder_depth;
  std::optional<MigrationState> migration;
  std::optional<Qpn> destination;
};

/// The answer to query-QP.
struct QpAttributes {
  QpState state = QpState::reset;
  bool draining = false;
  Mtu mtu{};
  MigrationState migration = MigrationState::migrated;
  Qkey qkey{};
  Psn receive_psn;
  Psn send_psn;
  Qpn destination{};
  Access access = Access::none;
  Path path;
  Path alternate_path;
  std::uint8_t initiator_depth = 0;
  std::uint8_t responder_depth = 0;
  std::uint8_t min_rnr_timer = 0;
  std::uint8_t retry_count = 0;
  std::uint8_t rnr_retry_count = 0;
  QpCapacity capacity;
  bool signal_all = false;

  bool operator==(const QpAttributes&) const = default;
};

enum class GidType : std::uint8_t { infiniband, roce_v1, roce_v2 };

inline constexpr std::uint16_t no_vlan = 0xffff;

/// A row of a port's GID table. The last three fields matter on Ethernet only.
struct GidEntry {
  Gid gid;
  GidType type = GidType::infiniband;
  std::uint16_t vlan = no_vlan;
  Mac mac{};
  std::array<char, 16> interface {};

  bool operator==(const GidEntry&) const = default;
};

inline constexpr std::uint8_t max_virtual_functions = 63;

struct AdapterSpec {
  std::string model;
  /// Empty: the ports that the model usually has.
  std::vector<LinkLayer> ports;
  /// Each is a device of its own, and they follow their physical function.
  std::uint8_t virtual_functions = 0;
  /// The network interface whose addresses the Ethernet ports have. Empty: all interfaces.
  std::string netdev;
  /// How many virtual functions it can be given later. Never fewer than it starts with.
  std::uint8_t total_virtual_functions = 0;
  /// Whether programs may give its firmware commands of their own, if the model has such: DEVX.
  bool firmware_commands = true;
  /// If it is set, the device is called "HOST/DEVICE". A host's adapters stand together.
  std::string host;

  /// Its devices, those that do not exist yet included.
  [[nodiscard]] std::uint32_t functions() const {
    return 1U + (total_virtual_functions > virtual_functions ? total_virtual_functions
                                                             : virtual_functions);
  }
  bool operator==(const AdapterSpec&) const = default;
};

}  // namespace softhca
