// Writing CQEs.
#include <algorithm>

#include "model/mlx5/codec.hpp"
#include "model/mlx5/rings.hpp"

namespace softhca::model::mlx5 {
namespace {

/// The service level, or the kind of a RoCE datagram's packet, in which bit 3 stands for UDP.
std::uint32_t level_of(const transport::Origin& origin) {
  switch (origin.roce) {
    case transport::RocePacket::none: return origin.service_level;
    case transport::RocePacket::v1: return 0;
    case transport::RocePacket::ipv6: return 0b1001;
    default: return 0b1010;
  }
}

[[gnu::cold]] void write_inspection(CompletionEntry& entry, transport::Inspection found) {
  using Entry = CompletionEntry;
  entry.headers =
      static_cast<std::uint8_t>((found.ipv4 ? Entry::ipv4 : Entry::ipv6) |
                                (found.tcp ? Entry::tcp : 0) | (found.udp ? Entry::udp : 0));
  entry.checks = static_cast<std::uint8_t>(
      (found.ip_checksum_right ? Entry::ip_checksum_right : 0) |
      (found.transport_checksum_right ? Entry::transport_checksum_right : 0));
}

}  // namespace

/// An invalid opcode marks an entry as unwritten on every lap.
void Codec::clear_completions(const RingView& ring, std::uint32_t /*index*/) const {
  for (std::uint32_t i = 0; i < ring.count; ++i) hand_over(ring, i, CompletionOpcode::invalid);
  if (ring.record != nullptr) {
    publish(ring.record + offsetof(CqDoorbells, arm), CqDoorbells::never_armed);
  }
}

std::uint32_t Codec::completions_unread(const RingView& ring, std::uint32_t produced) const {
  return (produced - read_word(ring.record)) & low_24_bits;
}

std::uint32_t Codec::completions_unread_when_armed(const RingView& ring,
                                                   std::uint32_t produced) const {
  return (produced - read_word(ring.record + offsetof(CqDoorbells, arm))) & low_24_bits;
}

void Codec::write_completion(const RingView& ring, std::uint32_t index, const transport::Cqe& cqe,
                             const adapter::CompletionContext& context) const {
  // Filled in place: copying it from the stack would wait for every earlier store.
  CompletionEntry& entry = completion_at(ring, index);
  const transport::Origin& origin = cqe.origin;
  CompletionOpcode opcode =
      context.is_send ? CompletionOpcode::request : code_of(receive_opcode(cqe.opcode));
  entry.path_bits = origin.path_bits;
  entry.lid = raw(origin.lid);
  entry.grh_level_source =
      (origin.global ? CompletionEntry::has_grh : 0) | level_of(origin) << 24 | raw(origin.qp);
  entry.checks = entry.headers = 0;
  if (origin.inspection.ipv4 || origin.inspection.ipv6) write_inspection(entry, origin.inspection);
  entry.user_index = static_cast<std::uint32_t>(context.handle);
  entry.immediate = opcode == CompletionOpcode::send ? origin.pkey_index : cqe.immediate;
  entry.reserved_3 = 0;
  entry.length = cqe.length;
  entry.timestamp = context.timestamp.value_or(0);
  entry.opcode_and_qp =
      (context.is_send ? std::uint32_t{send_opcodes[raw(cqe.opcode)]} << 24 : 0) | raw(context.qp);
  entry.index = static_cast<std::uint16_t>(cqe.index);
  if (cqe.status != Status::success) [[unlikely]] {
    const Syndrome syndrome = *std::ranges::find(syndromes, cqe.status, &Syndrome::status);
    entry.timestamp = std::uint64_t{syndrome.vendor_error} << 8 | syndrome.code;
    opcode = context.is_send ? CompletionOpcode::request_error : CompletionOpcode::receive_error;
  }
  hand_over(ring, index, opcode);
}

bool Codec::completion_written(const RingView& ring, std::uint32_t index) const {
  const std::uint8_t last = std::atomic_ref(completion_at(ring, index).opcode_and_owner).load();
  return last >> 4 != raw(CompletionOpcode::invalid) &&
         ((last & CompletionEntry::owner) != 0) == ((index & ring.count) != 0);
}

/// The consumer copies what it has not read, up to the mark, one place further into the new ring.
std::uint32_t Codec::switch_completions(const RingView& from, const RingView& to,
                                        std::uint32_t produced) const {
  clear_completions({to.entries, nullptr, to.count, to.log_stride}, 0);
  hand_over(from, produced, CompletionOpcode::resize);
  // It passes over the mark without saying so, and is not polling now.
  for (std::byte* word : {from.record, from.record + offsetof(CqDoorbells, arm)}) {
    const std::uint32_t value = read_word(word);
    publish(word, (value & ~low_24_bits) | ((value + 1) & low_24_bits));
  }
  return produced + 1;
}

/// The consumer numbers its requests by the events that it has read, from 0.
Notify Codec::armed_for(const RingView& cq, std::uint32_t events) const {
  const std::uint32_t arm = read_word(cq.record + offsetof(CqDoorbells, arm));
  if (arm >> CqDoorbells::sequence_shift != events % 4) return Notify::none;
  return (arm & CqDoorbells::arm_solicited) != 0 ? Notify::solicited : Notify::any;
}

}  // namespace softhca::model::mlx5
