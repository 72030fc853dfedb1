// A queue in a consumer's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "memory/key_table.hpp"
#include "memory/space.hpp"
#include "softhca/types.hpp"

namespace softhca::adapter {

/// The parts of a ring that lie on pages which their owner does not share; see unshared_rings.hpp.
struct Unshared {
  bool entries : 1;
  bool record : 1;
};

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
  Unshared unshared{};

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
  /// Of a send queue: its QP's port is Ethernet.
  bool ethernet = false;
  /// What the codec remembers between calls, for rings in which an index alone finds no entry.
  /// It starts as zero, and only the holder of the ring's lock has it.
  std::uint64_t* notes = nullptr;
  /// Of a QP's own receives: how many are known to be posted, from the one that is fetched on.
  std::uint32_t posted = 0;
  /// Where in another process those parts lie of which this view has only a copy; 0 for the others.
  struct {
    memory::Space* owner;
    std::uint64_t entries, record;
    std::uint8_t record_size;
  } unshared{};

  explicit operator bool() const { return entries != nullptr; }
  /// For rings whose count is a power of two.
  [[nodiscard]] std::byte* entry(std::uint32_t index) const {
    return entries + (std::size_t{index & (count - 1)} << log_stride);
  }
};

/// Empty if there is no such ring, or it cannot be mapped.
inline RingView view_of(const Ring& ring, memory::Space* space) {
  if (space == nullptr || ring.count == 0) return {};
  RingView view{nullptr, nullptr, ring.count, ring.log_stride, ring.detail};
  std::uint64_t entries = ring.entries;
  std::uint64_t record = ring.record;
  if ((ring.unshared.entries || ring.unshared.record) && !space->is_own()) [[unlikely]] {
    // A process that has no descriptor to spare leaves it to the fabric's owner.
    if (!space->handles().memory_file) return {};
    view.unshared = {.owner = space, .record_size = ring.record_size};
    if (ring.unshared.entries) entries = memory::place_of_copy(view.unshared.entries = entries);
    if (ring.unshared.record && record != 0) {
      record = memory::place_of_copy(view.unshared.record = record);
    }
  }
  if (record != 0) {
    view.record = space->queue(record);
    if (view.record == nullptr) return {};
  }
  view.entries = space->queue(entries);
  return view;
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
  /// Of a DC target.
  std::uint64_t access_key = 0;
};

struct SrqLayout {
  Ring ring;
  std::uint32_t requests = 0;
  std::uint32_t segments = 0;
  std::optional<Lkey> region;
  /// What the completions of an XRC SRQ call it, where that is not its number.
  std::uint32_t completion_handle = 0;
  /// Of the `requests`: those that its provider does not let a program have.
  std::uint32_t spare = 0;
};

struct CqLayout {
  static constexpr std::uint8_t arm_record_size = 8;

  Ring ring;
  std::uint32_t capacity = 0;
  std::optional<Lkey> region;
  /// Where the consumer asks for notification, if not in the ring's record.
  std::uint64_t arm_record = 0;
  /// The adapter does not need the consumer's index. So an overrun can be told only for a consumer
  /// that polls through the provider, and only between its polls.
  bool index_may_lag = false;
};

}  // namespace softhca::adapter
