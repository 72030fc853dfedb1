// One process's memory, as reached from this process.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <forward_list>
#include <mutex>
#include <span>

#include "base/bytes.hpp"
#include "base/system.hpp"
#include "memory/commons.hpp"

namespace softhca::memory {

class Spaces;

/// A process's shared file is this large and sparse: a shared page lies at offset = address.
inline constexpr std::uint64_t shared_file_size = 1ULL << 48;
/// Where in that file others keep their copy of a ring that is not shared.
constexpr std::uint64_t place_of_copy(std::uint64_t address) {
  return address ^ shared_file_size / 2;
}

/// What a process hands over so that others can reach it.
struct SpaceHandles {
  UniqueFd shared_file;
  /// Its /proc/self/mem, which dies with the address space.
  UniqueFd memory_file;
  int pid = 0;
  /// A page at a random address that only this address space has; 0 if there is none.
  std::uint64_t canary = 0;
};

enum class Reached : std::uint8_t { yes, fault, process_gone, busy };

/// Bytes of this process. The last `tail` of them are moved after the rest.
struct LocalBytes {
  std::byte* data;
  std::size_t size;
  std::size_t tail = 0;
  /// The other side is not pinned, so its present protection counts.
  bool unpinned = false;
};

/// What lets a process withdraw an address from a system call that another has prepared.
struct Permit {
  CallBuffers& buffers;
  /// The address holds while this counter has this value. Null: always.
  const std::atomic<std::uint32_t>* counter = nullptr;
  std::uint32_t value = 0;
};

/// Makes the next system call that takes these buffers fail.
void spoil(std::span<iovec> buffers);
/// With process_vm_writev or readv. It fills in the first of each list. Returns how many bytes of
/// the others it has moved, or -1 if that call does not work.
long move_by_pid(int pid, std::uint64_t canary, Direction direction, std::span<iovec> here,
                 std::span<iovec> there);

class Space {
 public:
  /// A pointer from `queue` or `in_shared_file` is good for this many bytes.
  static constexpr std::uint64_t contiguous_bytes = 1ULL << 28;

  Space(Spaces& home, ProcessId process, SpaceHandles handles);

  /// Of the process that this object lies in.
  [[nodiscard]] Spaces& home() const { return home_; }
  [[nodiscard]] bool is_own() const { return own_; }
  [[nodiscard]] ProcessId process() const { return process_; }
  /// In a program, a peer's may lack their descriptors.
  [[nodiscard]] const SpaceHandles& handles() const { return handles_; }

  /// Pages that the process shares, such as a queue's. Null if they cannot be mapped.
  std::byte* queue(std::uint64_t address) {
    // A second mapping of a line that the provider also uses would cost cache misses.
    return own_ ? pointer_to(address) : in_shared_file(address);
  }
  /// Null if it cannot be mapped.
  std::byte* in_shared_file(std::uint64_t offset) {
    std::byte* window = window_of(offset).load(std::memory_order_acquire);
    if (window == nullptr) [[unlikely]] {
      window = map_window(offset);
      if (window == nullptr) return nullptr;
    }
    return window + offset % (1ULL << window_shift);
  }

  /// Any memory of the process, by system call. `local` need not be valid either.
  Reached move(Direction direction, std::uint64_t address, LocalBytes local, const Permit& permit);
  /// The same as the function above. It remembers if that does not work.
  long move_by_pid(Direction direction, std::span<iovec> here, std::span<iovec> there);
  Reached read(std::uint64_t address, LocalBytes local) {
    CallBuffers buffers;
    return move(Direction::read, address, local, {buffers});
  }
  Reached write(std::uint64_t address, LocalBytes local) {
    CallBuffers buffers;
    return move(Direction::write, address, local, {buffers});
  }

  [[nodiscard]] ReceiveSlots& slots() const { return slots_; }
  [[nodiscard]] OfferBox& offers() const { return offers_; }
  /// Has the messages that wait in the process's receive slots put in place. False: try later.
  bool place_waiting() {
    if (!slots_.watched.load(std::memory_order_relaxed)) return true;
    const std::uint32_t next = slots_.emptied.load(std::memory_order_acquire);
    if (!own_) return static_cast<std::int32_t>(slots_.filled.load() - next) <= 0 || place_slots();
    // The owner looks at the slot, so that the senders keep their counter's cache line.
    std::byte* slot = pointer_to(slots_.ring.load(std::memory_order_relaxed) +
                                 next % ReceiveSlots::count * ReceiveSlots::slot_size);
    __builtin_prefetch(slot + ReceiveSlots::slot_size / 2);
    return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(slot)).load() != next + 1 ||
           place_slots();
  }

  [[nodiscard]] bool process_gone() const;

 private:
  friend class Spaces;
  static constexpr unsigned window_shift = 29;
  static constexpr std::uint64_t window_count = shared_file_size >> window_shift;

  std::atomic<std::byte*>& window_of(std::uint64_t offset) {
    return reinterpret_cast<std::atomic<std::byte*>*>(
        window_table_.data())[(offset >> window_shift) % window_count];
  }
  std::byte* map_window(std::uint64_t offset);
  bool place_slots();
  template <class Use>
  long with_file(UniqueFd SpaceHandles::*file, Use use) const;

  bool own_;
  ProcessId process_;
  ReceiveSlots& slots_;
  OfferBox& offers_;
  Mapping window_table_;
  Spaces& home_;
  SpaceHandles handles_;
  std::atomic<bool> pid_works_;
  std::mutex mapping_;
  std::forward_list<Mapping> windows_;
};

}  // namespace softhca::memory
