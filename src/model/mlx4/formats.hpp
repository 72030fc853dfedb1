// The ConnectX's queue entries and doorbells. All fields are big-endian.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>

#include "base/big_endian.hpp"
#include "softhca/types.hpp"

namespace softhca::model::mlx4 {

/// Entries are made of these units.
inline constexpr std::uint32_t unit = 16;
inline constexpr std::uint32_t cache_line = 64;
inline constexpr std::uint8_t min_log_send_stride = 6;
inline constexpr std::uint8_t max_log_send_stride = 10;
inline constexpr std::uint32_t max_ring_entries = 16384;

constexpr std::size_t in_whole_units(std::size_t size) { return (size + unit - 1) / unit * unit; }
/// Of the smallest power of two that holds `size`.
constexpr std::uint8_t log_of(std::uint32_t size) {
  return static_cast<std::uint8_t>(std::bit_width(size - 1));
}

/// Ends a receive's scatter list early.
inline constexpr std::uint32_t invalid_lkey = 0x100;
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

struct RemoteSegment {
  Be64 address;
  Be32 rkey;
  Be32 reserved;
};

struct AtomicSegment {
  Be64 swap_or_add;
  Be64 compare;
};

struct DatagramSegment {
  static constexpr std::uint8_t has_grh = 0x80;
  static constexpr std::uint8_t static_rate_offset = 5;

  /// The port is in bits 24 and 25.
  Be32 port_and_domain;
  std::uint8_t reserved_1;
  std::uint8_t grh_and_path_bits;
  Be16 lid;
  std::uint8_t reserved_2;
  std::uint8_t gid_index;
  std::uint8_t static_rate;
  std::uint8_t hop_limit;
  /// 4, 8 and 20 bits; on Ethernet the level has the top 3.
  Be32 level_class_flow;
  Gid gid;
  Be32 qp;
  Be32 qkey;
  Be16 vlan;
  Mac mac;
};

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

struct DataSegment {
  /// Set in `length`: that many bytes follow it instead of a key and an address.
  static constexpr std::uint32_t inlined = 1U << 31;

  Be32 length;
  Be32 lkey;
  Be64 address;
};

// Shared receive entries start with this.
struct SrqLink {
  Be16 reserved_1;
  Be16 next;
  std::array<Be32, 3> reserved_2;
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

enum class ReceiveOpcode : std::uint8_t {
  write_with_immediate,
  send,
  send_with_immediate,
  send_with_invalidate
};

struct Syndrome {
  Status status;
  std::uint8_t code;
  std::uint8_t vendor_error;
};

inline constexpr std::array<Syndrome, 12> syndromes{{
    {Status::local_length_error, 0x01, 0x69},
    {Status::local_qp_operation_error, 0x02, 0x6f},
    {Status::local_protection_error, 0x04, 0x52},
    {Status::flushed, 0x05, 0xf9},
    {Status::window_bind_error, 0x06, 0x78},
    {Status::bad_response, 0x10, 0x85},
    {Status::local_access_error, 0x11, 0x93},
    {Status::remote_invalid_request, 0x12, 0x8a},
    {Status::remote_access_error, 0x13, 0x88},
    {Status::remote_operation_error, 0x14, 0x89},
    {Status::retries_exceeded, 0x15, 0x81},
    {Status::rnr_retries_exceeded, 0x16, 0x87},
}};

/// A CQ's doorbell record.
struct CqRecord {
  static constexpr std::uint32_t index_mask = 0xffffff;
  static constexpr std::uint32_t arm_solicited = 1U << 24;
  static constexpr std::uint32_t arm_any = 2U << 24;
  static constexpr unsigned sequence_shift = 28;

  Be32 consumed;
  Be32 arm;
};

/// A receive queue's record counts its receives in 16 bits.
inline constexpr std::uint32_t receive_count_mask = 0xffff;

// Offsets in the doorbell page.
inline constexpr std::size_t send_doorbell = 0x14;
inline constexpr std::size_t cq_doorbell = 0x20;

static_assert(sizeof(ControlSegment) == 16 && sizeof(RemoteSegment) == 16);
static_assert(sizeof(AtomicSegment) == 16 && sizeof(DatagramSegment) == 48);
static_assert(sizeof(BindSegment) == 32 && sizeof(InvalidateSegment) == 32);
static_assert(sizeof(DataSegment) == 16 && sizeof(SrqLink) == 16 && sizeof(CompletionEntry) == 32);

/// A word that its owner may be writing.
inline std::uint32_t read_word(const std::byte* word) {
  return to_big_endian(
      __atomic_load_n(reinterpret_cast<const std::uint32_t*>(word), __ATOMIC_ACQUIRE));
}

}  // namespace softhca::model::mlx4
