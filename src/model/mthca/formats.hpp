// The mem-free InfiniHost's queue entries and doorbell records. All fields are big-endian.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <optional>

#include "adapter/ring.hpp"
#include "model/connectx/datagram.hpp"

namespace softhca::model::mthca {

using namespace connectx;
using adapter::RingView;

inline constexpr std::uint32_t least_stride = 64;
inline constexpr std::uint32_t largest_entry = 496;

/// One table holds the GIDs of both ports.
inline constexpr std::uint8_t gids_per_port = 32;

// Work queue entries.

/// Names an entry, and for a send says what it is. It lies in the entry before.
struct alignas(8) Link {
  static constexpr std::uint32_t opcode_mask = 0x1f;
  static constexpr std::uint32_t offset_mask = ~(least_stride - 1);
  static constexpr std::uint32_t size_mask = 0x3f;
  static constexpr std::uint32_t fence = 1U << 6;
  static constexpr std::uint32_t has_doorbell = 1U << 7;

  Be32 offset_and_opcode;
  /// The size is in units.
  Be32 fence_and_size;

  [[nodiscard]] std::uint32_t offset() const { return offset_and_opcode.get() & offset_mask; }
};

/// Every entry starts with this.
struct Header {
  static constexpr std::uint32_t solicited = 1U << 1;
  static constexpr std::uint32_t signaled = 1U << 3;

  Link next;
  Be32 flags;
  Be32 immediate;
};

inline constexpr std::uint32_t inline_header = sizeof(Be32);

struct SendOpcode {
  Opcode opcode;
  std::uint8_t code;
};

inline constexpr std::array<SendOpcode, 8> send_opcodes{{
    {Opcode::no_op, 0x00},
    {Opcode::write, 0x08},
    {Opcode::write_with_immediate, 0x09},
    {Opcode::send, 0x0a},
    {Opcode::send_with_immediate, 0x0b},
    {Opcode::read, 0x10},
    {Opcode::compare_and_swap, 0x11},
    {Opcode::fetch_and_add, 0x12},
}};

inline constexpr auto opcodes_by_code = [] {
  std::array<std::optional<Opcode>, Link::opcode_mask + 1> table{};
  for (const auto& [opcode, code] : send_opcodes) table[code] = opcode;
  return table;
}();

/// Empty where the adapter lacks the opcode.
inline constexpr auto codes_by_opcode = [] {
  std::array<std::optional<std::uint8_t>, 32> table{};
  for (const auto& [opcode, code] : send_opcodes) table[raw(opcode)] = code;
  return table;
}();

// Links and completions name an entry by its offset in the buffer. A QP's buffer starts with its
// receives, so its sends start at 0 or a power of two, whose bit width is their ring's `detail`.

inline std::uint32_t first_offset(const RingView& ring) { return (1U << ring.detail) >> 1; }
inline std::uint32_t offset_of(const RingView& ring, std::uint32_t index) {
  return first_offset(ring) + ((index & (ring.count - 1)) << ring.log_stride);
}
inline std::uint32_t slot_at(const RingView& ring, std::uint32_t offset) {
  return (offset - first_offset(ring)) >> ring.log_stride & (ring.count - 1);
}

inline std::atomic_ref<Link> link_in(std::byte* entry) {
  return std::atomic_ref(*reinterpret_cast<Link*>(entry));
}

// Completions.

inline constexpr std::uint8_t log_completion_stride = 5;

/// The last word of a completion, which hands it over.
struct alignas(4) CompletionTail {
  /// The consumer sets it again once it has read the entry.
  static constexpr std::uint8_t hardware_owns = 0x80;
  static constexpr std::uint8_t is_send = 0x80;
  /// Its lowest bit is set for a send.
  static constexpr std::uint8_t error_opcode = 0xfe;

  std::uint8_t opcode;
  std::uint8_t direction;
  /// Reserved in hardware. It shows that an entry was written even after it has been read.
  std::uint8_t lap;
  std::uint8_t owner;
};

struct CompletionEntry {
  static constexpr std::uint16_t has_grh = 0x80;

  Be32 qp;
  Be32 reserved;
  Be32 source;
  /// The top 4 bits, bit 7, and the low 7 bits.
  Be16 level_grh_path_bits;
  Be16 lid;
  /// Or the P_Key index in the top half; or after an error, the syndrome in the top byte.
  Be32 immediate;
  Be32 length;
  Be32 offset;
  CompletionTail tail;
};

inline std::atomic_ref<CompletionTail> tail_of(const RingView& ring, std::uint32_t index) {
  return std::atomic_ref(
      *reinterpret_cast<CompletionTail*>(ring.entry(index) + offsetof(CompletionEntry, tail)));
}

/// A receive's completion has the opcode of the message's packet.
enum class ReceiveOpcode : std::uint8_t {
  send = 0x04,
  send_with_immediate = 0x05,
  write_with_immediate = 0x0b
};

// Doorbell records. The first word counts: a CQ's entries read, or a work queue's entries posted.

inline constexpr std::uint32_t record_size = 8;
inline constexpr std::uint32_t record_page_size = 4096;
/// A context's records together.
inline constexpr std::uint32_t record_table_size = 1U << 18;
/// A send queue counts as a receive queue does.
inline constexpr std::uint32_t posted_mask = receive_count_mask;

/// The second word of a CQ's other record.
struct ArmRequest {
  static constexpr std::size_t offset = 4;
  static constexpr std::uint32_t solicited = 1;
  static constexpr std::uint32_t any = 2;
  static constexpr unsigned sequence_shift = 3;
};

// Offsets in the doorbell page.
inline constexpr std::size_t send_doorbell = 0x10;
inline constexpr std::size_t cq_doorbell = 0x20;

static_assert(sizeof(Header) == unit);
static_assert(sizeof(CompletionEntry) == 1U << log_completion_stride);

}  // namespace softhca::model::mthca
