// The queues of Linux's rxe driver, in host order. The kernel's own header cannot be used: its
// flexible arrays make the entries longer in C++ than they are in C.
#pragma once

#include <rdma/ib_user_verbs.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "adapter/ring.hpp"
#include "base/bytes.hpp"

namespace softhca::model::rxe {

using adapter::RingView;

/// A ring's record, which its entries follow. Both indices are masked, so one entry stays free.
struct QueueHeader {
  std::uint32_t log_stride;
  std::uint32_t index_mask;
  alignas(128) std::uint32_t producer;
  alignas(128) std::uint32_t consumer;
};
static_assert(sizeof(QueueHeader) == 384);

class Queue {
 public:
  explicit Queue(const RingView& ring) : ring_(ring), mask_(ring.count - 1) {}

  /// Empty, with both sides at `index`.
  void start_at(std::uint32_t index) const {
    store(ring_.record, std::array<std::uint32_t, 2>{ring_.log_stride, mask_});
    set_consumer(index);
    set_producer(index);
  }

  [[nodiscard]] std::uint32_t producer() const { return get(offsetof(QueueHeader, producer)); }
  [[nodiscard]] std::uint32_t consumer() const { return get(offsetof(QueueHeader, consumer)); }
  void set_producer(std::uint32_t index) const { set(offsetof(QueueHeader, producer), index); }
  void set_consumer(std::uint32_t index) const { set(offsetof(QueueHeader, consumer), index); }

  [[nodiscard]] std::uint32_t produced_from(std::uint32_t index) const {
    return (producer() - index) & mask_;
  }
  [[nodiscard]] std::uint32_t unconsumed_before(std::uint32_t index) const {
    return (index - consumer()) & mask_;
  }
  [[nodiscard]] bool full() const { return produced_from(consumer()) == mask_; }

 private:
  [[nodiscard]] std::atomic_ref<std::uint32_t> word(std::size_t offset) const {
    return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(ring_.record + offset));
  }
  [[nodiscard]] std::uint32_t get(std::size_t offset) const {
    return word(offset).load(std::memory_order_acquire);
  }
  void set(std::size_t offset, std::uint32_t index) const {
    word(offset).store(index & mask_, std::memory_order_release);
  }

  const RingView& ring_;
  std::uint32_t mask_;
};

/// Tells the provider which part of the device file to map.
struct MapInfo {
  std::uint64_t offset;
  std::uint32_t size;
  std::uint32_t unused;
};

struct DataSegment {
  std::uint64_t address;
  std::uint32_t length;
  std::uint32_t lkey;
};

/// Describes the segments, or the inline bytes, that follow it.
struct DataHeader {
  std::uint32_t length;
  std::array<std::uint32_t, 2> unused;
  std::uint32_t segments;
  std::array<std::uint32_t, 2> also_unused;
};

struct ReceiveEntry {
  std::uint64_t id;
  std::uint64_t unused;
  DataHeader data;
};
static_assert(sizeof(ReceiveEntry) == 40);

/// A send entry starts with this, and the opcode's operands follow.
struct SendHeader {
  static constexpr std::uint32_t fence = 1, signaled = 2, solicited = 4, inlined = 8;
  /// Of the `DataHeader`, and of what it describes.
  static constexpr std::uint32_t data_offset = 184, entry_size = 208;

  std::uint64_t id;
  std::uint32_t unused;
  std::uint32_t opcode;
  std::uint32_t flags;
  /// An immediate in network order, or a key to invalidate in host order.
  std::uint32_t immediate;
};
static_assert(sizeof(SendHeader) == 24 &&
              SendHeader::data_offset + sizeof(DataHeader) == SendHeader::entry_size);

struct RemoteOperands {
  std::uint64_t address;
  std::uint32_t rkey;
};

struct AtomicOperands {
  std::uint64_t address;
  std::uint64_t compare_or_add;
  std::uint64_t swap;
  std::uint32_t rkey;
};

/// The length is the `DataHeader`'s.
struct FlushOperands {
  static constexpr std::uint8_t global = 1, persistent = 2;
  static constexpr std::uint8_t range = 0, whole_region = 1;

  std::uint64_t address;
  std::uint32_t unused;
  std::uint32_t rkey;
  std::uint8_t placement;
  std::uint8_t level;
};

struct BindOperands {
  std::uint64_t address;
  std::uint64_t length;
  std::uint32_t region;
  std::uint32_t window;
  /// Only its tag counts.
  std::uint32_t new_key;
  std::uint32_t access;
};

struct DatagramOperands {
  std::uint32_t qp;
  std::uint32_t qkey;
  std::uint32_t unused;
  /// 0: the rest is the address.
  std::uint32_t address_number;
  std::array<std::uint32_t, 4> also_unused;
  PortNumber port;
  std::array<std::uint8_t, 7> link_address;
  Gid gid;
  std::uint32_t flow_label;
  std::uint8_t gid_index;
  std::uint8_t hop_limit;
  std::uint8_t traffic_class;
};
static_assert(offsetof(DatagramOperands, gid) == 40 && offsetof(DatagramOperands, gid_index) == 60);

/// By ibv_wr_opcode. No request can be a no-op, so that stands for an unknown code.
inline constexpr std::array opcodes_by_code{Opcode::write,         Opcode::write_with_immediate,
                                            Opcode::send,          Opcode::send_with_immediate,
                                            Opcode::read,          Opcode::compare_and_swap,
                                            Opcode::fetch_and_add, Opcode::local_invalidate,
                                            Opcode::bind_window,   Opcode::send_with_invalidate,
                                            Opcode::no_op,         Opcode::no_op,
                                            Opcode::no_op,         Opcode::no_op,
                                            Opcode::flush,         Opcode::atomic_write};

constexpr bool has_immediate(Opcode opcode) {
  return opcode == Opcode::send_with_immediate || opcode == Opcode::write_with_immediate;
}

/// The provider copies it into an ibv_wc. The last byte, padding there, holds the `Opcode`.
using CompletionEntry = ib_uverbs_wc;
static_assert(sizeof(CompletionEntry) == 48);

/// Of ibv_wc_opcode and ibv_wc_flags.
inline constexpr std::uint32_t completes_receive = 128, receives_write = 129;
inline constexpr std::uint32_t with_grh = 1, with_immediate = 2, with_invalidate = 8;

/// Entries keep their indices.
inline void move_entries(const adapter::RingView& from, const adapter::RingView& to,
                         std::uint32_t first, std::uint32_t count) {
  count = std::min(count, to.count - 1);
  Queue(to).start_at(first);
  for (std::uint32_t index = first; index != first + count; ++index) {
    std::memcpy(to.entry(index), from.entry(index), std::size_t{1} << to.log_stride);
  }
  Queue(to).set_producer(first + count);
}

}  // namespace softhca::model::rxe
