// What capture, faults and reports keep in a fabric's shared state. All zero is empty.
#pragma once

#include "fabric/faults/table.hpp"
#include "fabric/process_tally.hpp"

namespace softhca::fabric {

/// The packets for one QP, which keep their order among those that are due together.
struct Stream {
  enum class Way : std::uint8_t { local, departing, arriving };

  Way way;
  Qpn destination;

  auto operator<=>(const Stream&) const = default;
};

/// Something that an executor leaves for the fabric's owner, which has the timers and the file.
struct NoticeLabel {
  enum class Kind : std::uint8_t {
    /// For the capture file.
    record,
    /// Packets that are held up, inside the fabric and on their way to or from the network.
    request,
    answer,
    departure,
    arrival,
    /// A request has set off a fault of an object, port or device.
    strike,
    /// For a trace.
    struck_packet,
  };

  Kind kind;
  /// When it is due. For a record: when it was seen.
  Instant when;
  /// Of a packet that is held up.
  Stream stream;
  std::uint32_t size;
  /// The order of posting.
  std::uint64_t ticket;
};

/// Any process posts without waiting, and one that dies half way costs one slot.
class NoticeBox {
 public:
  /// The largest raw Ethernet frame, and what is said about it.
  static constexpr std::size_t max_size = 10'200;
  static constexpr std::uint32_t capacity = 4096;

  /// The parts go one after the other. False if there is no room.
  bool post(NoticeLabel label, std::initializer_list<ByteView> parts);
  /// Senders that can wait do so from here on, which leaves room for those that cannot.
  [[nodiscard]] bool crowded() const { return waiting_.load() >= capacity / 2; }
  /// Whether the owner must be woken, since nobody has done so after it last looked.
  bool needs_waking() { return !announced_.exchange(true); }

  /// For the owner: calls `visit(label, bytes)` for each notice, in no particular order.
  /// Returns a ticket. A notice beyond it may have overtaken another, and its poster wakes the
  /// owner.
  template <class Visitor>
  std::uint64_t take_all(Visitor visit) {
    announced_.store(false);
    const std::uint64_t complete_until = tickets_.load();
    filled_.drain([&](std::uint32_t index) {
      Slot& slot = slots_[index];
      const NoticeLabel label = slot.label;
      visit(label, ByteView(slot.bytes).first(std::min<std::size_t>(label.size, max_size)));
      --waiting_;
      slot.taken.store(false);
    });
    return complete_until;
  }

 private:
  struct Slot {
    std::atomic<bool> taken;
    NoticeLabel label;
    std::array<std::byte, max_size> bytes;
  };

  std::atomic<std::uint64_t> tickets_;
  std::atomic<std::uint32_t> waiting_;
  std::atomic<bool> announced_;
  FlagSet<capacity> filled_;
  std::array<Slot, capacity> slots_;
};

struct TapState {
  /// The owner keeps at most this many packets. Senders wait from half of that on.
  static constexpr std::uint32_t max_held = 32'768;

  /// Whether a sender that can wait should.
  [[nodiscard]] bool crowded() const { return notices.crowded() || held.load() >= max_held / 2; }

  /// When the last held answer of a stream is due, or zero. Streams may share one.
  std::atomic<Instant>& last_answer_of(Stream stream) {
    return last_answers[raw(stream.way)][raw(stream.destination) % last_answers[0].size()];
  }
  /// A request may be a reply, which must not complete before what that answer acknowledges.
  void keep_behind_answers(Stream stream, Fate& fate, Instant now) {
    const Instant due = last_answer_of(stream).load();
    if (due == Instant{}) return;
    fate.behind_answer = true;
    fate.hold = std::max(fate.hold, due - now);
  }

  ProcessTally& tally_of(ProcessId process) { return tallies[ProcessTable::slot_of(process)]; }

  NoticeBox notices;
  std::array<std::array<std::atomic<Instant>, 4093>, 3> last_answers;
  std::atomic<std::uint32_t> held;
  /// Packets that the capture lacks, because the box was full.
  std::atomic<std::uint64_t> unrecorded;
  FaultTable faults;
  std::array<ProcessTally, ProcessTable::capacity> tallies;
};

inline TapState& tap_state_of(const adapter::SharedFabric& fabric) {
  static_assert(sizeof(TapState) <= sizeof(adapter::FabricState::tap_state));
  return *reinterpret_cast<TapState*>(fabric.state().tap_state.data());
}

}  // namespace softhca::fabric
