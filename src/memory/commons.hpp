// The part of a fabric's shared state that belongs to no adapter. All zero is empty.
#pragma once

#include <sys/uio.h>

#include <array>
#include <atomic>

#include "base/chance.hpp"
#include "base/process_table.hpp"
#include "memory/key_table.hpp"
#include "memory/lease.hpp"

namespace softhca::memory {

/// The buffers of one system call, which the kernel reads from here: a probe, a head and a tail.
using CallBuffers = std::array<iovec, 3>;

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

struct Commons {
  ProcessTable processes;
  LeaseTable leases;
  /// By object.
  std::array<TransferTable, ProcessTable::capacity> transfers;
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
