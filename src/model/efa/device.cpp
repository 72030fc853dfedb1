// EFA's identity, limits and counters, and where its queues lie.
#include "model/efa/device.hpp"

#include <rdma/ib_user_ioctl_verbs.h>

#include "adapter/port.hpp"
#include "model/commands.hpp"
#include "model/efa/formats.hpp"

namespace softhca::model::efa {
namespace {

/// As in P5 instances. It is the first with RDMA writes, and the last that perftest 4.5 knows.
constexpr std::uint16_t second_generation = 0xefa1;

constexpr adapter::Identity elastic_fabric_adapter{
    .name = "efa",
    .device_prefix = "efa_",
    .kernel_driver = "efa",
    .driver_id = RDMA_DRIVER_EFA,
    .abi_version = 1,
    .pci_vendor = 0x1d0f,
    .pci_device = second_generation,
    .vendor_id = 0x1d0f,
    .hardware_revision = second_generation,
    .hca_type = "efa",
    .default_ports = {LinkLayer::ethernet},
    .default_port_count = 1,
    .most_ports = 1,
    .ethernet = true,
    .ethernet_speed = 32,
    .allocates_queues = true,
    .closed_network = true,
};

constexpr std::uint32_t most_sends = 4096;
constexpr std::uint32_t least_sends = 16;
constexpr std::uint32_t most_receive_descriptors = 32768;

constexpr adapter::Limits efa_limits{
    .qp_types = bits_of({QpType::ud, QpType::srd}),
    .qp_requests = most_sends,
    .segments = max_send_segments,
    .read_segments = 1,
    .cq_entries = 32768,
    .max_message = 1U << 30,
    .mtu = Mtu::bytes_4096,
    .pkeys = 1,
    .gids = 1,
    .key_numbers = (key_mask + 1) >> 8,
    .address_handles = 1024,
    .extended_cqs = true,
    .extended_qps = true,
    .failures_have_opcodes = true,
    .direct_verbs = true,
    .atomics = false,
    .datagram_bytes = 8928,
};
static_assert(max_send_segments <= transport::srd::max_send_segments &&
              max_inline_bytes <= transport::srd::max_inline_bytes);

/// Each QP and CQ starts with a page for its doorbells. A QP's two have a cache line each.
constexpr std::uint32_t receive_doorbell_offset = 128;

}  // namespace

const adapter::Identity& Device::identity() const { return elastic_fabric_adapter; }
const adapter::Limits& Device::limits() const { return efa_limits; }

Bytes Device::context_data() const {
  return to_bytes(ContextResponse{
      .commands = ContextResponse::answers_query_device | ContextResponse::answers_create_ah,
      .sub_cqs = 1,
      .inline_bytes = max_inline_bytes,
      .send_ring_bytes = most_sends << log_send_stride,
      .least_send_requests = least_sends});
}

Bytes Device::device_data() const {
  using Can = DeviceResponse;
  return to_bytes(DeviceResponse{.send_requests = most_sends,
                                 .receive_requests = most_receive_descriptors,
                                 .send_segments = max_send_segments,
                                 .receive_segments = max_receive_segments,
                                 .rdma_bytes = efa_limits.max_message,
                                 .capabilities = Can::reads | Can::writes | Can::rnr_retry |
                                                 Can::notifications | Can::source_gids});
}

Bytes Device::object_data(ObjectKind kind, std::uint32_t number) const {
  const bool numbered = kind == ObjectKind::protection_domain || kind == ObjectKind::address_handle;
  return numbered ? to_bytes(NumberResponse{.number = number}) : Bytes{};
}

Result<adapter::CqLayout> Device::cq_layout(std::uint32_t entries, ByteView data) const {
  const auto [address, own] = allocated_in(data);
  SOFTHCA_LET(command, command_in<CqCommand>(own));
  SOFTHCA_TRY(at_most(Quantity::cq_entries, entries, efa_limits.cq_entries));
  if (!std::has_single_bit(entries)) {
    return refuse(reasons::InvalidValue{Quantity::cq_entries, entries});
  }
  const bool with_gids = (command.flags & CqCommand::with_source_gids) != 0;
  const bool is_long = command.entry_size == 2 * sizeof(CompletionEntry);
  if (command.sub_cqs != 1 ||
      (!is_long && (with_gids || command.entry_size != sizeof(CompletionEntry)))) {
    return refuse(reasons::InvalidValue{Quantity::flags, command.flags});
  }
  return adapter::CqLayout{
      .ring = {.entries = address + page_size(),
               .record = address,
               .count = entries,
               .log_stride = static_cast<std::uint8_t>(std::countr_zero(command.entry_size)),
               .record_size = sizeof(std::uint32_t),
               .detail = with_gids},
      .capacity = entries,
      .index_may_lag = true};
}

Result<adapter::CqLayout> Device::resized_cq_layout(std::uint32_t entries,
                                                    ByteView /*data*/) const {
  return refuse(reasons::Unsupported{Quantity::cq_entries, entries});
}

Result<adapter::SrqLayout> Device::srq_layout(std::uint32_t requests, std::uint32_t /*segments*/,
                                              ByteView /*data*/) const {
  return refuse(reasons::Unsupported{Quantity::receive_requests, requests});
}

/// The provider has rounded the sizes in the same way, and its part of the command repeats them.
Result<adapter::QpLayout> Device::qp_layout(const adapter::QpShape& shape, ByteView data) const {
  if (!efa_limits.has(shape.type) || shape.shared_receives) {
    return refuse(reasons::Unsupported{Quantity::qp_type, raw(shape.type)});
  }
  const QpCapacity& asked = shape.capacity;
  const std::uint32_t segments = std::max(asked.receive_segments, 1U);
  SOFTHCA_TRY(at_most(Quantity::send_requests, asked.send_requests, most_sends));
  SOFTHCA_TRY(at_most(Quantity::send_segments, asked.send_segments, max_send_segments));
  SOFTHCA_TRY(at_most(Quantity::inline_bytes, asked.inline_bytes, max_inline_bytes));
  SOFTHCA_TRY(at_most(Quantity::receive_segments, segments, max_receive_segments));
  SOFTHCA_TRY(at_most(Quantity::receive_requests, asked.receive_requests,
                      most_receive_descriptors / segments));

  const std::uint64_t address = allocated_in(data).address;
  adapter::QpLayout layout{.granted = asked};
  layout.send = {.entries = address + page_size(),
                 .record = address,
                 .count = std::bit_ceil(std::max(asked.send_requests, least_sends)),
                 .log_stride = log_send_stride,
                 .record_size = sizeof(std::uint32_t),
                 .record_is_doorbell = true};
  layout.receive = {.entries = page_ceil(adapter::flights_after(layout.send).end),
                    .record = address + receive_doorbell_offset,
                    .count = std::bit_ceil(asked.receive_requests * segments),
                    .log_stride = log_receive_stride,
                    .record_size = sizeof(ReceiveRecord),
                    .detail = static_cast<std::uint8_t>(segments),
                    .record_is_doorbell = true};
  layout.granted.send_requests = layout.send.count;
  layout.granted.receive_requests = layout.receive.count / segments;
  return layout;
}

Bytes Device::queue_data(const adapter::Ring& ring, const adapter::Ring& receive) const {
  if (receive.count == 0) {
    return to_bytes(CqResponse{.ring_key = ring.entries,
                               .ring_size = page_ceil(ring.entry_range().size()),
                               .doorbell_key = ring.record});
  }
  return to_bytes(QpResponse{.receive_doorbell_offset = receive_doorbell_offset,
                             .send_doorbell_offset = 0,
                             .receive_ring_key = receive.entries,
                             .receive_ring_size = page_ceil(receive.entry_range().size()),
                             .receive_doorbell_key = ring.record,
                             .send_doorbell_key = ring.record,
                             .send_ring_key = ring.entries});
}

std::vector<adapter::NamedCount> Device::hw_counters(const adapter::AdapterState& adapter,
                                                     PortNumber port,
                                                     const adapter::TrafficTotals& traffic) const {
  using adapter::Count;
  using Qp = const adapter::QpAnnex&;
  const auto count = [&](Count what) { return adapter.ports[port - 1].counts[raw(what)].load(); };
  const auto sum = [&](const Tally& (*tally_of)(Qp)) {
    std::uint64_t total = 0;
    for (Qp qp : adapter.annexes) total += tally_of(qp).get();
    return total;
  };
#define SOFTHCA_SUM(field) sum([](Qp qp) -> const Tally& { return qp.field; })
  return {
      {"tx_bytes", traffic.sent_bytes},
      {"tx_pkts", traffic.sent_packets},
      {"rx_bytes", traffic.received_bytes},
      {"rx_pkts", traffic.received_packets},
      {"rx_drops", count(Count::rq_datagram_dropped) + count(Count::rq_rnr) +
                       count(Count::bad_qkey) + count(Count::stray_packets) +
                       count(Count::receive_errors)},
      {"send_bytes", SOFTHCA_SUM(completed.sends.bytes)},
      {"send_wrs", SOFTHCA_SUM(completed.sends.requests)},
      {"recv_bytes", SOFTHCA_SUM(served.sends.bytes)},
      {"recv_wrs", SOFTHCA_SUM(served.sends.requests)},
      {"rdma_read_wrs", SOFTHCA_SUM(completed.reads.requests)},
      {"rdma_read_bytes", SOFTHCA_SUM(completed.reads.bytes)},
      {"rdma_read_wr_err", SOFTHCA_SUM(completed.reads.errors)},
      {"rdma_read_resp_bytes", SOFTHCA_SUM(served.reads.bytes)},
      {"rdma_write_wrs", SOFTHCA_SUM(completed.writes.requests)},
      {"rdma_write_bytes", SOFTHCA_SUM(completed.writes.bytes)},
      {"rdma_write_wr_err", SOFTHCA_SUM(completed.writes.errors)},
      {"rdma_write_recv_bytes", SOFTHCA_SUM(served.writes.bytes)},
      {"retrans_bytes", SOFTHCA_SUM(srd.resent_bytes)},
      {"retrans_pkts", SOFTHCA_SUM(srd.resent_packets)},
      {"retrans_timeout_events", count(Count::sq_timeout)},
      {"unresponsive_remote_events", count(Count::sq_retries_exceeded)},
  };
#undef SOFTHCA_SUM
}

}  // namespace softhca::model::efa
