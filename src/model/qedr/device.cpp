// The FastLinQ's identity and limits, and libqedr's parts of the commands.
#include "model/qedr/device.hpp"

#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/qedr-abi.h>

#include "adapter/shared_fabric.hpp"
#include "model/commands.hpp"
#include "model/qedr/formats.hpp"

namespace softhca::model::qedr {
namespace {

static_assert(sizeof(qedr_alloc_ucontext_resp) == 56 && sizeof(qedr_create_qp_ureq) == 40);
static_assert(sizeof(qedr_create_qp_uresp) == 48 && sizeof(qedr_create_cq_uresp) == 16);

constexpr adapter::Identity fastlinq{
    .name = "qedr",
    .device_prefix = "qedr",
    .kernel_driver = "qede",
    .driver_id = RDMA_DRIVER_QEDR,
    .abi_version = QEDR_ABI_VERSION,
    .pci_vendor = 0x1077,
    .pci_device = 0x1656,
    .vendor_id = 0x1077,
    .hardware_revision = 0,
    .firmware = {8, 37, 7},
    .board_id = "",
    .hca_type = "FastLinQ QL1656 RoCE",
    .capabilities =
        IB_UVERBS_DEVICE_CURR_QP_STATE_MOD | IB_UVERBS_DEVICE_RC_RNR_NAK_GEN | IB_UVERBS_DEVICE_XRC,
    .default_ports = {LinkLayer::ethernet},
    .default_port_count = 1,
    .most_ports = 1,
    .infiniband = false,
    .ethernet = true,
    .ethernet_speed = 32,
    .ethernet_lanes = 1,
    .packed_firmware = 8U << 24 | 37U << 16 | 7U << 8,
};

constexpr adapter::Limits fastlinq_limits{
    .qp_types = bits_of({QpType::gsi, QpType::rc, QpType::xrc_initiator, QpType::xrc_target}),
    .qp_requests = max_requests,
    .segments = max_segments,
    .read_segments = max_segments,
    .cq_entries = 8388480,
    .srq_requests = max_requests,
    .srq_segments = max_segments,
    .initiator_depth = 32,
    .responder_depth = 32,
    .ack_delay = 15,
    .max_message = 1U << 31,
    .mtu = Mtu::bytes_4096,
    .pkeys = 1,
    .gids = 128,
    // A QP has two 16-bit connection ids, libqedr a table of 4096 XRC SRQs, and a scatter entry 26
    // bits for its key.
    .qp_numbers = 1U << 15,
    .srq_numbers = 1U << 12,
    .key_numbers = 1U << 17,
    .clamps_path_mtu = true,
    .destroys_through_error = true,
};

constexpr std::uint32_t max_gsi_requests = 4096;

// The hardware has one doorbell of each kind, and tells queues apart by the id in the value. Memory
// would lose such writes, so each queue gets a doorbell, and a cache line, of its own.
constexpr std::uint32_t doorbell_spacing = 64;
constexpr std::uint32_t largest_page = 1U << 16;
constexpr std::uint32_t first_qp_doorbell = largest_page;
constexpr std::uint32_t first_cq_doorbell =
    first_qp_doorbell + 2 * fastlinq_limits.qp_numbers * doorbell_spacing;
constexpr std::uint32_t doorbells_end = first_cq_doorbell + adapter::cq_capacity * doorbell_spacing;

std::uint16_t connection_of(adapter::RingKind kind, std::uint32_t qp) {
  return static_cast<std::uint16_t>(2 * qp + (kind == adapter::RingKind::send ? 1 : 0));
}

adapter::Ring chain_of(std::uint32_t elements, std::uint8_t log_size, std::uint8_t record_size) {
  const std::uint32_t per_page = chain_page >> log_size;
  return {.count = (elements + per_page - 1) / per_page * per_page,
          .log_stride = log_size,
          .record_size = record_size};
}

adapter::Ring with_doorbell(adapter::Ring chain) {
  chain.record_is_doorbell = true;
  return chain;
}

/// The provider's chain may be longer than the least, since its pages may be larger.
Result<> place(adapter::Ring& chain, std::uint64_t address, std::uint64_t size, Quantity depth) {
  if (chain.count == 0) return {};
  if (address == 0 || address % chain_page != 0) {
    return refuse(reasons::InvalidValue{Quantity::queue_address, address});
  }
  if (size % chain_page != 0 || size < chain.entry_range().size() ||
      size >= chain.entry_range().size() + largest_page) {
    return refuse(reasons::InvalidValue{depth, size >> chain.log_stride});
  }
  chain.entries = address;
  chain.count = static_cast<std::uint32_t>(size >> chain.log_stride);
  return {};
}

}  // namespace

Result<adapter::CqLayout> size_cq(std::uint32_t entries) {
  if (entries == 0) return refuse(reasons::InvalidValue{Quantity::cq_entries, 0});
  SOFTHCA_TRY(at_most(Quantity::cq_entries, entries, fastlinq_limits.cq_entries));
  const adapter::Ring chain =
      with_doorbell(chain_of(entries + 1, log_completion_size, sizeof(CqDoorbell)));
  return adapter::CqLayout{chain, std::min(chain.count, fastlinq_limits.cq_entries)};
}

Result<adapter::SrqLayout> size_srq(std::uint32_t requests, std::uint32_t segments) {
  if (requests == 0) return refuse(reasons::InvalidValue{Quantity::receive_requests, 0});
  SOFTHCA_TRY(at_most(Quantity::receive_requests, requests, max_requests));
  SOFTHCA_TRY(at_most(Quantity::receive_segments, segments, max_segments));
  adapter::Ring chain =
      chain_of(requests * (1 + max_segments), log_element_size, sizeof(SharedProducers));
  chain.detail = shared_chain;
  return adapter::SrqLayout{chain, requests, segments};
}

Result<adapter::QpLayout> size_qp(const adapter::QpShape& shape) {
  if (!fastlinq_limits.has(shape.type)) {
    return refuse(reasons::Unsupported{Quantity::qp_type, raw(shape.type)});
  }
  if (!shape.has_send_queue()) return adapter::QpLayout{};
  const bool gsi = shape.type == QpType::gsi;
  const std::uint32_t depth = gsi ? max_gsi_requests : max_requests;
  adapter::QpLayout layout{.granted = shape.capacity};
  QpCapacity& granted = layout.granted;
  if (!shape.has_receive_queue()) granted.receive_requests = granted.receive_segments = 0;
  SOFTHCA_TRY(at_most(Quantity::send_requests, granted.send_requests, depth));
  SOFTHCA_TRY(at_most(Quantity::receive_requests, granted.receive_requests, depth));
  SOFTHCA_TRY(at_most(Quantity::inline_bytes, granted.inline_bytes, max_inline_bytes));
  SOFTHCA_TRY(at_most(Quantity::send_segments, granted.send_segments, max_segments));
  SOFTHCA_TRY(
      at_most(Quantity::receive_segments, granted.receive_segments, gsi ? 1 : max_segments));

  granted.send_requests = std::max(granted.send_requests, 1U);
  layout.send = with_doorbell(
      chain_of(granted.send_requests * max_send_elements, log_element_size, sizeof(QueueDoorbell)));
  if (!shape.has_receive_queue()) return layout;
  granted.receive_requests = std::max(granted.receive_requests, 1U);
  layout.receive = with_doorbell(
      chain_of(granted.receive_requests * max_segments, log_element_size, sizeof(QueueDoorbell)));
  return layout;
}

const adapter::Identity& Device::identity() const { return fastlinq; }
const adapter::Limits& Device::limits() const { return fastlinq_limits; }

Bytes Device::context_data() const {
  // No direct packet mode: the doorbell page would only get a second copy of the request.
  return to_bytes(qedr_alloc_ucontext_resp{.db_size = doorbells_end,
                                           .max_send_wr = max_requests,
                                           .max_recv_wr = max_requests,
                                           .max_srq_wr = max_requests,
                                           .sges_per_send_wr = max_send_elements,
                                           .sges_per_recv_wr = max_segments,
                                           .sges_per_srq_wr = max_segments,
                                           .max_cqes = fastlinq_limits.cq_entries});
}

Bytes Device::device_data() const { return {}; }

Bytes Device::object_data(ObjectKind kind, std::uint32_t number) const {
  using adapter::RingKind;
  const auto id = static_cast<std::uint16_t>(number);
  switch (kind) {
    case ObjectKind::protection_domain: return to_bytes(qedr_alloc_pd_uresp{.pd_id = number});
    case ObjectKind::shared_receive_queue: return to_bytes(qedr_create_srq_uresp{.srq_id = id});
    case ObjectKind::completion_queue:
      return to_bytes(qedr_create_cq_uresp{
          .db_offset = doorbell_offset(RingKind::completion, number), .icid = id});
    case ObjectKind::queue_pair: {
      // Its padding is zero too.
      qedr_create_qp_uresp response;
      std::memset(&response, 0, sizeof response);
      response.qp_id = number;
      response.atomic_supported = 1;
      response.sq_db_offset = doorbell_offset(RingKind::send, number);
      response.sq_icid = connection_of(RingKind::send, number);
      response.rq_db_offset = doorbell_offset(RingKind::receive, number);
      response.rq_icid = connection_of(RingKind::receive, number);
      return to_bytes(response);
    }
    default: return {};
  }
}

Result<adapter::CqLayout> Device::cq_layout(std::uint32_t entries, ByteView data) const {
  SOFTHCA_LET(layout, size_cq(entries));
  SOFTHCA_LET(command, command_in<qedr_create_cq_ureq>(data));
  SOFTHCA_TRY(place(layout.ring, command.addr, command.len, Quantity::cq_entries));
  return layout;
}

Result<adapter::CqLayout> Device::resized_cq_layout(std::uint32_t entries,
                                                    ByteView /*data*/) const {
  return refuse_resize(entries);
}

Result<adapter::SrqLayout> Device::srq_layout(std::uint32_t requests, std::uint32_t segments,
                                              ByteView data) const {
  SOFTHCA_LET(layout, size_srq(requests, segments));
  SOFTHCA_LET(command, command_in<qedr_create_srq_ureq>(data));
  SOFTHCA_TRY(place(layout.ring, command.srq_addr, command.srq_len, Quantity::receive_requests));
  if (command.prod_pair_addr == 0 || command.prod_pair_addr % sizeof(SharedProducers) != 0) {
    return refuse(reasons::InvalidValue{Quantity::queue_address, command.prod_pair_addr});
  }
  layout.ring.record = command.prod_pair_addr;
  return layout;
}

Result<adapter::QpLayout> Device::qp_layout(const adapter::QpShape& shape, ByteView data) const {
  SOFTHCA_LET(layout, size_qp(shape));
  // An XRC target outlives its creator, so its completions carry its number.
  if (!shape.has_send_queue()) return layout;
  SOFTHCA_LET(command, command_in<qedr_create_qp_ureq>(data));
  SOFTHCA_TRY(place(layout.send, command.sq_addr, command.sq_len, Quantity::send_requests));
  SOFTHCA_TRY(place(layout.receive, command.rq_addr, command.rq_len, Quantity::receive_requests));
  layout.completion_handle = std::uint64_t{command.qp_handle_hi} << 32 | command.qp_handle_lo;
  return layout;
}

/// The adapter takes nothing from an address but its global route.
void Device::adjust(QpChange& change) const {
  if (change.address)
    change.address = {.port = change.address->port, .global = change.address->global};
}

void Device::report(QpAttributes& attributes) const {
  attributes.access = attributes.access | Access::local_write;
  attributes.migration = MigrationState::migrated;
  attributes.capacity.inline_bytes = max_inline_bytes;
}

std::size_t Device::doorbell_bytes() const { return doorbells_end; }

/// No one word says whether any has been rung.
adapter::Doorbells Device::take_doorbells(std::byte* /*pages*/) const {
  return {.send = true, .arm = true};
}

std::uint32_t Device::doorbell_offset(adapter::RingKind kind, std::uint32_t number) const {
  return kind == adapter::RingKind::completion
             ? first_cq_doorbell + number * doorbell_spacing
             : first_qp_doorbell + connection_of(kind, number) * doorbell_spacing;
}

}  // namespace softhca::model::qedr
