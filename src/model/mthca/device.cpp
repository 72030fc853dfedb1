// The InfiniHost III Ex's identity and limits, and libmthca's parts of the commands.
#include "model/mthca/device.hpp"

#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mthca-abi.h>

#include "adapter/shared_fabric.hpp"
#include "model/commands.hpp"
#include "model/connectx/depths.hpp"
#include "model/mthca/formats.hpp"
#include "model/mthca/geometry.hpp"

namespace softhca::model::mthca {
namespace {

static_assert(sizeof(mthca_create_cq) == 32 && sizeof(mthca_create_qp) == 32);
static_assert(sizeof(mthca_create_srq) == 16 && sizeof(mthca_resize_cq) == 8);

constexpr adapter::Identity arbel{
    .name = "mthca",
    .device_prefix = "mthca",
    .kernel_driver = "ib_mthca",
    .driver_id = RDMA_DRIVER_MTHCA,
    .abi_version = MTHCA_UVERBS_ABI_VERSION,
    .pci_vendor = 0x15b3,
    .pci_device = 0x6282,
    .vendor_id = 0x02c9,
    .hardware_revision = 0xa0,
    .firmware = {5, 3, 0},
    .board_id = "MT_0370110001",
    .hca_type = "MT25208",
    .capabilities = IB_UVERBS_DEVICE_BAD_PKEY_CNTR | IB_UVERBS_DEVICE_BAD_QKEY_CNTR |
                    IB_UVERBS_DEVICE_AUTO_PATH_MIG | IB_UVERBS_DEVICE_CHANGE_PHY_PORT |
                    IB_UVERBS_DEVICE_UD_AV_PORT_ENFORCE | IB_UVERBS_DEVICE_PORT_ACTIVE_EVENT |
                    IB_UVERBS_DEVICE_SYS_IMAGE_GUID | IB_UVERBS_DEVICE_RC_RNR_NAK_GEN,
    .default_ports = {LinkLayer::infiniband, LinkLayer::infiniband},
    .default_port_count = 2,
    .most_ports = 2,
    .infiniband = true,
    .infiniband_speed = 2,
};

constexpr adapter::Limits arbel_limits{
    .qp_types = bits_of({QpType::smi, QpType::gsi, QpType::rc, QpType::uc, QpType::ud}),
    .qp_requests = 16384,
    .segments = 27,
    .read_segments = 27,
    .cq_entries = 131071,
    .srq_requests = 16384,
    .srq_segments = 27,
    .initiator_depth = 128,
    .responder_depth = 4,
    .ack_delay = 15,
    .max_message = 1U << 30,
    .mtu = Mtu::bytes_2048,
    .pkeys = 64,
    .gids = gids_per_port,
    .multicast_groups = 8192,
    .multicast_members = 56,
    .qp_numbers = 1U << 16,
    .key_numbers = 1U << 17,
};

/// The adapter sends at the port's 20 Gb/s, or at a half, a quarter or an eighth of that.
std::uint8_t supported_rate(std::uint8_t rate) {
  // Codes of ibv_rate.
  constexpr std::uint8_t gbps_2_5 = 2, gbps_10 = 3, gbps_5 = 5, gbps_20 = 6, gbps_14 = 11;
  if (rate == gbps_14) return gbps_10;
  return rate == gbps_2_5 || rate == gbps_5 || rate == gbps_10 ? rate : gbps_20;
}

/// A record has an index in the context's table, whose pages the provider allocates.
Result<std::uint64_t> record_at(std::uint64_t page, std::uint32_t index) {
  if (page == 0 || page % record_page_size != 0) {
    return refuse(reasons::InvalidValue{Quantity::queue_address, page});
  }
  SOFTHCA_TRY(at_most(Quantity::queue_address, index, record_table_size / record_size - 1));
  return page + index * record_size % record_page_size;
}

Result<> give_record(adapter::Ring& ring, std::uint64_t page, std::uint32_t index) {
  SOFTHCA_LET(record, record_at(page, index));
  if (ring.count == 0) return {};
  ring.record = record;
  ring.record_size = sizeof(Be32);
  return {};
}

}  // namespace

const adapter::Identity& Device::identity() const { return arbel; }
const adapter::Limits& Device::limits() const { return arbel_limits; }

Bytes Device::context_data() const {
  return to_bytes(mthca_alloc_ucontext_resp{.qp_tab_size = adapter::qp_capacity,
                                            .uarc_size = record_table_size});
}

Bytes Device::device_data() const { return {}; }

Bytes Device::object_data(ObjectKind kind, std::uint32_t number) const {
  const bool numbered = kind == ObjectKind::protection_domain ||
                        kind == ObjectKind::completion_queue ||
                        kind == ObjectKind::shared_receive_queue;
  return numbered ? to_bytes(number) : Bytes{};
}

/// A work queue's region grants nothing, and only a CQ's asks for ordered writes.
bool Device::registers_ring(std::uint64_t iova, Access access, ByteView data) const {
  const bool ordered = (load_prefix<mthca_reg_mr>(data).mr_attrs & MTHCA_MR_DMASYNC) != 0;
  return iova == 0 && access == (ordered ? Access::local_write : Access::none);
}

Result<adapter::CqLayout> Device::cq_layout(std::uint32_t entries, ByteView data) const {
  SOFTHCA_LET(command, command_in<mthca_create_cq>(data));
  SOFTHCA_LET(layout, size_cq(arbel_limits, entries));
  SOFTHCA_TRY(give_record(layout.ring, command.set_db_page, command.set_db_index));
  SOFTHCA_LET(arm_record, record_at(command.arm_db_page, command.arm_db_index));
  layout.arm_record = arm_record;
  layout.region = Lkey{command.lkey};
  return layout;
}

Result<adapter::CqLayout> Device::resized_cq_layout(std::uint32_t entries, ByteView data) const {
  SOFTHCA_LET(command, command_in<mthca_resize_cq>(data));
  SOFTHCA_LET(layout, size_cq(arbel_limits, entries));
  layout.region = Lkey{command.lkey};
  return layout;
}

Result<adapter::SrqLayout> Device::srq_layout(std::uint32_t requests, std::uint32_t segments,
                                              ByteView data) const {
  SOFTHCA_LET(command, command_in<mthca_create_srq>(data));
  SOFTHCA_LET(layout, size_srq(arbel_limits, requests, segments));
  SOFTHCA_TRY(give_record(layout.ring, command.db_page, command.db_index));
  layout.region = Lkey{command.lkey};
  return layout;
}

Result<adapter::QpLayout> Device::qp_layout(const adapter::QpShape& shape, ByteView data) const {
  SOFTHCA_LET(layout, size_qp(arbel_limits, shape));
  SOFTHCA_LET(command, command_in<mthca_create_qp>(data));
  SOFTHCA_TRY(give_record(layout.send, command.sq_db_page, command.sq_db_index));
  SOFTHCA_TRY(give_record(layout.receive, command.rq_db_page, command.rq_db_index));
  layout.region = Lkey{command.lkey};
  return layout;
}

void Device::adjust(QpChange& change) const {
  round_depths(change);
  round_rates(change, supported_rate);
}

void Device::report(QpAttributes& attributes) const { report_depths(attributes); }

std::size_t Device::doorbell_bytes() const { return page_size(); }

adapter::Doorbells Device::take_doorbells(std::byte* pages) const {
  const auto take = [&](std::size_t offset) {
    const std::atomic_ref doorbell(*reinterpret_cast<std::uint64_t*>(pages + offset));
    return doorbell.load() != 0 && doorbell.exchange(0) != 0;
  };
  return {.send = take(send_doorbell), .arm = take(cq_doorbell)};
}

}  // namespace softhca::model::mthca
