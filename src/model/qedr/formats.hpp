// The FastLinQ's chains, doorbells and completions. All fields are little endian.
#pragma once

#include <array>
#include <atomic>
#include <bit>

#include "adapter/ring.hpp"
#include "base/bytes.hpp"

namespace softhca::model::qedr {

static_assert(std::endian::native == std::endian::little);

using adapter::RingView;

/// A chain is whole pages of elements, and a request takes as many elements as it needs.
inline constexpr std::uint8_t log_element_size = 4;
inline constexpr std::uint32_t element_size = 1U << log_element_size;
inline constexpr std::uint32_t chain_page = 4096;

inline constexpr std::uint32_t max_segments = 4;
inline constexpr std::uint32_t max_inline_bytes = 256;
inline constexpr std::uint32_t max_send_elements = 2 + max_inline_bytes / element_size;
inline constexpr std::uint32_t max_requests = 0x7fff;

/// `steps` is less than a chain's length.
inline std::uint32_t step(const RingView& chain, std::uint32_t position, std::uint32_t steps) {
  position += steps;
  return position >= chain.count ? position - chain.count : position;
}

inline std::byte* element_at(const RingView& chain, std::uint32_t position) {
  return chain.entries + (std::size_t{position} << chain.log_stride);
}

/// Reads or writes a chain's elements in turn, around its end.
class Walker {
 public:
  Walker(const RingView& chain, std::uint32_t position) : chain_(chain), position_(position) {}

  [[nodiscard]] std::uint32_t position() const { return position_; }

  template <class Element>
  Element read() {
    static_assert(sizeof(Element) == element_size);
    return load<Element>(next());
  }
  template <class Element>
  void write(const Element& element) {
    static_assert(sizeof(Element) == element_size);
    store(next(), element);
  }

 private:
  std::byte* next() {
    std::byte* element = element_at(chain_, position_);
    position_ = step(chain_, position_, 1);
    return element;
  }

  const RingView& chain_;
  std::uint32_t position_;
};

// Send requests: a head, the elements of its type, then gather entries or inline data.

enum class RequestType : std::uint8_t {
  send,
  send_with_immediate,
  send_with_invalidate,
  write,
  write_with_immediate,
  read,
  compare_and_swap,
  fetch_and_add,
  local_invalidate,
};

/// By RequestType.
inline constexpr std::array request_opcodes{Opcode::send,
                                            Opcode::send_with_immediate,
                                            Opcode::send_with_invalidate,
                                            Opcode::write,
                                            Opcode::write_with_immediate,
                                            Opcode::read,
                                            Opcode::compare_and_swap,
                                            Opcode::fetch_and_add,
                                            Opcode::local_invalidate};

struct SendHead {
  static constexpr std::uint8_t signaled = 1, fence = 2, solicited = 8, inlined = 16;

  std::uint32_t immediate_or_key;
  std::uint32_t length;
  /// The key, for a local invalidate.
  std::uint32_t xrc_srq;
  RequestType type;
  std::uint8_t flags;
  /// In elements, of this request and of the one before it.
  std::uint8_t size, previous_size;
};

/// Every request but a local invalidate has it; a send leaves it zero.
struct RemoteElement {
  std::uint64_t address;
  std::uint32_t key;
  std::uint32_t reserved;
};

struct AtomicElement {
  std::uint64_t compare, swap_or_add;
};

/// QP1 has this and the destination's GID in place of a RemoteElement. That is this model's own
/// form: the real driver sends QP1's packets through the Ethernet side of the adapter.
struct DatagramElement {
  std::uint32_t qp, qkey, flow_label;
  std::uint8_t gid_index, hop_limit, traffic_class, service_level;
};

struct GatherElement {
  std::uint32_t length;
  std::uint32_t address_low, address_high;
  std::uint32_t key;
};

// Receives: scatter entries, after a head if the queue is shared.

struct ScatterElement {
  /// In a QP's own queue the first entry has the length of the list in these bits of its key.
  static constexpr unsigned count_shift = 26;
  static constexpr std::uint32_t count_mask = 7U << count_shift;

  std::uint64_t address;
  std::uint32_t length;
  std::uint32_t key;
};

struct SharedHead {
  std::uint64_t id;
  std::uint8_t segments;
  std::array<std::uint8_t, 7> reserved;
};

/// The `detail` of an SRQ's ring.
inline constexpr std::uint8_t shared_chain = 1;

/// Counts since creation.
struct SharedProducers {
  std::uint32_t elements, requests;
};

// Doorbells.

struct QueueDoorbell {
  std::uint16_t connection;
  std::uint16_t requests;
};

struct CqDoorbell {
  static constexpr std::uint8_t arm_solicited = 1U << 3, arm_any = 1U << 4;

  std::uint16_t connection;
  std::uint8_t arm_flags, parameters;
  std::uint32_t consumed;
};

template <class Word>
Word acquire(const std::byte* word) {
  return __atomic_load_n(reinterpret_cast<const Word*>(word), __ATOMIC_ACQUIRE);
}

/// Stores a word that hands over everything written before it.
template <class Word>
void publish(std::byte* word, Word value) {
  std::atomic_ref(*reinterpret_cast<Word*>(word)).store(value, std::memory_order_release);
}

/// How many requests a QP's doorbell announces beyond the first `done`.
inline std::uint32_t rung_beyond(const RingView& chain, std::uint32_t done) {
  const auto doorbell = std::bit_cast<QueueDoorbell>(acquire<std::uint32_t>(chain.record));
  return static_cast<std::uint16_t>(doorbell.requests - done);
}

// Completions.

enum class CompletionType : std::uint8_t { send, receive, shared_receive, xrc_receive };

/// The last word of an entry.
struct CompletionTail {
  static constexpr std::uint8_t toggle = 1, invalidated = 8, immediate = 16, written = 32;
  static constexpr unsigned type_shift = 1;

  /// How many of its own queue's receives are done, or an XRC SRQ's number.
  std::uint16_t receives_or_srq;
  std::uint8_t flags;
  std::uint8_t status;

  static constexpr std::uint8_t flags_of(CompletionType type) {
    return static_cast<std::uint8_t>(raw(type) << type_shift);
  }
  [[nodiscard]] CompletionType type() const {
    return static_cast<CompletionType>(flags >> type_shift & 3);
  }
};

struct CompletionEntry {
  /// How many sends are done, in 16 bits; or the id of a shared receive.
  std::uint64_t sends_or_id;
  /// Or the QP's number, if its creator gave none.
  std::uint64_t handle;
  std::uint32_t immediate_or_key;
  std::uint32_t length;
  /// Unused by the hardware. For QP1: the sender's service level in the top byte, and its QP.
  std::uint32_t sender;
  CompletionTail tail;
};
inline constexpr std::uint8_t log_completion_size = 5;
static_assert(sizeof(CompletionEntry) == 1U << log_completion_size);

/// By their codes.
inline constexpr std::array send_statuses{Status::success,
                                          Status::bad_response,
                                          Status::local_length_error,
                                          Status::local_qp_operation_error,
                                          Status::local_protection_error,
                                          Status::window_bind_error,
                                          Status::remote_invalid_request,
                                          Status::remote_access_error,
                                          Status::remote_operation_error,
                                          Status::rnr_retries_exceeded,
                                          Status::retries_exceeded,
                                          Status::flushed};
inline constexpr std::array receive_statuses{Status::success,
                                             Status::local_access_error,
                                             Status::local_length_error,
                                             Status::local_qp_operation_error,
                                             Status::local_protection_error,
                                             Status::window_bind_error,
                                             Status::remote_invalid_request,
                                             Status::flushed};

/// A place in a CQ, whose length does not divide 2^32. All zero is the first entry.
struct CqPlace {
  std::uint32_t index;
  /// The top bit is set on odd laps.
  std::uint32_t lap_and_position;

  static constexpr std::uint32_t odd_lap = 1U << 31;

  [[nodiscard]] std::uint32_t position() const { return lap_and_position & ~odd_lap; }
  [[nodiscard]] std::uint8_t toggle() const {
    return (lap_and_position & odd_lap) != 0 ? 0 : CompletionTail::toggle;
  }
  void advance(const RingView& cq) {
    ++index;
    ++lap_and_position;
    if (position() >= cq.count) lap_and_position = ~lap_and_position & odd_lap;
  }
  void go_back(const RingView& cq) {
    --index;
    if (position() == 0) lap_and_position ^= odd_lap | cq.count;
    --lap_and_position;
  }
  [[nodiscard]] std::byte* tail_in(const RingView& cq) const {
    return element_at(cq, position()) + offsetof(CompletionEntry, tail);
  }
  [[nodiscard]] bool written(const RingView& cq) const {
    const auto tail = std::bit_cast<CompletionTail>(acquire<std::uint32_t>(tail_in(cq)));
    return (tail.flags & CompletionTail::toggle) == toggle();
  }
};

}  // namespace softhca::model::qedr
