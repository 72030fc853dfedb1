// Reading receive entries, and writing completions.
#include <algorithm>

#include "model/mlx4/formats.hpp"
#include "model/mlx4/model.hpp"

namespace softhca::model::mlx4 {
namespace {

std::uint32_t read_record(const std::byte* word) {
  return to_big_endian(
      __atomic_load_n(reinterpret_cast<const std::uint32_t*>(word), __ATOMIC_ACQUIRE));
}

std::atomic_ref<std::uint8_t> last_byte_of(const RingView& ring, std::uint32_t index) {
  return std::atomic_ref(*reinterpret_cast<std::uint8_t*>(
      ring.entry(index) + CompletionEntry::offset + offsetof(CompletionEntry, owner_and_opcode)));
}

std::uint8_t owner_for(const RingView& ring, std::uint32_t index) {
  return (index & ring.count) != 0 ? CompletionEntry::owner : 0;
}

ReceiveOpcode receive_opcode(Opcode sent) {
  switch (sent) {
    case Opcode::write_with_immediate: return ReceiveOpcode::write_with_immediate;
    case Opcode::send_with_immediate: return ReceiveOpcode::send_with_immediate;
    case Opcode::send_with_invalidate: return ReceiveOpcode::send_with_invalidate;
    default: return ReceiveOpcode::send;
  }
}

/// A consumer that refills a full ring writes to the very line that is being consumed. So, as the
/// hardware does, read a line once all of its entries are posted, and take them from the copy.
const std::byte* own_receive_entry(const RingView& ring, std::uint32_t position) {
  static_assert(adapter::receive_note_words * sizeof *ring.notes > cache_line);
  const std::uint32_t per_line = cache_line >> ring.log_stride;
  if (per_line <= 1 || ring.count < per_line) return ring.entry(position);
  const std::uint32_t within = position & (per_line - 1);
  // The line's first position, made unlike the zero that the notes start with.
  const std::uint64_t name = ~std::uint64_t{position - within};
  auto* copy = reinterpret_cast<std::byte*>(ring.notes + 1);
  if (ring.notes[0] != name) {
    ring.notes[0] = 0;
    if (within + ring.posted < per_line) return ring.entry(position);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    // A compiler that takes this for a rare path makes a slow `rep movs` of one memcpy.
    const std::byte* line = ring.entry(position - within);
#pragma GCC unroll 4
    for (std::size_t at = 0; at < cache_line; at += unit) std::memcpy(copy + at, line + at, unit);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    ring.notes[0] = name;
  }
  return copy + (within << ring.log_stride);
}

}  // namespace

std::uint32_t Model::receives_posted(const RingView& ring, std::uint32_t consumed) const {
  return std::min((read_record(ring.record) - consumed) & receive_count_mask, ring.count);
}

void Model::fetch_receive(const RingView& ring, std::uint32_t position, bool shared,
                          transport::ReceiveRequest& request) const {
  const std::byte* entry = shared ? ring.entry(position) : own_receive_entry(ring, position);
  const std::byte* end = entry + (1U << ring.log_stride);
  request.id = 0;
  request.segments.clear();
  for (const std::byte* at = entry + (shared ? sizeof(SrqLink) : 0); at < end; at += unit) {
    const auto segment = load<DataSegment>(at);
    if (segment.lkey.get() == invalid_lkey) break;
    request.segments.add({segment.address.get(), segment.length.get(), Lkey{segment.lkey.get()}});
  }
}

std::uint32_t Model::next_shared_slot(const RingView& ring, std::uint32_t slot) const {
  return load<SrqLink>(ring.entry(slot)).next.get() & (ring.count - 1);
}

void Model::clear_completions(const RingView& ring, std::uint32_t index) const {
  for (std::uint32_t i = index; i != index + ring.count; ++i) {
    last_byte_of(ring, i).store(owner_for(ring, i) ^ CompletionEntry::owner,
                                std::memory_order_relaxed);
  }
}

std::uint32_t Model::completions_unread(const RingView& ring, std::uint32_t produced) const {
  return (produced - read_record(ring.record)) & CqRecord::index_mask;
}

void Model::write_completion(const RingView& ring, std::uint32_t index,
                             const transport::Completion& completion,
                             const adapter::CompletionContext& context) const {
  // Filled in place: copying it from the stack would wait for every earlier store.
  auto& entry = *reinterpret_cast<CompletionEntry*>(ring.entry(index) + CompletionEntry::offset);
  const std::uint8_t owner = owner_for(ring, index);
  const transport::Origin& origin = completion.origin;
  const ReceiveOpcode received = receive_opcode(completion.opcode);
  std::uint8_t opcode = context.is_send ? send_opcodes[raw(completion.opcode)] : raw(received);
  Syndrome syndrome{};
  if (completion.status != Status::success) [[unlikely]] {
    syndrome = *std::ranges::find(syndromes, completion.status, &Syndrome::status);
    opcode = CompletionEntry::error_opcode;
  }
  entry.qp = raw(context.qp);
  entry.immediate = received == ReceiveOpcode::send ? origin.pkey_index : completion.immediate;
  entry.grh_path_bits_source = (origin.global ? CompletionEntry::has_grh : 0) |
                               std::uint32_t{origin.path_bits} << 24 |
                               (context.srq ? raw(*context.srq) : raw(origin.qp));
  entry.level_and_lid =
      std::uint32_t{origin.service_level} << (origin.ethernet ? 29 : 28) | raw(origin.lid);
  entry.checksum_status = 0;
  entry.length = completion.length;
  entry.index = static_cast<std::uint16_t>(completion.index);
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

bool Model::completion_written(const RingView& ring, std::uint32_t index) const {
  return (last_byte_of(ring, index).load() & CompletionEntry::owner) == owner_for(ring, index);
}

/// The consumer copies what it has not read, up to the mark, one place further into the new ring.
std::uint32_t Model::switch_completions(const RingView& from, const RingView& to,
                                        std::uint32_t produced) const {
  clear_completions(to, produced - completions_unread(from, produced) + 1);
  last_byte_of(from, produced).store(owner_for(from, produced) | CompletionEntry::resize_opcode);
  return produced + 1;
}

/// The consumer numbers its requests by the events that it has read, from 1.
Notify Model::armed_for(const RingView& cq, std::uint32_t events) const {
  const std::uint32_t arm = read_record(cq.record + offsetof(CqRecord, arm));
  if ((arm >> CqRecord::sequence_shift) % 4 != (events + 1) % 4) return Notify::none;
  if ((arm & CqRecord::arm_any) != 0) return Notify::any;
  return (arm & CqRecord::arm_solicited) != 0 ? Notify::solicited : Notify::none;
}

}  // namespace softhca::model::mlx4
