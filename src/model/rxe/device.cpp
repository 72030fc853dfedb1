// Soft-RoCE's identity and limits, and where its queues lie.
#include "model/rxe/device.hpp"

#include <rdma/ib_user_ioctl_verbs.h>

#include "adapter/shared_fabric.hpp"
#include "model/commands.hpp"
#include "model/rxe/formats.hpp"

namespace softhca::model::rxe {
namespace {

// Bits of ib_uverbs_device_cap_flags that older kernel headers lack.
constexpr std::uint64_t flushes_globally = 1ULL << 38;
constexpr std::uint64_t writes_atomically = 1ULL << 40;

constexpr adapter::Identity soft_roce{
    .name = "rxe",
    .device_prefix = "rxe",
    .kernel_driver = "rdma_rxe",
    .driver_id = RDMA_DRIVER_RXE,
    .abi_version = 2,
    .vendor_id = 0xffffff,
    .hca_type = "rxe",
    .capabilities = IB_UVERBS_DEVICE_BAD_PKEY_CNTR | IB_UVERBS_DEVICE_BAD_QKEY_CNTR |
                    IB_UVERBS_DEVICE_UD_AV_PORT_ENFORCE | IB_UVERBS_DEVICE_PORT_ACTIVE_EVENT |
                    IB_UVERBS_DEVICE_SYS_IMAGE_GUID | IB_UVERBS_DEVICE_RC_RNR_NAK_GEN |
                    IB_UVERBS_DEVICE_SRQ_RESIZE | IB_UVERBS_DEVICE_MEM_WINDOW |
                    IB_UVERBS_DEVICE_MEM_MGT_EXTENSIONS | IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B |
                    flushes_globally | writes_atomically,
    .default_ports = {LinkLayer::ethernet},
    .default_port_count = 1,
    .most_ports = 1,
    .ethernet = true,
    .ethernet_speed = 1,
    .ethernet_lanes = 1,
    .allocates_queues = true,
    .rings_by_command = true,
    .roce_v1 = false,
};

constexpr std::uint32_t most_segments = 32;
constexpr std::uint32_t most_inline_bytes = most_segments * sizeof(DataSegment);
/// Linux allows four times as many, but a ring of the widest entries must fit one mapping.
constexpr std::uint32_t most_requests = memory::Space::contiguous_bytes / 1024 - 1;

constexpr adapter::Limits soft_roce_limits{
    .qp_types = bits_of({QpType::gsi, QpType::rc, QpType::uc, QpType::ud}),
    .qp_requests = most_requests,
    .segments = most_segments,
    .read_segments = most_segments,
    .cq_entries = 32767,
    .srq_requests = most_requests,
    .srq_segments = 27,
    .initiator_depth = 128,
    .responder_depth = transport::max_responder_depth,
    .ack_delay = 15,
    .max_message = 1U << 30,
    .mtu = Mtu::bytes_4096,
    .pkeys = 1,
    .gids = 128,
    .multicast_groups = 8192,
    .multicast_members = 56,
    .windows = true,
    .srq_starts_armed = true,
    .address_handles = adapter::address_capacity - 1,
    .on_demand_paging = true,
    .placement = true,
    .extended_cqs = true,
};

std::uint64_t address_in(ByteView data) { return load_prefix<std::uint64_t>(data); }

adapter::Ring ring_at(std::uint64_t address, std::uint32_t requests, std::size_t entry_size) {
  return {.entries = address + sizeof(QueueHeader),
          .record = address,
          .count = std::bit_ceil(requests + 1),
          .log_stride = static_cast<std::uint8_t>(std::bit_width(entry_size - 1)),
          .reports_progress = true};
}

std::size_t receive_size(std::uint32_t segments) {
  return sizeof(ReceiveEntry) + segments * sizeof(DataSegment);
}

MapInfo map_info_of(const adapter::Ring& ring) {
  if (ring.record == 0) return {};
  return {ring.record, static_cast<std::uint32_t>(page_ceil(ring.entry_range().end) - ring.record)};
}

Result<adapter::SrqLayout> srq_at(std::uint64_t address, std::uint32_t requests,
                                  std::size_t entry_size) {
  if (requests == 0) return refuse(reasons::InvalidValue{Quantity::receive_requests, 0});
  SOFTHCA_TRY(at_most(Quantity::receive_requests, requests, most_requests));
  const adapter::Ring ring = ring_at(address, requests, entry_size);
  return adapter::SrqLayout{ring, ring.count - 1};
}

}  // namespace

const adapter::Identity& Device::identity() const { return soft_roce; }
const adapter::Limits& Device::limits() const { return soft_roce_limits; }

Bytes Device::object_data(ObjectKind kind, std::uint32_t number) const {
  return kind == ObjectKind::address_handle ? to_bytes(number) : Bytes{};
}

Result<adapter::CqLayout> Device::cq_layout(std::uint32_t entries, ByteView data) const {
  if (entries == 0) return refuse(reasons::InvalidValue{Quantity::cq_entries, 0});
  SOFTHCA_TRY(at_most(Quantity::cq_entries, entries, soft_roce_limits.cq_entries));
  const adapter::Ring ring = ring_at(address_in(data), entries, sizeof(CompletionEntry));
  return adapter::CqLayout{ring, ring.count - 1};
}

Result<adapter::SrqLayout> Device::srq_layout(std::uint32_t requests, std::uint32_t segments,
                                              ByteView data) const {
  SOFTHCA_TRY(at_most(Quantity::receive_segments, segments, soft_roce_limits.srq_segments));
  segments = std::max(segments, 1U);
  SOFTHCA_LET(layout, srq_at(address_in(data), requests, receive_size(segments)));
  layout.segments = segments;
  return layout;
}

Result<adapter::SrqLayout> Device::resized_srq_layout(const adapter::Ring& former,
                                                      std::uint32_t requests, ByteView data) const {
  return srq_at(address_in(data), requests, std::size_t{1} << former.log_stride);
}

std::uint64_t Device::resized_srq_response(ByteView data) const { return address_in(data); }

Result<adapter::QpLayout> Device::qp_layout(const adapter::QpShape& shape, ByteView data) const {
  if (!soft_roce_limits.has(shape.type)) {
    return refuse(reasons::Unsupported{Quantity::qp_type, raw(shape.type)});
  }
  const QpCapacity& asked = shape.capacity;
  SOFTHCA_TRY(at_most(Quantity::send_requests, asked.send_requests, most_requests));
  SOFTHCA_TRY(at_most(Quantity::send_segments, asked.send_segments, most_segments));
  SOFTHCA_TRY(at_most(Quantity::inline_bytes, asked.inline_bytes, most_inline_bytes));
  // The gather list and the inline data share their room.
  const std::uint32_t room =
      std::max<std::uint32_t>(asked.send_segments * sizeof(DataSegment), asked.inline_bytes);
  adapter::QpLayout layout{
      .send = ring_at(address_in(data), asked.send_requests, SendHeader::entry_size + room)};
  layout.granted = {.send_requests = layout.send.count - 1,
                    .send_segments = room / std::uint32_t{sizeof(DataSegment)},
                    .inline_bytes = room};

  const std::uint64_t next_page = page_ceil(layout.send.entry_range().end);
  if (shape.shared_receives) {
    const adapter::Ring widest = ring_at(0, 0, receive_size(soft_roce_limits.srq_segments));
    layout.receive = {.entries = next_page, .count = 1, .log_stride = widest.log_stride};
    return layout;
  }
  SOFTHCA_TRY(at_most(Quantity::receive_requests, asked.receive_requests, most_requests));
  SOFTHCA_TRY(at_most(Quantity::receive_segments, asked.receive_segments, most_segments));
  layout.receive = ring_at(next_page, asked.receive_requests, receive_size(asked.receive_segments));
  layout.granted.receive_requests = layout.receive.count - 1;
  layout.granted.receive_segments = asked.receive_segments;
  return layout;
}

Bytes Device::queue_data(const adapter::Ring& ring, const adapter::Ring& receive) const {
  if (receive.count == 0) return to_bytes(map_info_of(ring));
  return to_bytes(std::array{map_info_of(receive), map_info_of(ring)});
}

void Device::clear_requests(const RingView& ring) const { Queue(ring).start_at(0); }

void Device::move_receives(const RingView& from, const RingView& to, std::uint32_t consumed) const {
  move_entries(from, to, consumed, codec().receives_posted(from, consumed));
}

}  // namespace softhca::model::rxe
