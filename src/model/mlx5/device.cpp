// The ConnectX-7's identity and limits, and libmlx5's parts of the commands.
#include "model/mlx5/device.hpp"

#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/mlx5-abi.h>

#include <chrono>

#include "adapter/methods.hpp"
#include "adapter/shared_fabric.hpp"
#include "model/commands.hpp"
#include "model/connectx/depths.hpp"
#include "model/mlx5/rings.hpp"

namespace softhca::model::mlx5 {
namespace {

constexpr adapter::Identity connectx7{
    .name = "mlx5",
    .device_prefix = "mlx5_",
    .kernel_driver = "mlx5_core",
    .driver_id = RDMA_DRIVER_MLX5,
    .abi_version = MLX5_IB_UVERBS_ABI_VERSION,
    .pci_vendor = 0x15b3,
    .pci_device = 0x1021,
    .vendor_id = 0x02c9,
    .hardware_revision = 0,
    .firmware = {28, 39, 1002},
    .board_id = "MT_0000000838",
    .hca_type = "MT4129",
    .capabilities = IB_UVERBS_DEVICE_BAD_PKEY_CNTR | IB_UVERBS_DEVICE_BAD_QKEY_CNTR |
                    IB_UVERBS_DEVICE_AUTO_PATH_MIG | IB_UVERBS_DEVICE_CHANGE_PHY_PORT |
                    IB_UVERBS_DEVICE_PORT_ACTIVE_EVENT | IB_UVERBS_DEVICE_SYS_IMAGE_GUID |
                    IB_UVERBS_DEVICE_RC_RNR_NAK_GEN | IB_UVERBS_DEVICE_MEM_WINDOW |
                    IB_UVERBS_DEVICE_XRC | IB_UVERBS_DEVICE_MEM_MGT_EXTENSIONS |
                    IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B | IB_UVERBS_DEVICE_MANAGED_FLOW_STEERING |
                    IB_UVERBS_DEVICE_RAW_IP_CSUM,
    .default_ports = {LinkLayer::infiniband},
    .default_port_count = 1,
    .most_ports = 1,
    .infiniband = true,
    .ethernet = true,
    .infiniband_speed = 128,
    .ethernet_speed = 128,
    .virtual_functions = max_virtual_functions,
    .virtual_pci_device = 0x101e,
    .presets_extended_calls = true,
    .has_devlink = true,
};

constexpr adapter::Limits connectx7_limits{
    .qp_types = bits_of({QpType::smi, QpType::gsi, QpType::rc, QpType::uc, QpType::ud,
                         QpType::raw_packet, QpType::xrc_initiator, QpType::xrc_target,
                         QpType::dc_initiator, QpType::dc_target}),
    .qp_requests = max_ring_entries,
    .segments = 30,
    .read_segments = 30,
    .cq_entries = 4194303,
    .srq_requests = max_ring_entries - 1,
    .srq_segments = 31,
    .initiator_depth = 16,
    .responder_depth = 16,
    .ack_delay = 16,
    .max_message = 1U << 30,
    .mtu = Mtu::bytes_4096,
    .pkeys = 128,
    .gids = 128,
    .multicast_groups = 8192,
    .multicast_members = 240,
    .windows = true,
    .timestamps = true,
    .flow_steering = true,
    .address_handles = adapter::address_capacity,
    .on_demand_paging = true,
    .extended_cqs = true,
    .extended_qps = true,
    .cq_moderation = true,
    .ignorable_overrun = true,
    .direct_verbs = true,
    .send_block = block,
    .indirection_entries = 2048,
    .free_indirection = true,
    .extended_flows = true,
    .device_memory = device_memory_size,
    .device_memory_page = device_memory_page,
    .null_key = null_lkey,
};

/// Scattering into a CQE is the adapter's choice, and this one never does. Nor does it compress.
constexpr std::uint32_t known_qp_flags =
    MLX5_QP_FLAG_SIGNATURE | MLX5_QP_FLAG_SCATTER_CQE | MLX5_QP_FLAG_BFREG_INDEX |
    MLX5_QP_FLAG_TYPE_DCT | MLX5_QP_FLAG_TYPE_DCI | MLX5_QP_FLAG_TIR_ALLOW_SELF_LB_UC |
    MLX5_QP_FLAG_TIR_ALLOW_SELF_LB_MC | MLX5_QP_FLAG_ALLOW_SCATTER_CQE |
    MLX5_QP_FLAG_UAR_PAGE_INDEX;
/// A source and a destination bit each for IPv4, IPv6, TCP and UDP.
constexpr std::uint64_t hashed_fields = 0xff;
constexpr std::uint32_t compression_formats =
    MLX5_IB_CQE_RES_FORMAT_HASH | MLX5_IB_CQE_RES_FORMAT_CSUM | MLX5_IB_CQE_RES_FORMAT_CSUM_STRIDX;

}  // namespace

const adapter::Identity& Device::identity() const { return connectx7; }
const adapter::Limits& Device::limits() const { return connectx7_limits; }

Result<Bytes> Device::open_context(ByteView data, bool firmware_commands) const {
  const auto request = load_prefix<mlx5_ib_alloc_ucontext_req_v2>(data);
  if (request.flags > MLX5_IB_ALLOC_UCTX_DEVX) {
    return refuse(reasons::Unsupported{Quantity::flags, request.flags});
  }
  if (request.flags != 0) SOFTHCA_TRY(adapter::check_firmware_commands(firmware_commands));
  auto response = load_prefix<mlx5_ib_alloc_ucontext_resp>(context_data());
  // A libmlx5 that cannot ask for its UARs gets one page of them.
  if ((request.lib_caps & MLX5_LIB_CAP_DYN_UAR) == 0) response.tot_bfregs = 2;
  return to_bytes(response);
}

Bytes Device::context_data() const {
  // No BlueFlame: its registers would only get a second copy of the entry.
  return to_bytes(mlx5_ib_alloc_ucontext_resp{
      .qp_tab_size = adapter::qp_capacity,
      .cache_line_size = cache_line,
      .max_sq_desc_sz = max_send_entry,
      .max_rq_desc_sz = max_receive_entry,
      .max_send_wqebb = max_ring_entries,
      .max_recv_wr = max_ring_entries,
      .max_srq_recv_wr = max_ring_entries,
      .num_ports = 1,
      .comp_mask = MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_DUMP_FILL_MKEY |
                   MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_MKEY_UPDATE_TAG,
      .response_length = sizeof(mlx5_ib_alloc_ucontext_resp),
      .cqe_version = 1,
      .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
      .eth_min_inline = MLX5_USER_INLINE_MODE_NONE,
      .clock_info_versions = 1U << MLX5_IB_CLOCK_INFO_V1,
      .log_uar_size = log_of(static_cast<std::uint32_t>(page_size())),
      .num_uars_per_page = 1,
      .num_dyn_bfregs = 256,
      .dump_fill_mkey = null_lkey});
}

Bytes Device::device_data() const {
  return to_bytes(mlx5_ib_query_device_resp{.response_length = sizeof(mlx5_ib_query_device_resp),
                                            .rss_caps = {hashed_fields, MLX5_RX_HASH_FUNC_TOEPLITZ},
                                            .cqe_comp_caps = {64, compression_formats},
                                            .flags = MLX5_IB_QUERY_DEV_RESP_FLAGS_CQE_128B_COMP |
                                                     MLX5_IB_QUERY_DEV_RESP_FLAGS_CQE_128B_PAD});
}

Bytes Device::object_data(ObjectKind kind, std::uint32_t number) const {
  if (kind == ObjectKind::address_handle) {
    return to_bytes(mlx5_ib_create_ah_resp{.response_length = sizeof(mlx5_ib_create_ah_resp)});
  }
  const bool numbered = kind == ObjectKind::protection_domain ||
                        kind == ObjectKind::completion_queue ||
                        kind == ObjectKind::shared_receive_queue;
  return numbered ? to_bytes(number) : Bytes{};
}

Result<adapter::CqLayout> Device::cq_layout(std::uint32_t entries, ByteView data) const {
  SOFTHCA_LET(command, command_in<mlx5_ib_create_cq>(data));
  const std::uint32_t format = command.cqe_comp_res_format;
  if (command.cqe_comp_en != 0 &&
      (!std::has_single_bit(format) || (format & compression_formats) == 0)) {
    return refuse(reasons::InvalidValue{Quantity::flags, format});
  }
  return cq_ring(command.buf_addr, command.db_addr, entries, command.cqe_size);
}

Result<adapter::CqLayout> Device::resized_cq_layout(std::uint32_t entries, ByteView data) const {
  SOFTHCA_LET(command, command_in<mlx5_ib_resize_cq>(data));
  return cq_ring(command.buf_addr, std::nullopt, entries, command.cqe_size);
}

Result<adapter::SrqLayout> Device::srq_layout(std::uint32_t requests, std::uint32_t segments,
                                              ByteView data) const {
  SOFTHCA_LET(command, command_in<mlx5_ib_create_srq>(data));
  SOFTHCA_LET(layout, srq_ring(command.buf_addr, command.db_addr, requests, segments));
  // The provider asks for twice the room, unless that would be too much.
  if (layout.ring.count < max_ring_entries) layout.spare = layout.ring.count / 2;
  layout.completion_handle = command.uidx & low_24_bits;
  return layout;
}

Result<QpType> Device::driver_qp_type(ByteView data) const {
  SOFTHCA_LET(command, command_in<mlx5_ib_create_qp>(data));
  switch (command.flags & (MLX5_QP_FLAG_TYPE_DCI | MLX5_QP_FLAG_TYPE_DCT)) {
    case MLX5_QP_FLAG_TYPE_DCI: return QpType::dc_initiator;
    case MLX5_QP_FLAG_TYPE_DCT: return QpType::dc_target;
    default: return refuse(reasons::InvalidValue{Quantity::qp_flags, command.flags});
  }
}

Result<adapter::QpLayout> Device::qp_layout(const adapter::QpShape& shape, ByteView data) const {
  if (shape.type == QpType::xrc_target) return adapter::QpLayout{};
  SOFTHCA_LET(command, command_in<mlx5_ib_create_qp>(data));
  if (const std::uint32_t unknown = command.flags & ~known_qp_flags; unknown != 0) {
    return refuse(reasons::Unsupported{Quantity::qp_flags, unknown});
  }
  if (shape.type == QpType::dc_target) {
    return adapter::QpLayout{.completion_handle = command.uidx & low_24_bits,
                             .access_key = command.access_key};
  }
  SOFTHCA_LET(layout, qp_rings(command.buf_addr, command.db_addr, command.sq_wqe_count,
                               command.rq_wqe_count, command.rq_wqe_shift, command.uidx));
  if (shape.type == QpType::raw_packet) {
    SOFTHCA_LET(send, send_ring(command.sq_buf_addr, command.db_addr, command.sq_wqe_count));
    layout.send = send;
  }
  if ((command.flags & MLX5_QP_FLAG_SIGNATURE) != 0 && layout.receive.count != 0) {
    layout.receive.detail = receives::signed_entries;
    --layout.granted.receive_segments;
  }
  // The provider has sized the send ring, and knows how many requests that makes.
  layout.granted.send_requests = shape.capacity.send_requests;
  layout.granted.send_segments = shape.capacity.send_segments;
  layout.granted.inline_bytes = shape.capacity.inline_bytes;
  return layout;
}

Result<adapter::WqLayout> Device::wq_layout(const QpCapacity& /*asked*/, ByteView data) const {
  SOFTHCA_LET(command, command_in<mlx5_ib_create_wq>(data));
  // That asks for a striding queue.
  if (command.comp_mask != 0)
    return refuse(reasons::Unsupported{Quantity::flags, command.comp_mask});
  if (command.rq_wqe_count == 0)
    return refuse(reasons::InvalidValue{Quantity::receive_requests, 0});
  const mlx5_ib_create_qp as_qp{.buf_addr = command.buf_addr,
                                .db_addr = command.db_addr,
                                .rq_wqe_count = command.rq_wqe_count,
                                .rq_wqe_shift = command.rq_wqe_shift,
                                .flags = (command.flags & MLX5_WQ_FLAG_SIGNATURE) != 0
                                             ? std::uint32_t{MLX5_QP_FLAG_SIGNATURE}
                                             : 0,
                                .uidx = command.user_index};
  SOFTHCA_LET(queues, qp_layout({QpType::raw_packet}, bytes_in(as_qp)));
  return adapter::WqLayout{queues};
}

Result<adapter::ReceiveHash> Device::receive_hash(ByteView data) const {
  SOFTHCA_LET(command, command_in<mlx5_ib_create_qp_rss>(data));
  const std::uint64_t fields = command.rx_hash_fields_mask;
  if (command.rx_hash_function != MLX5_RX_HASH_FUNC_TOEPLITZ || fields > hashed_fields ||
      (command.flags & MLX5_QP_FLAG_TUNNEL_OFFLOADS) != 0) {
    return refuse(reasons::Unsupported{Quantity::flags, fields});
  }
  const auto pair = [&](unsigned which) { return static_cast<unsigned>(fields >> 2 * which & 3); };
  const adapter::ReceiveHash hash{
      load<decltype(adapter::ReceiveHash::key)>(bytes_in(command.rx_hash_key).data()),
      pair(0) != 0,
      pair(1) != 0,
      pair(2) != 0,
      pair(3) != 0,
      static_cast<std::uint8_t>(~(pair(0) | pair(1) | (pair(2) | pair(3)) << 2) & 0xf)};
  if (command.rx_key_len != hash.key.size() || (hash.ipv4 && hash.ipv6) || (hash.tcp && hash.udp)) {
    return refuse(reasons::InvalidValue{Quantity::flags, fields});
  }
  return hash;
}

/// A DC target's number reaches its program only here.
Bytes Device::modified_qp_data(Qpn number) const {
  return to_bytes(mlx5_ib_modify_qp_resp{
      .response_length = offsetof(mlx5_ib_modify_qp_resp, ece_options), .dctn = raw(number)});
}

void Device::adjust(QpChange& change) const { round_depths(change); }
void Device::report(QpAttributes& attributes) const { report_depths(attributes); }

/// No command announces the provider's mappings, so the file reaches the furthest. It is sparse.
std::size_t Device::doorbell_bytes() const {
  return device_memory_page * page_size() + device_memory_size;
}

/// Timestamps are nanoseconds of the monotonic clock. This page turns them into the time of day.
void Device::prepare_pages(std::byte* pages) const {
  const auto nanoseconds = [](auto time) {
    return static_cast<std::uint64_t>(Duration(time.time_since_epoch()).count());
  };
  store(pages + clock_info_page * page_size(),
        mlx5_ib_clock_info{.nsec = nanoseconds(std::chrono::system_clock::now()),
                           .cycles = nanoseconds(monotonic_now()),
                           .mult = 1,
                           .mask = UINT64_MAX});
}

adapter::Doorbells Device::take_doorbells(std::byte* pages) const {
  const auto take = [&](std::size_t offset) {
    std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(pages + offset));
    return word.load() != 0 && word.exchange(0) != 0;
  };
  return {.send = std::ranges::count_if(send_doorbells, take) != 0, .arm = take(cq_doorbell)};
}

}  // namespace softhca::model::mlx5
