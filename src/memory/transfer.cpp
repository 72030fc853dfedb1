#include "memory/transfer.hpp"

#include <span>

#include "memory/piece.hpp"

namespace softhca::memory {
namespace {

ProcessId process_in(std::uint64_t holder) { return ProcessId{static_cast<std::uint32_t>(holder)}; }
Transfer::Kind kind_in(std::uint64_t holder) {
  return static_cast<Transfer::Kind>(holder >> 32 & 3);
}
bool same_object(std::uint64_t holder, std::uint64_t other) { return holder >> 34 == other >> 34; }

std::span<TransferSlot> slots_in_use(TransferTable& table) {
  return std::span(table.slots)
      .first(std::min<std::size_t>(table.slots_used.load(), table.slots.size()));
}

}  // namespace

ObjectId shared_object(std::uint64_t device, std::uint64_t inode) {
  return ObjectId{static_cast<std::uint32_t>(Chance(device).about(inode).below(UINT32_MAX))};
}

Transfer::Transfer(const Piece& piece, std::size_t length, Kind kind) {
  if (piece.exposed) start(piece.space->home(), piece.object, piece.offset, length, kind);
}

[[gnu::cold, gnu::noinline]] TransferSlot* Transfer::find_slot(const Spaces& executor,
                                                               TransferTable& table,
                                                               std::uint64_t holder) {
  const bool found = wait_until(executor.locker(), [&] {
    for (std::uint32_t index = 0; index < table.slots.size(); ++index) {
      std::uint32_t used = table.slots_used.load();
      while (used <= index && !table.slots_used.compare_exchange_weak(used, index + 1)) {
      }
      TransferSlot& slot = table.slots[index];
      std::uint64_t former = slot.holder.load();
      if ((former == 0 || !executor.commons().processes.running(process_in(former))) &&
          slot.holder.compare_exchange_strong(former, holder)) {
        slot.ticket.store(0);
        preferred_slot = index;
        return true;
      }
    }
    return false;
  });
  return found ? &table.slots[preferred_slot] : nullptr;
}

/// A write that began before the table was ordered has ticket 0, and so goes first.
[[gnu::noinline]] bool Transfer::await_turn(const Spaces& executor, TransferTable& table,
                                            TransferSlot& slot) {
  if (!table.ordered.load()) table.ordered.store(true);
  const std::uint64_t ticket = ++table.tickets;
  slot.ticket.store(ticket, std::memory_order_release);
  const std::uint64_t own = slot.holder.load();
  const AddressRange bytes{slot.begin.load(), slot.end.load()};
  const auto goes_first = [&](const TransferSlot& other) {
    const std::uint64_t holder = other.holder.load();
    if (holder == 0 || !same_object(holder, own) || kind_in(holder) == Kind::read ||
        (kind_in(holder) != Kind::atomic && kind_in(own) != Kind::atomic)) {
      return false;
    }
    const std::uint64_t end = other.end.load();
    return bytes.overlaps({other.begin.load(), end}) && other.ticket.load() < ticket &&
           executor.commons().processes.running(process_in(holder));
  };
  return std::ranges::all_of(slots_in_use(table), [&](const TransferSlot& other) {
    return &other == &slot || wait_until(executor.locker(), [&] { return !goes_first(other); });
  });
}

/// A process inside a system call finishes it, whatever signals it gets. One that is seen stopped
/// is therefore outside, and its next call reads the buffers that are spoilt here.
void Transfer::cut_off(const Spaces& owner, ObjectId object, AddressRange offsets) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (TransferSlot& slot : slots_in_use(table_of(owner, object))) {
    const std::uint32_t turn = slot.turn.load();
    const std::uint64_t holder = slot.holder.load();
    const ProcessId process = process_in(holder);
    // One whose range is not known yet has still to look at the extents' version.
    const std::uint64_t end = slot.end.load();
    if (holder == 0 || !same_object(holder, holder_of(object, {}, {})) ||
        process == owner.locker().self || !offsets.overlaps({slot.begin.load(), end})) {
      continue;
    }
    const auto over = [&] {
      return slot.turn.load() != turn || !owner.commons().processes.running(process);
    };
    do {
      spoil(slot.buffers);
      for (BatchBuffers& batch : owner.commons().batches[ProcessTable::slot_of(process)]) {
        spoil(batch);
      }
    } while (!wait_until(owner.locker(), over) && !owner.directory().is_stopped(process));
  }
}

}  // namespace softhca::memory
