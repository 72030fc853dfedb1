// The part of a fabric's shared state that belongs to no adapter. All zero is empty.
#pragma once

#include <sys/uio.h>

#include <array>
#include <atomic>

#include "base/chance.hpp"
#include "base/flag_set.hpp"
#include "base/process_table.hpp"
#include "base/shared_lock.hpp"
#include "memory/key_table.hpp"
#include "memory/lease.hpp"

namespace softhca::memory {

/// The buffers of one system call, which the kernel reads from here: a probe, a head and a tail.
using CallBuffers = std::array<iovec, 3>;
/// The same with many heads and tails, and a trailer; see copy_batch.hpp.
using BatchBuffers = std::array<iovec, 128>;

enum class Direction : std::uint8_t { read, write };

/// A copy or an atomic that is under way; see transfer.hpp.
struct alignas(128) TransferSlot {
  /// Its process, object and kind; 0 if the slot is free.
  std::atomic<std::uint64_t> holder;
  std::atomic<std::uint32_t> turn;
  /// Offsets in the object. `end` is 0 until they are known.
  std::atomic<std::uint64_t> begin, end;
  /// Of two that conflict, the lower goes first.
  std::atomic<std::uint64_t> ticket;
  CallBuffers buffers;
};

struct TransferTable {
  std::atomic<std::uint32_t> slots_used;
  /// There has been an atomic by system call. Until then, writes need not look at each other.
  std::atomic<bool> ordered;
  alignas(64) std::atomic<std::uint64_t> tickets;
  std::array<TransferSlot, 63> slots;
};

/// Short messages that wait for their receiver to put them in place; see queues/slots.hpp.
struct ReceiveSlots {
  static constexpr std::uint32_t count = 1024;
  /// A slot begins with a word that is its position plus one while it is filled.
  static constexpr std::size_t slot_size = 128;

  /// Of the slots, in the receiver's shared file; 0 if it has none yet.
  alignas(128) std::atomic<std::uint64_t> ring;
  /// The fabric's owner keeps looking at them. Otherwise they are all empty.
  std::atomic<bool> watched;
  /// How often, of late, the receiver has not come in time.
  std::atomic<std::uint8_t> misses;

  // The senders' part.
  alignas(128) SharedLock filling;
  std::atomic<std::uint32_t> filled;
  std::uint32_t bytes_filled, known_emptied, known_bytes_emptied, unwatched_sends;
  /// The QP of the slot that is being filled may still hold its receive.
  std::atomic<bool> hold_owed;

  // The receiver's part.
  alignas(128) SharedLock emptying;
  std::atomic<std::uint32_t> emptied;
  /// A process has died while it was emptying the next slot.
  bool maybe_done;
};

/// Where a process is offered a copy to or from its own memory; see copy_offer.hpp.
struct OfferBox {
  enum class State : std::uint8_t { idle, open, taken };

  /// Held by the sender, which makes the offer.
  alignas(128) SharedLock lock;
  /// Its process has found nothing to do, and has missed no offer since.
  std::atomic<bool> polling;
  /// The latest process that the kernel has not let it reach.
  std::atomic<ProcessId> unreachable;

  alignas(64) std::atomic<State> state;
  std::atomic<bool> unfinished;
  /// The next four are as this process sees them.
  ProcessId sender;
  Direction direction;
  int pid;
  std::uint64_t canary;
  iovec range;
  /// As in a Permit. The counter's place is given from the Commons.
  std::uint64_t counter;
  std::uint32_t value;
  std::uint32_t count;
  alignas(64) BatchBuffers buffers;
};

struct Commons {
  ProcessTable processes;
  LeaseTable leases;
  /// By object.
  std::array<TransferTable, ProcessTable::capacity> transfers;
  /// By process, for the first few of its leases.
  std::array<std::array<BatchBuffers, 4>, ProcessTable::capacity> batches;
  std::array<ReceiveSlots, ProcessTable::capacity> receive_slots;
  std::array<OfferBox, ProcessTable::capacity> offers;
  alignas(64) FlagSet<ProcessTable::capacity> slots_to_watch;
  /// The files that are open, each at its id modulo the capacity, and how many have been closed.
  std::array<std::atomic<FileId>, file_capacity> files;
  alignas(64) std::atomic<std::uint32_t> files_closed;
  // Only in a strict fabric.
  /// The bits in which a region's rkey differs from its lkey.
  std::uint32_t remote_key_mask;
  /// For the order in which the bytes of writes land.
  Chance placement;
};

}  // namespace softhca::memory
