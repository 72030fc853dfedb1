// The ConnectX-7's queue entries and doorbells. All fields are big-endian.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "model/connectx/formats.hpp"

namespace softhca::model::mlx5 {

using namespace connectx;

/// A send ring is made of these blocks. A WQE takes whole ones, and wraps at the ring's end.
inline constexpr std::uint8_t log_block = 6;
inline constexpr std::uint32_t block = 1U << log_block;
inline constexpr std::uint32_t max_send_entry = 1024;
inline constexpr std::uint32_t max_receive_entry = 512;
inline constexpr std::uint32_t max_ring_entries = 32768;
inline constexpr std::uint32_t low_24_bits = 0xffffff;
/// The longest memcpy. Its executor does nothing else meanwhile.
inline constexpr std::uint32_t max_copy = 1U << 24;
/// The firmware's "dump and fill" key.
inline constexpr std::uint32_t null_lkey = 0x700;

/// Bits of a receive ring's `detail`.
namespace receives {
/// A QP's own entries start with a unit that holds a checksum.
inline constexpr std::uint8_t signed_entries = 1;
/// An SRQ's entries are taken in order, whatever their links say.
inline constexpr std::uint8_t cyclic = 2;
}  // namespace receives

/// A QP's doorbell record. Both words count in 16 bits.
struct QpDoorbells {
  Be32 receives;
  Be32 send_blocks;
};

// Send entries.

/// Changes a memory key. It stands for binds and invalidations too.
inline constexpr std::uint8_t umr_opcode = 0x25;

inline constexpr std::uint8_t no_code = 0xff;
/// The hardware's code for each Opcode, in that order.
inline constexpr std::array<std::uint8_t, raw(Opcode::copy) + 1> send_opcodes{
    0x08, 0x09, 0x0a, 0x0b,    0x10,    0x11, 0x12, umr_opcode, umr_opcode,
    0x01, 0x0e, 0x00, no_code, no_code, 0x14, 0x15, umr_opcode, 0x2f};

inline constexpr auto opcodes_by_code = [] {
  std::array<std::optional<Opcode>, 256> table{};
  for (std::size_t i = 0; i < send_opcodes.size(); ++i) {
    if (send_opcodes[i] != no_code) table[send_opcodes[i]] = static_cast<Opcode>(i);
  }
  return table;
}();

struct ControlSegment {
  static constexpr std::uint8_t solicited = 1U << 1;
  static constexpr std::uint8_t signaled = 1U << 3;
  /// Each kind of fence has a value in these bits.
  static constexpr std::uint8_t any_fence = 7U << 5;
  static constexpr std::uint8_t fence = 4U << 5;

  // Modifiers: of a masked atomic, by its size; and of the one kind of memcpy.
  static constexpr std::uint8_t four_bytes = 8, eight_bytes = 9, plain_copy = 1;

  std::uint8_t modifier;
  std::array<std::uint8_t, 2> index;
  std::uint8_t opcode;
  /// 24 bits, and the entry's size in units.
  Be32 qp_and_size;
  /// A checksum and a DC stream, in which UCX leaves junk.
  std::array<std::uint8_t, 3> unchecked;
  std::uint8_t flags;
  /// Or the key to invalidate, or that a UMR changes.
  Be32 immediate;
};

struct XrcSegment {
  Be32 srq;
  std::array<Be32, 3> reserved;
};

/// The first unit of an address vector, which is all of a compact one.
struct AddressSegment {
  static constexpr std::uint32_t extended = 1U << 31;

  /// A DC key, or a Q_Key in the top half. The driver puts QP1's P_Key into the bottom half.
  Be64 key;
  Be32 qp;
  /// Four bits each. On Ethernet the level is the top three of its four.
  std::uint8_t rate_and_level;
  std::uint8_t path_bits;
  /// On Ethernet, the UDP source port.
  Be16 lid;
};

/// The rest of an extended one.
struct RouteSegment {
  /// Only on InfiniBand: Ethernet always has a route.
  static constexpr std::uint32_t has_grh = 1U << 30;

  Be32 reserved;
  Mac mac;
  std::uint8_t traffic_class;
  std::uint8_t hop_limit;
  /// The source GID's index in bits 20 to 27, above the flow label.
  Be32 grh_index_flow;
  Gid gid;
};

/// The start of the frame may follow, from this unit's last two bytes on.
struct EthernetSegment {
  static constexpr std::uint8_t ip_checksum = 1U << 6;
  static constexpr std::uint8_t transport_checksum = 1U << 7;

  Be32 reserved_1;
  std::uint8_t checksums;
  std::uint8_t reserved_2;
  Be16 segment_size;
  Be32 reserved_3;
  Be16 header_size;
  std::array<std::uint8_t, 2> header;
};

/// A UMR has this, a KeyContext, and a list of DataSegments that is padded to whole blocks.
struct UmrSegment {
  static constexpr std::uint8_t list_is_inline = 1U << 7;
  /// libmlx5 sets it for a window, and not for an indirect key.
  static constexpr std::uint8_t has_list_offset = 1U << 4;
  // In `changes`. Only a window of type two belongs to a QP.
  static constexpr std::uint64_t changes_length = 1, changes_start = 1U << 6,
                                 changes_tag = 1U << 13, changes_qp = 1U << 14,
                                 changes_access = 0xfU << 18;

  std::uint8_t flags;
  std::array<std::uint8_t, 3> reserved_1;
  Be16 list_units;
  Be16 list_offset;
  Be64 changes;
  std::array<Be64, 4> reserved_2;
};

struct KeyContext {
  static constexpr std::uint8_t is_free = 1U << 6;
  static constexpr std::array<std::pair<std::uint8_t, Access>, 4> access_bits{
      {{1U << 3, Access::local_write},
       {1U << 4, Access::remote_read},
       {1U << 5, Access::remote_write},
       {1U << 6, Access::remote_atomic}}};

  std::uint8_t state;
  std::uint8_t reserved_1;
  std::uint8_t access;
  std::uint8_t reserved_2;
  /// 24 bits, and the key's new low byte.
  Be32 qp_and_tag;
  Be64 reserved_3;
  Be64 start;
  Be64 length;
  std::array<Be64, 4> reserved_4;
};

/// In the place of a list's first entry, it makes a pattern of the PatternSegments that follow.
struct RepeatSegment {
  /// Where a list has a key.
  static constexpr std::uint32_t marker = 0x400;

  Be32 round_length;
  Be32 operation;
  Be32 rounds;
  Be16 reserved;
  Be16 count;
};

struct PatternSegment {
  Be16 stride;
  Be16 length;
  Be32 lkey;
  Be64 address;
};

// Completions.

enum class CompletionOpcode : std::uint8_t {
  request = 0,
  /// 1 to 4 are the ReceiveOpcodes.
  send = 2,
  resize = 5,
  request_error = 13,
  receive_error = 14,
  invalid = 15,
};

constexpr CompletionOpcode code_of(ReceiveOpcode opcode) {
  return static_cast<CompletionOpcode>(raw(opcode) + 1);
}
constexpr ReceiveOpcode receive_opcode_in(CompletionOpcode code) {
  return static_cast<ReceiveOpcode>(raw(code) - 1);
}

/// It is the last 64 bytes of its place in the ring.
struct CompletionEntry {
  static constexpr std::uint8_t owner = 1;
  static constexpr std::uint32_t has_grh = 1U << 28;
  // Bits of `checks` and of `headers`.
  static constexpr std::uint8_t ip_checksum_right = 1U << 1, transport_checksum_right = 1U << 2;
  static constexpr std::uint8_t ipv6 = 1U << 2, ipv4 = 2U << 2, tcp = 1U << 4, udp = 2U << 4;

  std::array<std::uint8_t, 17> reserved_1;
  std::uint8_t path_bits;
  std::array<std::uint8_t, 4> reserved_2;
  Be16 lid;
  /// The GRH bit, 4 bits and 24. A RoCE datagram has its kind of packet in place of the level.
  Be32 grh_level_source;
  std::uint8_t checks;
  std::uint8_t headers;
  Be16 vlan;
  /// By which the consumer finds the QP, or an XRC target's SRQ.
  Be32 user_index;
  /// Or the invalidated key, or else the P_Key index.
  Be32 immediate;
  Be32 reserved_3;
  Be32 length;
  /// Or, after an error, the vendor's code and the syndrome in the last two bytes.
  Be64 timestamp;
  /// A request's opcode, and 24 bits.
  Be32 opcode_and_qp;
  Be16 index;
  std::uint8_t signature;
  /// Four bits of opcode at the top. The owner bit is set on odd laps.
  std::uint8_t opcode_and_owner;

  [[nodiscard]] CompletionOpcode opcode() const {
    return static_cast<CompletionOpcode>(opcode_and_owner >> 4);
  }
};

struct CqDoorbells {
  static constexpr std::uint32_t arm_solicited = 1U << 24;
  static constexpr unsigned sequence_shift = 28;
  /// No consumer sets this bit. Without it, the first request of all would write 0 over 0.
  static constexpr std::uint32_t never_armed = 1U << 31;

  Be32 consumed;
  /// With the consumer's index again, in the low 24 bits.
  Be32 arm;
};

// The device file. An offset is a command in bits 8 and up, and an index, in pages.

inline constexpr std::size_t clock_info_page = 7U << 8;
inline constexpr std::uint32_t device_memory_page = 8U << 8;
inline constexpr std::uint32_t device_memory_size = 128 * 1024;

// Offsets in a UAR page. All QPs share the send registers, and alternate between their halves.
inline constexpr std::size_t cq_doorbell = 0x20;
inline constexpr std::array<std::size_t, 4> send_doorbells{0x800, 0x900, 0xa00, 0xb00};

static_assert(sizeof(ControlSegment) == 16 && sizeof(XrcSegment) == 16);
static_assert(sizeof(AddressSegment) == 16 && sizeof(RouteSegment) == 32);
static_assert(sizeof(EthernetSegment) == 16 && sizeof(UmrSegment) == 48);
static_assert(sizeof(KeyContext) == 64 && sizeof(CompletionEntry) == 64);

}  // namespace softhca::model::mlx5
