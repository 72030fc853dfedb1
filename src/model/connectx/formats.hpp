// What the queues of all ConnectX generations have in common, much of it with the InfiniHost before
// them. All fields are big-endian.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "base/big_endian.hpp"
#include "softhca/types.hpp"

namespace softhca::model::connectx {

/// Entries are made of these units.
inline constexpr std::uint32_t unit = 16;
inline constexpr std::uint32_t cache_line = 64;

constexpr std::size_t in_whole_units(std::size_t size) { return (size + unit - 1) / unit * unit; }
/// Of the smallest power of two that holds `size`.
constexpr std::uint8_t log_of(std::uint32_t size) {
  return static_cast<std::uint8_t>(std::bit_width(size - 1));
}

constexpr std::uint32_t bit_if(bool condition, std::uint32_t bit) { return condition ? bit : 0; }

/// Ends a receive's scatter list early.
inline constexpr std::uint32_t invalid_lkey = 0x100;
/// A receive queue's record counts its receives in 16 bits.
inline constexpr std::uint32_t receive_count_mask = 0xffff;

struct RemoteSegment {
  Be64 address;
  Be32 rkey;
  Be32 reserved;
};

struct AtomicSegment {
  Be64 swap_or_add;
  Be64 compare;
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

/// In the order of their codes in a CQE.
enum class ReceiveOpcode : std::uint8_t {
  write_with_immediate,
  send,
  send_with_immediate,
  send_with_invalidate
};

constexpr ReceiveOpcode receive_opcode(Opcode sent) {
  switch (sent) {
    case Opcode::write_with_immediate: return ReceiveOpcode::write_with_immediate;
    case Opcode::send_with_immediate: return ReceiveOpcode::send_with_immediate;
    case Opcode::send_with_invalidate: return ReceiveOpcode::send_with_invalidate;
    default: return ReceiveOpcode::send;
  }
}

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

static_assert(sizeof(RemoteSegment) == 16 && sizeof(AtomicSegment) == 16);
static_assert(sizeof(DataSegment) == 16 && sizeof(SrqLink) == 16);

/// A word that its owner may be writing.
inline std::uint32_t read_word(const std::byte* word) {
  return to_big_endian(
      __atomic_load_n(reinterpret_cast<const std::uint32_t*>(word), __ATOMIC_ACQUIRE));
}

/// Stores a word that hands over everything written before it.
inline void publish(std::byte* word, std::uint32_t value) {
  std::atomic_ref(*reinterpret_cast<std::uint32_t*>(word))
      .store(to_big_endian(value), std::memory_order_release);
}

}  // namespace softhca::model::connectx
