// Writing CQEs.
#include <algorithm>

#include "model/mlx4/codec.hpp"
#include "model/mlx4/formats.hpp"

namespace softhca::model::mlx4 {
namespace {

std::atomic_ref<std::uint8_t> last_byte_of(const RingView& ring, std::uint32_t index) {
  return std::atomic_ref(*reinterpret_cast<std::uint8_t*>(
      ring.entry(index) + CompletionEntry::offset + offsetof(CompletionEntry, owner_and_opcode)));
}

std::uint8_t owner_for(const RingView& ring, std::uint32_t index) {
  return (index & ring.count) != 0 ? CompletionEntry::owner : 0;
}

[[gnu::cold]] std::uint32_t status_of(transport::Inspection found) {
  return (found.ipv4 ? CompletionEntry::ipv4 : CompletionEntry::ipv6) |
         (found.tcp ? CompletionEntry::tcp : 0) | (found.udp ? CompletionEntry::udp : 0) |
         (found.ip_checksum_right ? CompletionEntry::ip_checksum_right : 0) |
         (found.transport_checksum_right ? CompletionEntry::transport_checksum_right : 0);
}

}  // namespace

void Codec::clear_completions(const RingView& ring, std::uint32_t index) const {
  for (std::uint32_t i = index; i != index + ring.count; ++i) {
    last_byte_of(ring, i).store(owner_for(ring, i) ^ CompletionEntry::owner,
                                std::memory_order_relaxed);
  }
}

std::uint32_t Codec::completions_unread(const RingView& ring, std::uint32_t produced) const {
  return (produced - read_word(ring.record)) & CqRecord::index_mask;
}

void Codec::write_completion(const RingView& ring, std::uint32_t index, const transport::Cqe& cqe,
                             const adapter::CompletionContext& context) const {
  // Filled in place: copying it from the stack would wait for every earlier store.
  auto& entry = *reinterpret_cast<CompletionEntry*>(ring.entry(index) + CompletionEntry::offset);
  const std::uint8_t owner = owner_for(ring, index);
  const transport::Origin& origin = cqe.origin;
  const ReceiveOpcode received = receive_opcode(cqe.opcode);
  std::uint8_t opcode = context.is_send ? send_opcodes[raw(cqe.opcode)] : raw(received);
  Syndrome syndrome{};
  if (cqe.status != Status::success) [[unlikely]] {
    syndrome = *std::ranges::find(syndromes, cqe.status, &Syndrome::status);
    opcode = CompletionEntry::error_opcode;
  }
  entry.qp = raw(context.qp);
  entry.immediate = received == ReceiveOpcode::send ? origin.pkey_index : cqe.immediate;
  entry.grh_path_bits_source = (origin.global ? CompletionEntry::has_grh : 0) |
                               std::uint32_t{origin.path_bits} << 24 |
                               (context.srq ? raw(*context.srq) : raw(origin.qp));
  entry.level_and_lid =
      std::uint32_t{origin.service_level} << (origin.ethernet ? 29 : 28) | raw(origin.lid);
  entry.checksum_status = 0;
  if (origin.inspection.ipv4 || origin.inspection.ipv6) [[unlikely]] {
    entry.checksum_status = status_of(origin.inspection);
    // A frame's RSS hash.
    if (origin.ethernet) entry.immediate = cqe.immediate;
  }
  entry.length = cqe.length;
  entry.index = static_cast<std::uint16_t>(cqe.index);
  entry.vendor_error = syndrome.vendor_error;
  entry.syndrome = syndrome.code;
  entry.reserved = 0;
  entry.timestamp_low = {};
  if (context.timestamp) [[unlikely]] {
    entry.level_and_lid = static_cast<std::uint32_t>(*context.timestamp >> 16);
    entry.timestamp_low = {static_cast<std::uint8_t>(*context.timestamp >> 8),
                           static_cast<std::uint8_t>(*context.timestamp)};
  }
  std::atomic_ref(entry.owner_and_opcode)
      .store(owner | (context.is_send ? CompletionEntry::is_send : 0) | opcode,
             std::memory_order_release);
}

bool Codec::completion_written(const RingView& ring, std::uint32_t index) const {
  return (last_byte_of(ring, index).load() & CompletionEntry::owner) == owner_for(ring, index);
}

/// The consumer copies what it has not read, up to the mark, one place further into the new ring.
std::uint32_t Codec::switch_completions(const RingView& from, const RingView& to,
                                        std::uint32_t produced) const {
  clear_completions(to, produced - completions_unread(from, produced) + 1);
  last_byte_of(from, produced).store(owner_for(from, produced) | CompletionEntry::resize_opcode);
  return produced + 1;
}

/// The consumer numbers its requests by the events that it has read, from 1.
Notify Codec::armed_for(const RingView& cq, std::uint32_t events) const {
  const std::uint32_t arm = read_word(cq.record + offsetof(CqRecord, arm));
  if ((arm >> CqRecord::sequence_shift) % 4 != (events + 1) % 4) return Notify::none;
  if ((arm & CqRecord::arm_any) != 0) return Notify::any;
  return (arm & CqRecord::arm_solicited) != 0 ? Notify::solicited : Notify::none;
}

}  // namespace softhca::model::mlx4
