// The ConnectX-3's queue entries and doorbells. All fields are big-endian.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "model/connectx/datagram.hpp"
#include "model/connectx/formats.hpp"

namespace softhca::model::mlx4 {

using namespace connectx;

inline constexpr std::uint8_t min_log_send_stride = 6;
inline constexpr std::uint8_t max_log_send_stride = 10;
inline constexpr std::uint32_t max_ring_entries = 16384;

/// Marks an entry ahead of the producer, in the first word of each cache line but the first.
inline constexpr std::uint32_t stamp = 0xffffffff;

// Send entries.

/// The hardware's code for each Opcode, in that order.
inline constexpr std::array<std::uint8_t, raw(Opcode::no_op) + 1> send_opcodes{
    0x08, 0x09, 0x0a, 0x0b, 0x10, 0x11, 0x12, 0x1b, 0x18, 0x01, 0x0e, 0x00};

struct ControlSegment {
  static constexpr std::uint32_t owner = 1U << 31;
  static constexpr std::uint32_t opcode_mask = 0x1f;
  static constexpr std::uint8_t fence = 1U << 6;
  static constexpr std::uint8_t size_mask = 0x3f;
  static constexpr std::uint32_t solicited = 1U << 1;
  static constexpr std::uint32_t signaled = 3U << 2;
  static constexpr std::uint32_t ip_checksum = 1U << 4;
  static constexpr std::uint32_t transport_checksum = 1U << 5;
  static constexpr std::uint32_t strong_order = 1U << 7;
  // Flags of a special QP, which has the destination LID in the top half of `immediate`.
  static constexpr std::uint32_t management_lane = 1U << 17;
  static constexpr std::uint32_t permissive_source = 1U << 16;
  static constexpr unsigned level_shift = 8;

  /// The owner bit is set on odd laps.
  Be32 owner_and_opcode;
  std::array<std::uint8_t, 3> reserved;
  /// The size is in units.
  std::uint8_t fence_and_size;
  /// The top 24 bits name an XRC SRQ.
  Be32 flags;
  Be32 immediate;
};

inline constexpr auto opcodes_by_code = [] {
  std::array<std::optional<Opcode>, ControlSegment::opcode_mask + 1> table{};
  for (std::size_t i = 0; i < send_opcodes.size(); ++i) {
    table[send_opcodes[i]] = static_cast<Opcode>(i);
  }
  return table;
}();

struct BindSegment {
  static constexpr std::uint32_t remote_read = 1U << 29;
  static constexpr std::uint32_t remote_write = 1U << 30;
  static constexpr std::uint32_t remote_atomic = 1U << 31;
  static constexpr std::uint32_t zero_based = 1U << 30;
  static constexpr std::uint32_t type_two = 1U << 31;

  Be32 access;
  Be32 flags;
  Be32 rkey;
  Be32 lkey;
  Be64 address;
  Be64 length;
};

struct InvalidateSegment {
  Be64 reserved_1;
  Be32 key;
  std::array<Be32, 5> reserved_2;
};

/// The header follows, padded with this to a whole number of units.
struct LargeSendSegment {
  Be16 segment_size;
  Be16 header_size;
};

// Completions.

inline constexpr std::uint8_t log_completion_stride = 6;

/// It is the second half of its 64 bytes.
struct CompletionEntry {
  static constexpr std::size_t offset = 32;
  static constexpr std::uint8_t owner = 0x80;
  static constexpr std::uint8_t is_send = 0x40;
  static constexpr std::uint8_t opcode_mask = 0x1f;
  static constexpr std::uint8_t error_opcode = 0x1e;
  static constexpr std::uint8_t resize_opcode = 0x16;
  static constexpr std::uint32_t has_grh = 1U << 31;
  // Bits of `checksum_status`.
  static constexpr std::uint32_t ipv4 = 1U << 22, ipv6 = 1U << 24, tcp = 1U << 26, udp = 1U << 27;
  static constexpr std::uint32_t ip_checksum_right = 1U << 28, transport_checksum_right = 1U << 2;

  Be32 qp;
  /// Or the invalidated key, or else the P_Key index.
  Be32 immediate;
  /// Bit 31, 7 bits and 24 bits; for XRC the SRQ stands for the source.
  Be32 grh_path_bits_source;
  /// Or the top 32 bits of a 48-bit timestamp.
  Be32 level_and_lid;
  Be32 checksum_status;
  Be32 length;
  Be16 index;
  std::uint8_t vendor_error;
  std::uint8_t syndrome;
  std::uint8_t reserved;
  std::array<std::uint8_t, 2> timestamp_low;
  /// The owner bit is set on odd laps.
  std::uint8_t owner_and_opcode;
};

/// A CQ's doorbell record.
struct CqRecord {
  static constexpr std::uint32_t index_mask = 0xffffff;
  static constexpr std::uint32_t arm_solicited = 1U << 24;
  static constexpr std::uint32_t arm_any = 2U << 24;
  static constexpr unsigned sequence_shift = 28;

  Be32 consumed;
  Be32 arm;
};

// Offsets in the doorbell page.
inline constexpr std::size_t send_doorbell = 0x14;
inline constexpr std::size_t cq_doorbell = 0x20;

static_assert(sizeof(ControlSegment) == 16);
static_assert(sizeof(BindSegment) == 32 && sizeof(InvalidateSegment) == 32);
static_assert(sizeof(CompletionEntry) == 32);

}  // namespace softhca::model::mlx4
