// Which wire opcode each place in a message has, and what a syndrome says.
#include "transport/packets.hpp"

namespace softhca::transport {
namespace {

using wire::Operation;
using Kind = Answer::Kind;

struct Meaning {
  Operation operation;
  Opcode opcode;
  bool first;
  bool last;
};

constexpr std::array<Meaning, 21> requests{{
    {Operation::send_first, Opcode::send, true, false},
    {Operation::send_middle, Opcode::send, false, false},
    {Operation::send_last, Opcode::send, false, true},
    {Operation::send_last_with_immediate, Opcode::send_with_immediate, false, true},
    {Operation::send_last_with_invalidate, Opcode::send_with_invalidate, false, true},
    {Operation::send_only, Opcode::send, true, true},
    {Operation::send_only_with_immediate, Opcode::send_with_immediate, true, true},
    {Operation::send_only_with_invalidate, Opcode::send_with_invalidate, true, true},
    {Operation::write_first, Opcode::write, true, false},
    {Operation::write_middle, Opcode::write, false, false},
    {Operation::write_last, Opcode::write, false, true},
    {Operation::write_last_with_immediate, Opcode::write_with_immediate, false, true},
    {Operation::write_only, Opcode::write, true, true},
    {Operation::write_only_with_immediate, Opcode::write_with_immediate, true, true},
    {Operation::read_request, Opcode::read, true, true},
    {Operation::compare_and_swap, Opcode::compare_and_swap, true, true},
    {Operation::fetch_and_add, Opcode::fetch_and_add, true, true},
    {Operation::flush, Opcode::flush, true, true},
    {Operation::atomic_write, Opcode::atomic_write, true, true},
    {Operation::masked_compare_and_swap, Opcode::masked_compare_and_swap, true, true},
    {Operation::masked_fetch_and_add, Opcode::masked_fetch_and_add, true, true},
}};

constexpr auto meanings = [] {
  std::array<Meaning, raw(Operation::masked_fetch_and_add) + 1> table{};
  for (const Meaning& row : requests) table[raw(row.operation)] = row;
  return table;
}();

constexpr unsigned place_of(bool first, bool last) { return (first ? 2 : 0) + (last ? 1 : 0); }

constexpr auto operations = [] {
  std::array<std::array<Operation, 4>, opcode_traits.size()> table{};
  for (const Meaning& row : requests) {
    table[raw(row.opcode)][place_of(row.first, row.last)] = row.operation;
  }
  return table;
}();

constexpr std::array<Operation, 4> read_responses{
    Operation::read_response_middle, Operation::read_response_last, Operation::read_response_first,
    Operation::read_response_only};

// A syndrome is a class and five bits: a credit count, an RNR timer or a NAK's code.
constexpr std::uint8_t detail_mask = 0x1f;
constexpr std::uint8_t class_mask = 0x60;
constexpr std::uint8_t rnr_class = 0x20;
constexpr std::uint8_t nak_class = 0x60;
constexpr std::uint8_t ack_without_credits = 0x1f;
constexpr unsigned nak_codes = raw(Kind::operation_error) - raw(Kind::sequence_error) + 1;

constexpr unsigned placement_shift = std::countr_zero(raw(Access::flush_global));
constexpr Access any_placement = Access::flush_global | Access::flush_persistent;
constexpr std::uint8_t whole_region = 0x10;

std::uint8_t syndrome_of(const Answer& answer) {
  if (answer.kind == Kind::receiver_not_ready) return rnr_class | (answer.rnr_timer & detail_mask);
  if (answer.kind < Kind::sequence_error) return ack_without_credits;
  return static_cast<std::uint8_t>(nak_class | (raw(answer.kind) - raw(Kind::sequence_error)));
}

Kind kind_of(const wire::Packet& packet) {
  const unsigned syndrome_class = packet.syndrome & class_mask;
  const unsigned code = packet.syndrome & detail_mask;
  if (packet.operation != Operation::acknowledge) {
    if (syndrome_class != 0) return Kind::none;
    return packet.operation == Operation::atomic_acknowledge ? Kind::atomic_data : Kind::read_data;
  }
  if (syndrome_class == 0) return Kind::ack;
  if (syndrome_class == rnr_class) return Kind::receiver_not_ready;
  if (syndrome_class != nak_class || code >= nak_codes) return Kind::none;
  return static_cast<Kind>(raw(Kind::sequence_error) + code);
}

}  // namespace

wire::Packet packet_of(const Burst& burst, const Addressing& addressing) {
  const OpcodeTraits& kind = traits(burst.opcode);
  const bool reliable =
      addressing.service != wire::Service::uc && addressing.service != wire::Service::ud;
  wire::Packet packet{.service = addressing.service,
                      .operation = operations[raw(burst.opcode)][place_of(burst.first, burst.last)],
                      .solicited = burst.solicited && burst.last && kind.consumes_receive,
                      .migrated = burst.migrated,
                      .wants_ack = burst.wants_ack && reliable,
                      .pkey = addressing.pkey,
                      .destination_qp = addressing.destination_qp,
                      .psn = burst.psn,
                      .payload_size = burst.payload.length};
  // A burst has only the fields that its opcode uses.
  if (addressing.service == wire::Service::ud || addressing.service == wire::Service::rd) {
    packet.qkey = burst.qkey;
    packet.source_qp = addressing.source_qp;
  } else if (addressing.service == wire::Service::xrc) {
    packet.srq = burst.srq;
  }
  if (kind.consumes_receive && burst.opcode != Opcode::send) packet.immediate = burst.immediate;
  if (kind.sends || !burst.first) return packet;

  packet.address = burst.address;
  packet.rkey = burst.rkey;
  if (is_atomic(burst.opcode)) {
    packet.swap_or_add = burst.atomic.swap_or_add;
    if (compares(burst.opcode)) packet.compare = burst.atomic.compare;
  } else if (burst.opcode == Opcode::atomic_write) {
    packet.length = sizeof packet.swap_or_add;
    packet.swap_or_add = burst.atomic.swap_or_add;
  } else if (burst.opcode == Opcode::flush) {
    packet.length = burst.flush.length;
    packet.flush = static_cast<std::uint8_t>(raw(burst.flush.placement) >> placement_shift |
                                             (burst.flush.whole_region ? whole_region : 0));
  } else {
    packet.length = burst.total_length;
  }
  return packet;
}

wire::Packet packet_of(const Answer& answer, const Addressing& addressing) {
  wire::Packet packet{.service = addressing.service,
                      .operation = Operation::acknowledge,
                      .migrated = answer.migrated,
                      .pkey = addressing.pkey,
                      .destination_qp = addressing.destination_qp,
                      .psn = answer.psn,
                      .payload_size = answer.payload.length};
  if (answer.kind == Kind::read_data) {
    packet.operation = read_responses[place_of(answer.first, answer.last)];
  } else if (answer.kind == Kind::atomic_data) {
    packet.operation = Operation::atomic_acknowledge;
    packet.original = answer.original;
  }
  if (packet.operation != Operation::read_response_middle) {
    packet.syndrome = syndrome_of(answer);
    packet.message_count = answer.msn & 0xffffff;
  }
  return packet;
}

Burst burst_of(const wire::Packet& packet, const memory::Extent& payload, std::uint32_t mtu) {
  const Meaning& meaning = meanings[raw(packet.operation)];
  const bool fills_mtu = !meaning.last || payload.length > mtu;
  return {.opcode = meaning.opcode,
          .first = meaning.first,
          .last = meaning.last,
          .solicited = packet.solicited,
          .wants_ack = packet.wants_ack,
          .migrated = packet.migrated,
          .psn = packet.psn,
          .packets = 1,
          .mtu = fills_mtu ? payload.length : mtu,
          .immediate = packet.immediate,
          .address = packet.address,
          .rkey = packet.rkey,
          .total_length = is_placement(meaning.opcode) ? 0 : packet.length,
          .atomic = {compares(meaning.opcode), packet.compare, packet.swap_or_add},
          .flush = {static_cast<Access>(packet.flush << placement_shift) & any_placement,
                    (packet.flush & whole_region) != 0, packet.length},
          .srq = packet.srq,
          .qkey = packet.qkey,
          .payload = memory::payload_of(payload)};
}

Answer answer_of(const wire::Packet& packet, const memory::Extent& payload, std::uint32_t mtu) {
  const bool middle = packet.operation == Operation::read_response_middle;
  const bool last = !middle && packet.operation != Operation::read_response_first;
  return {.kind = kind_of(packet),
          .migrated = packet.migrated,
          .first = !middle && packet.operation != Operation::read_response_last,
          .last = last,
          .rnr_timer = static_cast<std::uint8_t>(packet.syndrome & detail_mask),
          .psn = packet.psn,
          .packets = 1,
          .mtu = !last || payload.length > mtu ? payload.length : mtu,
          .msn = packet.message_count,
          .original = packet.original,
          .payload = memory::payload_of(payload)};
}

}  // namespace softhca::transport
