// The queues and commands of Amazon's Elastic Fabric Adapter. All are little-endian.
#pragma once

#include <array>
#include <atomic>

#include "adapter/ring.hpp"
#include "base/bytes.hpp"

namespace softhca::model::efa {

using adapter::RingView;

// Commands. Debian's kernel headers lack some of their fields.

struct ContextResponse {
  static constexpr std::uint32_t answers_query_device = 1, answers_create_ah = 2;

  std::uint32_t unused = 0;
  std::uint32_t commands;
  std::uint16_t sub_cqs;
  std::uint16_t inline_bytes;
  std::uint32_t send_ring_bytes;
  std::uint16_t longest_batch;
  std::uint16_t least_send_requests;
};

struct DeviceResponse {
  static constexpr std::uint32_t reads = 1, rnr_retry = 2, notifications = 4, source_gids = 8,
                                 writes = 32;

  std::uint32_t unused = 0;
  std::uint32_t send_requests, receive_requests;
  std::uint16_t send_segments, receive_segments;
  std::uint32_t rdma_bytes;
  std::uint32_t capabilities;
};

/// Of a PD or an address handle.
struct NumberResponse {
  std::uint32_t unused = 0;
  std::uint32_t number;
};

struct CqCommand {
  static constexpr std::uint8_t with_source_gids = 2;

  std::uint32_t unused;
  std::uint32_t entry_size;
  std::uint16_t sub_cqs;
  std::uint8_t flags;
};

// In responses, a key is the offset at which the provider maps the device file.

struct CqResponse {
  std::uint64_t has_doorbell = 1;
  std::uint64_t ring_key, ring_size;
  std::uint32_t number = 0;
  std::uint32_t doorbell_offset = 0;
  std::uint64_t doorbell_key;
};

struct QpResponse {
  std::uint32_t unused = 0;
  std::uint32_t receive_doorbell_offset, send_doorbell_offset, send_ring_offset = 0;
  std::uint64_t receive_ring_key, receive_ring_size;
  std::uint64_t receive_doorbell_key, send_doorbell_key, send_ring_key;
  std::uint64_t sub_cqs = 0;
};

// Queues.

inline constexpr std::uint32_t max_send_segments = 2;
inline constexpr std::uint32_t max_receive_segments = 3;
inline constexpr std::uint32_t max_inline_bytes = 32;
inline constexpr std::uint32_t key_mask = 0xffffff;

enum class Operation : std::uint8_t { send, read, write };

constexpr Operation operation_of(Opcode opcode) {
  if (opcode == Opcode::write || opcode == Opcode::write_with_immediate) return Operation::write;
  return opcode == Opcode::read ? Operation::read : Operation::send;
}

/// A buffer of a send, or either end of a read or a write.
struct Buffer {
  std::uint32_t length;
  std::uint32_t key;
  std::uint64_t address;
};

/// Then the buffers or the inline data. A read or a write has the remote buffer first.
struct SendHeader {
  // In `control`, above the Operation.
  static constexpr std::uint8_t operation_mask = 0xf, has_immediate = 0x10, inlined = 0x20,
                                is_header = 0x80;
  static constexpr std::uint8_t whole_and_signaled = 0x1c;

  std::uint16_t id;
  std::uint8_t control;
  std::uint8_t place;
  std::uint16_t qp;
  /// Of the list of buffers, or of the inline data.
  std::uint16_t length;
  std::uint32_t immediate;
  std::uint16_t address_handle;
  std::uint16_t hints;
  std::uint32_t qkey;
  std::array<std::uint32_t, 3> reserved;
};
static_assert(sizeof(SendHeader) == 32);
inline constexpr std::uint8_t log_send_stride = 6;

/// A receive is one or more of these.
struct ReceiveDescriptor {
  static constexpr std::uint32_t first = 1U << 30, last = 1U << 31;

  std::uint64_t address;
  std::uint16_t id;
  std::uint16_t length;
  std::uint32_t key;
};
inline constexpr std::uint8_t log_receive_stride = 4;

/// The record of a receive ring, whose `detail` is the most descriptors in a receive. The doorbell
/// counts descriptors, so the adapter notes where the receive lies that it has read last.
struct ReceiveRecord {
  struct alignas(8) Bookmark {
    std::uint16_t receive, start, descriptors;
  };

  std::uint32_t doorbell;
  alignas(64) Bookmark bookmark;
};

/// A CQ's doorbell has the consumer's count in its low half.
struct CqDoorbell {
  static constexpr std::uint32_t armed = 1U << 31;
  /// Two bits count the events that the consumer has seen.
  static constexpr unsigned sequence_shift = 29;
};

/// Programs get it as `vendor_err`.
enum class Syndrome : std::uint8_t {
  success,
  flushed,
  internal_error,
  unsupported_operation,
  invalid_address_handle,
  invalid_lkey,
  bad_length,
  remote_bad_address,
  remote_abort,
  remote_bad_qp,
  remote_not_ready,
  remote_bad_length,
  remote_bad_status,
  unresponsive_remote,
  remote_unknown_peer,
  unreachable_remote,
};

/// Each status that the provider makes of a syndrome. The first row of a status is its usual one.
inline constexpr std::array<std::pair<Status, Syndrome>, 15> syndromes{{
    {Status::success, Syndrome::success},
    {Status::flushed, Syndrome::flushed},
    {Status::local_qp_operation_error, Syndrome::invalid_address_handle},
    {Status::local_qp_operation_error, Syndrome::unsupported_operation},
    {Status::local_qp_operation_error, Syndrome::internal_error},
    {Status::local_protection_error, Syndrome::invalid_lkey},
    {Status::local_length_error, Syndrome::bad_length},
    {Status::remote_access_error, Syndrome::remote_bad_address},
    {Status::no_remote_qp, Syndrome::remote_bad_qp},
    {Status::rnr_retries_exceeded, Syndrome::remote_not_ready},
    {Status::remote_invalid_request, Syndrome::remote_bad_length},
    {Status::bad_response, Syndrome::remote_bad_status},
    {Status::response_timeout, Syndrome::unresponsive_remote},
    {Status::response_timeout, Syndrome::unreachable_remote},
    {Status::remote_operation_error, Syndrome::remote_unknown_peer},
}};

/// The first word of a CQE, which hands it over.
struct CompletionHead {
  // In `flags`. The phase is 1 on the first lap.
  static constexpr std::uint8_t phase = 1, of_send = 2, of_receive = 4, has_immediate = 8;
  static constexpr unsigned operation_shift = 4;

  std::uint16_t id;
  Syndrome syndrome;
  std::uint8_t flags;
};

/// In a CQ of long entries, the top half of a write's length follows. Or an unknown sender's GID
/// does, if the ring's `detail` is set.
struct CompletionEntry {
  CompletionHead head;
  std::uint16_t qp;
  std::uint16_t length;
  std::uint16_t address_handle;
  std::uint16_t source_qp;
  std::uint32_t immediate;
};
static_assert(sizeof(CompletionEntry) == 16);

inline bool has_long_entries(const RingView& cq) {
  return (1U << cq.log_stride) > sizeof(CompletionEntry);
}
inline std::uint8_t phase_at(const RingView& cq, std::uint32_t index) {
  return (index & cq.count) == 0 ? CompletionHead::phase : 0;
}

inline std::atomic_ref<std::uint32_t> word_at(std::byte* place) {
  return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(place));
}
inline CompletionHead head_at(const RingView& cq, std::uint32_t index) {
  return std::bit_cast<CompletionHead>(word_at(cq.entry(index)).load(std::memory_order_acquire));
}
/// Every doorbell has a count of 16 bits.
inline std::uint16_t rung_count(const RingView& ring) {
  return static_cast<std::uint16_t>(word_at(ring.record).load(std::memory_order_acquire));
}

}  // namespace softhca::model::efa
