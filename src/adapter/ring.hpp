// A queue in a consumer's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "memory/key_table.hpp"
#include "memory/space.hpp"
#include "softhca/types.hpp"

namespace softhca::adapter {

/// In its owner's addresses.
struct Ring {
  std::uint64_t entries = 0;
  /// Where the consumer keeps its index; 0 if nowhere.
  std::uint64_t record = 0;
  std::uint32_t count = 0;
  std::uint8_t log_stride = 0;
  std::uint8_t record_size = 0;
  /// The model's own. The core only carries it to the view.
  std::uint8_t detail = 0;
  /// The record is a doorbell: unless the layout names it, it lies in the context's doorbell pages,
  /// and it is the adapter that clears it in RESET.
  bool record_is_doorbell = false;
  /// The adapter tells the consumer which entries it has finished with. Such an SRQ is finished
  /// with in order, so each of its QPs has a receive ring of one entry, for a copy.
  bool reports_progress = false;

  [[nodiscard]] memory::AddressRange entry_range() const {
    return {entries, entries + (std::uint64_t{count} << log_stride)};
  }
  [[nodiscard]] memory::AddressRange record_range() const {
    return {record, record == 0 ? 0 : record + record_size};
  }
};

enum class RingKind : std::uint8_t { send, receive, completion };

/// A QP's receiving side has this many words of notes, also for a shared ring; the others have one.
inline constexpr std::size_t receive_note_words = 10;

/// As this process reaches it. Its owner can change it at any moment.
struct RingView {
  std::byte* entries = nullptr;
  std::byte* record = nullptr;
  std::uint32_t count = 0;
  std::uint8_t log_stride = 0;
  std::uint8_t detail = 0;
  /// What the codec remembers between calls, for rings in which an index alone finds no entry.
  /// It starts as zero, and only the holder of the ring's lock has it.
  std::uint64_t* notes = nullptr;
  /// Of a QP's own receives: how many are known to be posted, from the one that is fetched on.
  std::uint32_t posted = 0;

  explicit operator bool() const { return entries != nullptr; }
  /// For rings whose count is a power of two.
  [[nodiscard]] std::byte* entry(std::uint32_t index) const {
    return entries + (std::size_t{index & (count - 1)} << log_stride);
  }
};

/// Empty if there is no such ring, or it cannot be mapped.
inline RingView view_of(const Ring& ring, memory::Space* space) {
  if (space == nullptr || ring.count == 0) return {};
  std::byte* record = ring.record == 0 ? nullptr : space->queue(ring.record);
  if (ring.record != 0 && record == nullptr) return {};
  return {space->queue(ring.entries), record, ring.count, ring.log_stride, ring.detail};
}

/// Of a ring in this process.
inline RingView own_view(const Ring& ring) {
  return {pointer_to(ring.entries), pointer_to(ring.record), ring.count, ring.log_stride,
          ring.detail};
}

// Where a layout has a `region`, its entries are iovas of that region until they are `locate`d.

struct QpLayout {
  Ring send;
  Ring receive;
  QpCapacity granted;
  std::optional<Lkey> region;
  /// What its completions call it, where that is not its number.
  std::uint64_t completion_handle = 0;
};

struct SrqLayout {
  Ring ring;
  std::uint32_t requests = 0;
  std::uint32_t segments = 0;
  std::optional<Lkey> region;
};

struct CqLayout {
  static constexpr std::uint8_t arm_record_size = 8;

  Ring ring;
  std::uint32_t capacity = 0;
  std::optional<Lkey> region;
  /// Where the consumer asks for notification, if not in the ring's record.
  std::uint64_t arm_record = 0;
};

}  // namespace softhca::adapter
