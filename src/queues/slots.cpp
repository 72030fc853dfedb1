#include "queues/slots.hpp"

#include <sys/mman.h>

#include "memory/coming_lines.hpp"

namespace softhca::queues {
namespace {

using adapter::CqRecord;
using memory::ReceiveSlots;

struct alignas(ReceiveSlots::slot_size) Slot {
  /// Its position plus one. Written last.
  std::atomic<std::uint32_t> turn;
  std::uint16_t length;
  std::uint8_t adapter;
  bool from_srq;
  /// The key's index, which stays the region's until the slots have been emptied.
  std::uint32_t region;
  adapter::Cqn cq;
  Qpn qp;
  /// How far the ring of bytes is in use, with this slot's.
  std::uint32_t bytes_end;
  std::uint64_t address;
  std::uint64_t completion_handle;
  transport::Cqe cqe;
  /// For a message that fits.
  std::array<std::byte, 48> bytes;
};
static_assert(sizeof(Slot) == ReceiveSlots::slot_size);

/// In the receiver's shared file.
struct SlotRing {
  std::array<Slot, ReceiveSlots::count> slots;
  std::array<std::byte, 512U << 10> bytes;

  Slot& at(std::uint32_t position) { return slots[position % slots.size()]; }
  static std::uint32_t room_for(std::uint32_t length) {
    return length <= sizeof(Slot::bytes) ? 0 : (length + 63) / 64 * 64;
  }
  std::byte* bytes_of(Slot& slot, std::uint32_t length, std::uint32_t end) {
    const std::size_t start = (end - room_for(length)) % bytes.size();
    return room_for(length) == 0 ? slot.bytes.data()
                                 : &bytes[std::min(start, bytes.size() - length)];
  }
};

/// A few messages are cheaper by system call than waking the fabric's owner is.
constexpr std::uint32_t sends_before_watch = 16;
constexpr unsigned quiet_looks_before_rest = 20;
constexpr std::uint8_t most_misses = 8;
/// A process that polls comes far sooner than this, unless it has lost its core.
constexpr Duration wait_for_receiver = std::chrono::microseconds(20);

ReceiveSlots& slots_of(const Environment& environment, ProcessId process) {
  return environment.fabric().state().commons.receive_slots[ProcessTable::slot_of(process)];
}

SlotRing* ring_of(memory::Space& space) {
  return reinterpret_cast<SlotRing*>(space.queue(space.slots().ring.load()));
}

bool reached(const ReceiveSlots& slots, std::uint32_t position) {
  return static_cast<std::int32_t>(slots.emptied.load(std::memory_order_acquire) - position) >= 0;
}

/// Holds the senders' lock.
class Filling {
 public:
  Filling(const Environment& environment, memory::Space& space, Duration patience)
      : locked_(space.slots().filling,
                {environment.site().locker.processes, environment.site().locker.self, patience}) {
    if (locked_.inherited()) [[unlikely]] {
      recover(environment, space);
    }
  }
  explicit operator bool() const { return static_cast<bool>(locked_); }

 private:
  /// The dead sender's step counts if it has set the slot's turn.
  [[gnu::cold, gnu::noinline]] static void recover(const Environment& environment,
                                                   memory::Space& space) {
    ReceiveSlots& slots = space.slots();
    const std::uint32_t position = slots.filled.load();
    SlotRing* ring = ring_of(space);
    if (ring != nullptr && slots.ring != 0 && ring->at(position).turn.load() == position + 1) {
      const Slot& slot = ring->at(position);
      const auto adapters = environment.fabric().adapters();
      QpRecord& qp = adapters[slot.adapter % adapters.size()].qp(raw(slot.qp));
      if (slots.hold_owed.load()) {
        qp.receiving.hold.store(adapter::Hold{.position = slot.cqe.index, .from_srq = slot.from_srq}
                                    .after_completion());
      }
      slots.bytes_filled = slot.bytes_end;
      slots.filled.store(position + 1);
    }
    slots.hold_owed.store(false);
  }

  Locked locked_;
};

/// Waits a moment for the receiver. Meanwhile it may be waiting for us.
template <class Done>
bool await_receiver(const Environment& environment, Done done) {
  const adapter::Site& site = environment.site();
  memory::Space& own = *site.spaces.find(site.locker.self);
  const Duration patience = std::min(wait_for_receiver, site.locker.patience);
  return wait_until({.patience = patience}, [&] { return own.place_waiting(), done(); });
}

bool has_room(ReceiveSlots& slots, SlotRing& ring, std::uint32_t bytes_end) {
  // One slot stays spare, so that the last one emptied can still be read.
  const auto fits = [&] {
    return slots.filled.load(std::memory_order_relaxed) - slots.known_emptied <
               ring.slots.size() - 1 &&
           bytes_end - slots.known_bytes_emptied <= ring.bytes.size();
  };
  if (fits()) [[likely]] {
    return true;
  }
  slots.known_emptied = slots.emptied.load(std::memory_order_acquire);
  slots.known_bytes_emptied = ring.at(slots.known_emptied - 1).bytes_end;
  return fits();
}

/// False unless the fabric's owner will look at what is put there.
bool is_watched(const Environment& environment, ReceiveSlots& slots, ProcessId receiver) {
  if (slots.watched.load(std::memory_order_relaxed)) [[likely]] {
    return true;
  }
  if (++slots.unwatched_sends < sends_before_watch) return false;
  slots.unwatched_sends = 0;
  environment.fabric().state().commons.slots_to_watch.add(ProcessTable::slot_of(receiver));
  environment.surroundings().wake_owner();
  slots.watched.store(true);
  return true;
}

/// Empties one process's slots, with their lock. The ring is as hostile as any other.
class Emptier {
 public:
  Emptier(const Environment& environment, ProcessId receiver, memory::Space& space)
      : environment_(environment), receiver_(receiver), space_(space), executor_(environment) {}

  /// False if its memory or its CQ is busy. `maybe_done`: a process has died while it was at it.
  bool empty(SlotRing& ring, std::uint32_t position, bool maybe_done) {
    Slot& slot = ring.at(position);
    const auto adapters = environment_.fabric().adapters();
    AdapterState& adapter = adapters[std::min<std::size_t>(slot.adapter, adapters.size() - 1)];
    CqRecord& cq = adapter.cq(slot.cq);
    transport::Cqe cqe = slot.cqe;
    if (cq.owner != receiver_ || raw(cqe.opcode) > raw(Opcode::flush)) return true;
    if (view_.cq.record != &cq) view_ = {&environment_, &adapter, nullptr, {}, {&cq}};
    if (maybe_done) [[unlikely]] {
      if (!view_.with_cq([] {})) return false;
      if (cq.last_slot == position + 1) return true;
    }
    const memory::Copied copied = place(ring, slot, adapter);
    if (copied == memory::Copied::busy) return false;
    cqe.status = copied == memory::Copied::yes ? Status::success : Status::local_protection_error;

    adapter::CqNews news{};
    const bool written = view_.with_cq([&] {
      cq.intent.before = cq.produced;
      cq.intent.slot.store(std::uint64_t{position + 1} | 1ULL << 32, std::memory_order_release);
      news =
          append_cqe(environment_.codec_of(adapter), adapter, cq, view_.cq.ring, cqe,
                     {.qp = slot.qp, .handle = slot.completion_handle, .from_srq = slot.from_srq});
      cq.last_slot = position + 1;
      cq.intent.slot.store(0, std::memory_order_release);
    });
    if (news != adapter::CqNews::none) environment_.announce(adapter, cq, news);
    if (written && !space_.is_own()) cq.takes_slots.store(false);
    return written;
  }

 private:
  memory::Copied place(SlotRing& ring, Slot& slot, AdapterState& adapter) {
    const memory::KeyEntry& region = adapter.keys[slot.region % memory::key_capacity];
    const std::uint32_t length = std::min<std::uint32_t>(slot.length, longest_slot_message);
    const std::uint64_t iova = slot.address - region.address + region.iova;
    memory::Extent target;
    if (region.owner != receiver_ || !region.covers(iova, length) ||
        !executor_.reach(adapter).locate(region, iova, length, target)) {
      return memory::Copied::bad_target;
    }
    const memory::Extent source =
        memory::extent_of(ring.bytes_of(slot, length, slot.bytes_end), length);
    // A program may be watching the last byte of its buffer.
    return memory::copy_at_once(payload_of(target), payload_of(source),
                                memory::Order::last_byte_last);
  }

  const Environment& environment_;
  ProcessId receiver_;
  memory::Space& space_;
  LeasedExecutor executor_;
  QueueView view_{};
};

}  // namespace

[[gnu::noinline, gnu::flatten]] bool put_in_slot(const QueueView& view,
                                                 const memory::Extent& target, ByteView header,
                                                 const memory::Payload& payload,
                                                 const transport::Cqe& cqe) {
  const Environment& environment = *view.environment;
  QpRecord& qp = *view.qp;
  const memory::KeyEntry& region = *target.region;
  const auto length = static_cast<std::uint32_t>(header.size() + payload.length);
  if (length > longest_slot_message || target.length < payload.length || region.owner != qp.owner ||
      region.way.load() != memory::Way::own_pointer || region.extent_count.load() != 0) {
    return false;
  }
  memory::Space& space = *target.space;
  ReceiveSlots& slots = space.slots();
  const Locker& locker = environment.site().locker;
  const Locked visit(view.cq.record->visitor, {locker.processes, locker.self, {}});
  if (!visit) return false;
  const Filling filling(environment, space, {});
  SlotRing* ring = ring_of(space);
  if (!filling || ring == nullptr || !view.cq.record->takes_slots.load() ||
      !is_watched(environment, slots, qp.owner)) {
    return false;
  }

  // A message's bytes do not wrap round.
  const std::uint32_t room = SlotRing::room_for(length);
  const auto to_end =
      static_cast<std::uint32_t>(ring->bytes.size() - slots.bytes_filled % ring->bytes.size());
  const std::uint32_t bytes_end = slots.bytes_filled + (room > to_end ? to_end : 0) + room;
  if (!has_room(slots, *ring, bytes_end) &&
      !await_receiver(environment, [&] { return has_room(slots, *ring, bytes_end); })) {
    return false;
  }
  const std::uint32_t position = slots.filled.load(std::memory_order_relaxed);
  Slot& slot = ring->at(position);
  std::byte* bytes = ring->bytes_of(slot, length, bytes_end);
  std::ranges::copy(header, bytes);
  const memory::Extent place = memory::extent_of(bytes + header.size(), payload.length);
  if (memory::copy(payload_of(place), payload) != memory::Copied::yes) return false;

  const adapter::Hold held = qp.receiving.hold.load(std::memory_order_relaxed);
  slot.length = static_cast<std::uint16_t>(length);
  slot.adapter = view.adapter->index;
  slot.from_srq = held.from_srq;
  slot.region = static_cast<std::uint32_t>(&region - view.adapter->keys.data());
  slot.cq = qp.receive_cq;
  slot.qp = Qpn{qp.identity.load(std::memory_order_relaxed)};
  slot.bytes_end = bytes_end;
  slot.address = target.address - header.size();
  slot.completion_handle = qp.completion_handle;
  slot.cqe = cqe;
  slot.cqe.index = held.position;
  if (!held.from_srq && view.ring) {
    environment.codec_of(*view.adapter).report_progress(view.ring, held.position + 1);
  }
  slots.hold_owed.store(true, std::memory_order_release);
  slot.turn.store(position + 1, std::memory_order_release);
  qp.receiving.hold.store(held.after_completion(), std::memory_order_release);
  slots.hold_owed.store(false, std::memory_order_release);
  slots.bytes_filled = bytes_end;
  slots.filled.store(position + 1, std::memory_order_release);
  // The receiver has read the coming slots, a lap ago. It watches only the next one.
  constexpr std::uint32_t lookahead = 4;
  const auto* coming = reinterpret_cast<const std::byte*>(&ring->at(position + lookahead));
  prefetch_to_write(coming);
  prefetch_to_write(coming + sizeof(Slot) / 2);
  const auto* next = reinterpret_cast<const std::byte*>(&ring->at(position + 1));
  memory::coming_lines = {
      next, next + sizeof(Slot) - 1,
      view.ring && !held.from_srq ? view.ring.entry(held.position + 1) : nullptr};
  return true;
}

bool recover_slots(const Environment& environment, ProcessId receiver) {
  if (receiver == ProcessId::none || !slots_of(environment, receiver).hold_owed.load()) return true;
  memory::Space* space = environment.site().spaces.find(receiver);
  return space != nullptr && Filling(environment, *space, environment.site().locker.patience);
}

[[gnu::noinline, gnu::flatten]] bool empty_slots(const Environment& environment,
                                                 ProcessId receiver) {
  __builtin_prefetch(memory::coming_lines.receive);
  memory::Space& space = *environment.site().spaces.find(receiver);
  ReceiveSlots& slots = space.slots();
  const Locked locked(slots.emptying, environment.site().locker);
  SlotRing* ring = ring_of(space);
  if (!locked || ring == nullptr) return false;
  if (locked.inherited()) slots.maybe_done = true;

  Emptier emptier(environment, receiver, space);
  const std::uint32_t first = slots.emptied.load(std::memory_order_relaxed);
  std::uint32_t position = first;
  for (; position - first < ring->slots.size() &&
         ring->at(position).turn.load(std::memory_order_acquire) == position + 1;
       slots.emptied.store(++position, std::memory_order_release)) {
    if (!emptier.empty(*ring, position, slots.maybe_done)) return false;
    slots.maybe_done = false;
  }
  // A program that watches its buffers between polls must not wait for the owner again and again.
  constexpr unsigned forgiven_after = 14;
  const std::uint8_t misses = slots.misses.load(std::memory_order_relaxed);
  if (!space.is_own() && position != first && misses < most_misses) slots.misses = misses + 1;
  if (space.is_own() && (first ^ position) >> forgiven_after != 0 && misses != 0)
    slots.misses = misses - 1;
  return true;
}

bool await_empty_slots(const Environment& environment, ProcessId receiver) {
  const ReceiveSlots& slots = slots_of(environment, receiver);
  const std::uint32_t filled = slots.filled.load();
  return await_receiver(environment, [&] { return reached(slots, filled); });
}

[[gnu::noinline]] void offer_slots(const Environment& environment, CqRecord& cq) {
  if (cq.takes_slots.load(std::memory_order_relaxed) || cq.timestamps || !cq.takes_receives.load())
    return;
  const adapter::Site& site = environment.site();
  memory::Space& own = *site.spaces.find(site.locker.self);
  ReceiveSlots& slots = own.slots();
  if (++cq.offers_passed >> slots.misses.load() == 0 || cq.armed != Notify::none) return;
  cq.offers_passed = 0;
  if (slots.ring.load() == 0) {
    const int saved = errno;
    auto ring = Mapping::at_own_offset(own.handles().shared_file.get(), sizeof(SlotRing));
    if (std::uint64_t none = 0;
        ring && ::syscall(SYS_madvise, ring->data(), ring->size(), MADV_DONTFORK) == 0 &&
        slots.ring.compare_exchange_strong(none, address_of(ring->data()))) {
      ring->release();
    }
    errno = saved;
  }
  const Locked locked(cq.lock, site.locker.self, Locked::IfFree{});
  if (locked && cq.armed == Notify::none && slots.ring.load() != 0) cq.takes_slots.store(true);
}

/// If either step fails, the owner's next look brings the event.
void withdraw_slots(const Environment& environment, const CqRecord& cq) {
  memory::Space& space = *environment.site().spaces.find(cq.owner);
  static_cast<void>(Filling(environment, space, wait_for_receiver));
  space.place_waiting();
}

Instant SlotWatch::step(const Environment& environment, Instant now) {
  const ProcessTable& processes = environment.fabric().processes();
  environment.fabric().state().commons.slots_to_watch.drain(
      [&](std::uint32_t slot) { watched_[processes.running_in(slot)].quiet_looks = 0; });
  if (watched_.empty()) return never;
  if (now < next_look_) return next_look_;
  std::erase_if(watched_, [&](auto& entry) {
    const ProcessId process = entry.first;
    Seen& seen = const_cast<Seen&>(entry.second);
    if (process == ProcessId::none || !processes.running(process)) return true;
    memory::Space& space = *environment.site().spaces.find(process);
    ReceiveSlots& slots = space.slots();
    if (!reached(slots, seen.filled)) space.place_waiting();
    if (std::exchange(seen.filled, slots.filled.load()) != seen.filled) {
      seen.quiet_looks = 0;
      return false;
    }
    const Filling filling(environment, space, {});
    if (!filling || ++seen.quiet_looks < quiet_looks_before_rest || !reached(slots, slots.filled)) {
      return false;
    }
    slots.watched.store(false);
    return true;
  });
  next_look_ = now + period;
  return next_look_;
}

}  // namespace softhca::queues
