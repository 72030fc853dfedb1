// The ConnectX-7's identity and limits, and libmlx5's parts of the commands.
#include "model/mlx5/device.hpp"

#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/mlx5-abi.h>

#include <chrono>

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
};

constexpr adapter::Limits connectx7_limits{
    .qp_types = bits_of({QpType::smi, QpType::gsi, QpType::rc, QpType::uc, QpType::ud,
                         QpType::raw_packet, QpType::xrc_initiator, QpType::xrc_target}),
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
    .extended_cqs = true,
    .extended_qps = true,
    .cq_moderation = true,
    .ignorable_overrun = true,
};

/// Scattering into a CQE is the adapter's choice, and this one never does. Nor does it compress.
constexpr std::uint32_t known_qp_flags =
    MLX5_QP_FLAG_SIGNATURE | MLX5_QP_FLAG_SCATTER_CQE | MLX5_QP_FLAG_BFREG_INDEX |
    MLX5_QP_FLAG_TYPE_DCT | MLX5_QP_FLAG_TYPE_DCI | MLX5_QP_FLAG_TIR_ALLOW_SELF_LB_UC |
    MLX5_QP_FLAG_TIR_ALLOW_SELF_LB_MC | MLX5_QP_FLAG_ALLOW_SCATTER_CQE |
    MLX5_QP_FLAG_UAR_PAGE_INDEX;
constexpr std::uint32_t compression_formats =
    MLX5_IB_CQE_RES_FORMAT_HASH | MLX5_IB_CQE_RES_FORMAT_CSUM | MLX5_IB_CQE_RES_FORMAT_CSUM_STRIDX;

}  // namespace

const adapter::Identity& Device::identity() const { return connectx7; }
const adapter::Limits& Device::limits() const { return connectx7_limits; }

Result<> Device::check_context(ByteView data) const {
  const std::uint32_t flags = load_prefix<mlx5_ib_alloc_ucontext_req_v2>(data).flags;
  if (flags != 0) return refuse(reasons::Unsupported{Quantity::flags, flags});
  return {};
}

Bytes Device::context_data() const {
  // One UAR page, and no BlueFlame: its registers would only get a second copy of the entry.
  return to_bytes(mlx5_ib_alloc_ucontext_resp{
      .qp_tab_size = adapter::qp_capacity,
      .tot_bfregs = 2,
      .cache_line_size = cache_line,
      .max_sq_desc_sz = max_send_entry,
      .max_rq_desc_sz = max_receive_entry,
      .max_send_wqebb = max_ring_entries,
      .max_recv_wr = max_ring_entries,
      .max_srq_recv_wr = max_ring_entries,
      .num_ports = 1,
      .response_length = sizeof(mlx5_ib_alloc_ucontext_resp),
      .cqe_version = 1,
      .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
      .eth_min_inline = MLX5_USER_INLINE_MODE_NONE,
      .clock_info_versions = 1U << MLX5_IB_CLOCK_INFO_V1,
      .log_uar_size = log_of(static_cast<std::uint32_t>(page_size())),
      .num_uars_per_page = 1,
      .num_dyn_bfregs = 256});
}

Bytes Device::device_data() const {
  return to_bytes(mlx5_ib_query_device_resp{.response_length = sizeof(mlx5_ib_query_device_resp),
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
  layout.completion_handle = command.uidx & low_24_bits;
  return layout;
}

Result<adapter::QpLayout> Device::qp_layout(const adapter::QpShape& shape, ByteView data) const {
  if (shape.type == QpType::xrc_target) return adapter::QpLayout{};
  SOFTHCA_LET(command, command_in<mlx5_ib_create_qp>(data));
  if (const std::uint32_t unknown = command.flags & ~known_qp_flags; unknown != 0) {
    return refuse(reasons::Unsupported{Quantity::qp_flags, unknown});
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

/// A DC target's number reaches its program only here.
Bytes Device::modified_qp_data(Qpn number) const {
  return to_bytes(mlx5_ib_modify_qp_resp{
      .response_length = offsetof(mlx5_ib_modify_qp_resp, ece_options), .dctn = raw(number)});
}

void Device::adjust(QpChange& change) const { round_depths(change); }
void Device::report(QpAttributes& attributes) const { report_depths(attributes); }

/// No command announces the provider's mappings, so the file reaches the furthest. It is sparse.
std::size_t Device::doorbell_bytes() const { return (clock_info_page + 1) * page_size(); }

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
