// The ConnectX-3 Pro's identity and limits, and libmlx4's parts of the commands.
#include "model/mlx4/device.hpp"

#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx4-abi.h>

#include "adapter/shared_fabric.hpp"
#include "model/commands.hpp"
#include "model/connectx/depths.hpp"
#include "model/mlx4/formats.hpp"

namespace softhca::model::mlx4 {
namespace {

static_assert(sizeof(mlx4_ib_alloc_ucontext_resp) == 16 && sizeof(mlx4_ib_create_qp) == 24);

constexpr adapter::Identity connectx3_pro{
    .name = "mlx4",
    .device_prefix = "mlx4_",
    .kernel_driver = "mlx4_core",
    .driver_id = RDMA_DRIVER_MLX4,
    .abi_version = MLX4_IB_UVERBS_ABI_VERSION,
    .pci_vendor = 0x15b3,
    .pci_device = 0x1007,
    .vendor_id = 0x02c9,
    .hardware_revision = 0,
    .firmware = {2, 42, 5000},
    .board_id = "MT_1090111019",
    .hca_type = "MT4103",
    .capabilities = IB_UVERBS_DEVICE_BAD_PKEY_CNTR | IB_UVERBS_DEVICE_BAD_QKEY_CNTR |
                    IB_UVERBS_DEVICE_AUTO_PATH_MIG | IB_UVERBS_DEVICE_CHANGE_PHY_PORT |
                    IB_UVERBS_DEVICE_UD_AV_PORT_ENFORCE | IB_UVERBS_DEVICE_PORT_ACTIVE_EVENT |
                    IB_UVERBS_DEVICE_SYS_IMAGE_GUID | IB_UVERBS_DEVICE_RC_RNR_NAK_GEN |
                    IB_UVERBS_DEVICE_MEM_WINDOW | IB_UVERBS_DEVICE_XRC |
                    IB_UVERBS_DEVICE_MEM_MGT_EXTENSIONS | IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B |
                    IB_UVERBS_DEVICE_MANAGED_FLOW_STEERING | IB_UVERBS_DEVICE_UD_IP_CSUM |
                    IB_UVERBS_DEVICE_RAW_IP_CSUM,
    .default_ports = {LinkLayer::infiniband, LinkLayer::ethernet},
    .default_port_count = 2,
    .most_ports = 2,
    .infiniband = true,
    .ethernet = true,
    .infiniband_speed = 16,
    .ethernet_speed = 4,
    .maps_queues = true,
    .virtual_functions = max_virtual_functions,
    .virtual_pci_device = 0x1004,
};

constexpr adapter::Limits connectx3_limits{
    .qp_types = bits_of({QpType::smi, QpType::gsi, QpType::rc, QpType::uc, QpType::ud,
                         QpType::raw_packet, QpType::xrc_initiator, QpType::xrc_target}),
    .qp_requests = 16351,
    .segments = 32,
    .read_segments = 30,
    .cq_entries = 4194303,
    .srq_requests = 16383,
    .srq_segments = 31,
    .initiator_depth = 128,
    .responder_depth = 16,
    .ack_delay = 15,
    .max_message = 1U << 30,
    .mtu = Mtu::bytes_4096,
    .pkeys = 128,
    .gids = 128,
    .multicast_groups = 8192,
    .multicast_members = 244,
    .windows = true,
    .timestamps = true,
    .flow_steering = true,
    .extended_cqs = true,
    .cq_moderation = true,
    .indirection_entries = 128,
};

/// Codes of ibv_rate: 2.5, 10, 30, 5, 20 and 40 Gb/s, then 14 and 56.
constexpr std::uint32_t static_rates = 0b1'1000'1111'1100;
constexpr std::uint8_t slowest_rate = 2;

// A hash takes both of a pair, or neither.
constexpr std::uint64_t hash_ipv4 = MLX4_IB_RX_HASH_SRC_IPV4 | MLX4_IB_RX_HASH_DST_IPV4;
constexpr std::uint64_t hash_ipv6 = MLX4_IB_RX_HASH_SRC_IPV6 | MLX4_IB_RX_HASH_DST_IPV6;
constexpr std::uint64_t hash_tcp = MLX4_IB_RX_HASH_SRC_PORT_TCP | MLX4_IB_RX_HASH_DST_PORT_TCP;
constexpr std::uint64_t hash_udp = MLX4_IB_RX_HASH_SRC_PORT_UDP | MLX4_IB_RX_HASH_DST_PORT_UDP;
constexpr std::uint64_t hash_fields = hash_ipv4 | hash_ipv6 | hash_tcp | hash_udp;

Result<> check_aligned(std::uint64_t address, std::uint64_t alignment) {
  if (address == 0 || address % alignment != 0) {
    return refuse(reasons::InvalidValue{Quantity::queue_address, address});
  }
  return {};
}

Result<adapter::CqLayout> cq_at(std::uint64_t buffer, std::uint32_t entries) {
  SOFTHCA_LET(layout, size_cq(entries));
  SOFTHCA_TRY(check_aligned(buffer, cache_line));
  layout.ring.entries = buffer;
  return layout;
}

Result<adapter::Ring> receive_ring(const adapter::QpShape& shape,
                                   const mlx4_ib_create_qp& command) {
  const QpCapacity& asked = shape.capacity;
  SOFTHCA_TRY(at_most(Quantity::receive_requests, asked.receive_requests,
                      shape.has_receive_queue() ? connectx3_limits.qp_requests : 0));
  SOFTHCA_TRY(
      at_most(Quantity::receive_segments, asked.receive_segments, connectx3_limits.segments));
  if (!shape.has_receive_queue()) return adapter::Ring{};
  if (asked.receive_requests == 0)
    return refuse(reasons::InvalidValue{Quantity::receive_requests, 0});
  if (asked.receive_segments == 0)
    return refuse(reasons::InvalidValue{Quantity::receive_segments, 0});
  SOFTHCA_TRY(check_aligned(command.db_addr, sizeof(Be32)));
  const std::uint32_t stride = std::bit_ceil(asked.receive_segments) * unit;
  // Inline receive would need a wider entry than the scatter list does.
  if (command.inl_recv_sz > stride) {
    return refuse(reasons::Unsupported{Quantity::inline_bytes, command.inl_recv_sz});
  }
  return adapter::Ring{.record = command.db_addr,
                       .count = std::bit_ceil(asked.receive_requests),
                       .log_stride = log_of(stride),
                       .record_size = sizeof(Be32)};
}

}  // namespace

std::uint8_t supported_rate(std::uint8_t rate) {
  while (rate > slowest_rate && (rate >= 32 || (static_rates >> rate & 1) == 0)) --rate;
  return rate;
}

Result<adapter::CqLayout> size_cq(std::uint32_t entries) {
  if (entries == 0) return refuse(reasons::InvalidValue{Quantity::cq_entries, 0});
  SOFTHCA_TRY(at_most(Quantity::cq_entries, entries, connectx3_limits.cq_entries));
  // One entry is kept for the mark that a resize leaves.
  const std::uint32_t count = std::bit_ceil(entries + 1);
  return adapter::CqLayout{{.count = count, .log_stride = log_completion_stride}, count - 1};
}

Result<adapter::SrqLayout> size_srq(std::uint32_t requests, std::uint32_t segments) {
  SOFTHCA_TRY(at_most(Quantity::receive_requests, requests, connectx3_limits.srq_requests));
  SOFTHCA_TRY(at_most(Quantity::receive_segments, segments, connectx3_limits.srq_segments));
  // The list of free entries is never empty.
  const std::uint32_t count = std::bit_ceil(requests + 1);
  return adapter::SrqLayout{.ring = {.count = count,
                                     .log_stride = log_of(std::max(segments + 1, 2U) * unit),
                                     .record_size = sizeof(Be32)},
                            .requests = count - 1,
                            .segments = segments};
}

void place_queues(adapter::QpLayout& layout, std::uint64_t buffer) {
  const bool receives_first = layout.receive.log_stride > layout.send.log_stride;
  adapter::Ring& first = receives_first ? layout.receive : layout.send;
  adapter::Ring& second = receives_first ? layout.send : layout.receive;
  first.entries = buffer;
  second.entries = first.entry_range().end;
}

const adapter::Identity& Device::identity() const { return connectx3_pro; }
const adapter::Limits& Device::limits() const { return connectx3_limits; }

Bytes Device::context_data() const {
  // No BlueFlame: its page would only be a second copy of the entry.
  return to_bytes(mlx4_ib_alloc_ucontext_resp{.dev_caps = MLX4_USER_DEV_CAP_LARGE_CQE,
                                              .qp_tab_size = adapter::qp_capacity,
                                              .cqe_size = 1U << log_completion_stride});
}

Bytes Device::device_data() const {
  return to_bytes(
      mlx4_uverbs_ex_query_device_resp{.response_length = sizeof(mlx4_uverbs_ex_query_device_resp),
                                       .rss_caps = {hash_fields, MLX4_IB_RX_HASH_FUNC_TOEPLITZ}});
}

Bytes Device::object_data(ObjectKind kind, std::uint32_t number) const {
  const bool numbered = kind == ObjectKind::protection_domain ||
                        kind == ObjectKind::completion_queue ||
                        kind == ObjectKind::shared_receive_queue;
  return numbered ? to_bytes(number) : Bytes{};
}

Result<adapter::CqLayout> Device::cq_layout(std::uint32_t entries, ByteView data) const {
  SOFTHCA_LET(command, command_in<mlx4_ib_create_cq>(data));
  SOFTHCA_LET(layout, cq_at(command.buf_addr, entries));
  SOFTHCA_TRY(check_aligned(command.db_addr, sizeof(CqRecord)));
  layout.ring.record = command.db_addr;
  layout.ring.record_size = sizeof(CqRecord);
  return layout;
}

Result<adapter::CqLayout> Device::resized_cq_layout(std::uint32_t entries, ByteView data) const {
  SOFTHCA_LET(command, command_in<mlx4_ib_resize_cq>(data));
  return cq_at(command.buf_addr, entries);
}

Result<adapter::SrqLayout> Device::srq_layout(std::uint32_t requests, std::uint32_t segments,
                                              ByteView data) const {
  SOFTHCA_LET(layout, size_srq(requests, segments));
  SOFTHCA_LET(command, command_in<mlx4_ib_create_srq>(data));
  SOFTHCA_TRY(check_aligned(command.buf_addr, unit));
  SOFTHCA_TRY(check_aligned(command.db_addr, sizeof(Be32)));
  layout.ring.entries = command.buf_addr;
  layout.ring.record = command.db_addr;
  return layout;
}

Result<adapter::QpLayout> Device::qp_layout(const adapter::QpShape& shape, ByteView data) const {
  if (!shape.has_send_queue()) return adapter::QpLayout{};
  SOFTHCA_LET(command, command_in<mlx4_ib_create_qp>(data));
  SOFTHCA_LET(receive, receive_ring(shape, command));
  SOFTHCA_TRY(at_most(Quantity::send_requests, 1ULL << std::min<int>(command.log_sq_bb_count, 63),
                      max_ring_entries));
  SOFTHCA_TRY(at_most(Quantity::send_stride, 1ULL << std::min<int>(command.log_sq_stride, 63),
                      1U << max_log_send_stride));
  if (command.log_sq_stride < min_log_send_stride) {
    return refuse(reasons::InvalidValue{Quantity::send_stride, 1U << command.log_sq_stride});
  }
  SOFTHCA_TRY(check_aligned(command.buf_addr, cache_line));

  adapter::QpLayout layout{
      .send = {.count = 1U << command.log_sq_bb_count, .log_stride = command.log_sq_stride},
      .receive = receive,
      .granted = shape.capacity};
  place_queues(layout, command.buf_addr);
  layout.granted.receive_requests = receive.count;
  layout.granted.receive_segments = receive.count == 0 ? 0 : (1U << receive.log_stride) / unit;
  return layout;
}

/// To the hardware it is a raw packet QP, with one send entry that is never used.
Result<adapter::WqLayout> Device::wq_layout(const QpCapacity& asked, ByteView data) const {
  SOFTHCA_LET(command, command_in<mlx4_ib_create_wq>(data));
  if (command.log_range_size > log_of(connectx3_limits.indirection_entries)) {
    return refuse(reasons::Unsupported{Quantity::qp_number, command.log_range_size});
  }
  const mlx4_ib_create_qp as_qp{.buf_addr = command.buf_addr,
                                .db_addr = command.db_addr,
                                .log_sq_stride = min_log_send_stride};
  SOFTHCA_LET(queues, qp_layout({QpType::raw_packet, asked}, bytes_in(as_qp)));
  return adapter::WqLayout{queues, 1U << command.log_range_size};
}

Result<adapter::ReceiveHash> Device::receive_hash(ByteView data) const {
  SOFTHCA_LET(command, command_in<mlx4_ib_create_qp_rss>(data));
  std::uint64_t left = command.rx_hash_fields_mask;
  const auto take = [&](std::uint64_t pair) {
    const bool both = (left & pair) == pair;
    if (both) left -= pair;
    return both;
  };
  const adapter::ReceiveHash hash{std::to_array(command.rx_hash_key), take(hash_ipv4),
                                  take(hash_ipv6), take(hash_tcp), take(hash_udp)};
  if (command.rx_hash_function != MLX4_IB_RX_HASH_FUNC_TOEPLITZ || left != 0 ||
      ((hash.tcp || hash.udp) && !hash.ipv4 && !hash.ipv6)) {
    return refuse(reasons::Unsupported{Quantity::flags, command.rx_hash_fields_mask});
  }
  return hash;
}

void Device::adjust(QpChange& change) const {
  round_depths(change);
  round_rates(change, supported_rate);
}

void Device::report(QpAttributes& attributes) const { report_depths(attributes); }

std::size_t Device::doorbell_bytes() const { return page_size(); }

adapter::Doorbells Device::take_doorbells(std::byte* pages) const {
  const auto take = [&](std::size_t offset) {
    std::atomic_ref word(*reinterpret_cast<std::uint32_t*>(pages + offset));
    return word.load() != 0 && word.exchange(0) != 0;
  };
  return {.send = take(send_doorbell), .arm = take(cq_doorbell)};
}

}  // namespace softhca::model::mlx4
