// What a user can ask to go wrong, and the grammar for it: KIND[=VALUE][,KEY=VALUE...].
#pragma once

#include <span>

#include "softhca/faults.hpp"
#include "softhca/types.hpp"

namespace softhca::fabric {

enum class FaultKind : std::uint8_t {
  drop,
  duplicate,
  reorder,
  corrupt,
  delay,
  rate,
  partition,
  fail,
  status,
  qp_error,
  cq_overrun,
  down,
  flap,
  fatal,
};

constexpr bool affects_packets(FaultKind kind) { return kind <= FaultKind::partition; }
/// The fabric's owner carries these out.
constexpr bool affects_objects(FaultKind kind) { return kind >= FaultKind::qp_error; }

inline constexpr std::array<std::string_view, 14> fault_kind_names{
    "drop", "duplicate", "reorder",  "corrupt",    "delay", "rate", "partition",
    "fail", "status",    "qp-error", "cq-overrun", "down",  "flap", "fatal"};

enum class Verb : std::uint8_t {
  /// Each of those that set something up: all before `query_device`.
  any,
  open_device,
  alloc_pd,
  open_xrcd,
  reg_mr,
  rereg_mr,
  alloc_mw,
  create_ah,
  create_comp_channel,
  create_cq,
  resize_cq,
  create_srq,
  modify_srq,
  create_qp,
  open_qp,
  modify_qp,
  attach_mcast,
  create_flow,
  rdma_create_id,
  rdma_set_option,
  rdma_bind_addr,
  rdma_resolve_addr,
  rdma_resolve_route,
  rdma_listen,
  rdma_connect,
  rdma_accept,
  rdma_join_multicast,
  query_device,
  query_port,
  query_srq,
  query_qp,
  /// A command to the firmware.
  devx,
  dealloc_pd,
  close_xrcd,
  dereg_mr,
  dealloc_mw,
  destroy_cq,
  destroy_srq,
  destroy_qp,
  detach_mcast,
  destroy_flow,
  rdma_reject,
  rdma_disconnect,
  post_send,
  post_recv,
  post_srq_recv,
  poll_cq,
};

constexpr bool sets_up(Verb verb) { return verb < Verb::query_device; }
/// These never reach the driver.
constexpr bool on_data_path(Verb verb) { return verb >= Verb::post_send; }
std::string_view name_of(Verb verb);

/// What `opcode=` tells apart.
enum class OpcodeClass : std::uint8_t {
  send,
  write,
  read,
  atomic,
  flush,
  read_response,
  atomic_response,
  ack,
  nak,
  recv,
};

std::string_view name_of(OpcodeClass opcode);

/// What `type=` tells apart.
enum class TrafficClass : std::uint8_t { rc, uc, ud, xrc, raw, mad, srd };

constexpr std::uint16_t bit_for(auto member) {
  return static_cast<std::uint16_t>(1U << raw(member));
}

/// An adapter by its index, or all of a host's; and one of the ports or all of them.
struct Place {
  static constexpr std::int16_t anywhere = -1;
  /// Another machine.
  static constexpr std::int16_t network = -2;

  std::int16_t adapter = anywhere;
  PortNumber port = 0;
  /// If it is a host: how many adapters that has, from `adapter` on.
  std::uint16_t host_adapters = 0;

  [[nodiscard]] bool is_host() const { return host_adapters != 0; }
  [[nodiscard]] bool includes(Place other) const {
    const bool has_adapter =
        is_host() ? other.adapter >= adapter && other.adapter < adapter + host_adapters
                  : adapter == anywhere || (adapter == other.adapter && !other.is_host());
    return has_adapter && (port == 0 || port == other.port);
  }
  bool operator==(const Place&) const = default;
};

/// Plain bytes, since it lies in shared memory.
struct FaultSpec {
  static constexpr std::uint32_t certain = 1'000'000'000;
  static constexpr std::uint64_t unlimited = UINT64_MAX;

  FaultKind kind{};
  /// Out of `certain`.
  std::uint32_t chance = certain;
  /// A delay, the longest that a reordered packet is held, or the period of a flap.
  Duration time{};
  Duration jitter{};
  std::uint64_t bits_per_second = 0;
  Verb verb{};
  std::uint16_t error = 0;
  /// The opcode of `Verb::devx`; 0 for any.
  std::uint16_t command = 0;
  Status status{};

  Place place, peer;
  std::optional<std::uint32_t> qp, cq;
  /// At most one of these is set. Linux keeps 15 bytes of a process's name.
  std::int32_t pid = 0;
  std::array<char, 16> process_name{};
  /// Sets of OpcodeClass and TrafficClass. An empty one lets all pass.
  std::uint16_t opcodes = 0, types = 0;
  /// 0 if not given.
  std::uint64_t nth = 0;
  std::uint64_t count = unlimited;
  Duration after{};
  /// Zero: until it is cleared.
  Duration lasts{};

  /// See link/tap/rate_pacer.hpp. Up to this rate, packets are held up one by one instead.
  [[nodiscard]] bool paces_senders() const {
    return kind == FaultKind::rate && bits_per_second > 1'000'000'000 && nth == 0 &&
           count == unlimited;
  }
  [[nodiscard]] bool selects(std::optional<std::uint32_t> number, TrafficClass type) const {
    return (!qp || qp == number) && (types == 0 || (types & bit_for(type)) != 0);
  }
  [[nodiscard]] bool selects(OpcodeClass opcode) const {
    return opcodes == 0 || (opcodes & bit_for(opcode)) != 0;
  }
};

inline constexpr std::size_t max_fault_text = 255;
inline constexpr std::size_t max_faults = 64;

/// A device that a spec may name, perhaps as "HOST/DEVICE". Its place in the list is its index.
struct DeviceName {
  std::string name;
  PortNumber ports = 0;
};

/// Without `devices` any name will do, and the places in the result mean nothing.
tl::expected<FaultSpec, FaultError> parse_fault(std::string_view text,
                                                std::span<const DeviceName> devices);

/// Whether it strikes QPs or CQs at the moment that it is added, so that they must exist by then.
constexpr bool needs_objects_at_once(const FaultSpec& spec) {
  return (spec.kind == FaultKind::qp_error || spec.kind == FaultKind::cq_overrun) &&
         spec.nth == 0 && spec.after == Duration{};
}

}  // namespace softhca::fabric
