// Which processes share a fabric, and whether they can still run.
#pragma once

#include <linux/futex.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "softhca/ids.hpp"

namespace softhca {

/// A slot of the table and that slot's generation, so that a dead process stays dead.
enum class ProcessId : std::uint32_t { none };

/// Lies in shared memory; only the fabric's owner adds and removes.
class ProcessTable {
 public:
  static constexpr std::uint32_t capacity = 4096;
  static constexpr std::uint32_t slot_of(ProcessId id) { return raw(id) % capacity; }

  /// A robust mutex that the process holds.
  struct Life {
    pthread_mutex_t mutex;

    [[nodiscard]] bool may_have_ended() const {
      return (__atomic_load_n(&mutex.__data.__lock, __ATOMIC_RELAXED) & FUTEX_OWNER_DIED) != 0;
    }
  };

  std::optional<ProcessId> add();
  /// It will never run our code again, so its locks may be taken over.
  void mark_dead(ProcessId id) { entry(id).running.store(ProcessId::none); }
  /// Nothing refers to its memory any more.
  void remove(ProcessId id) { entry(id).present.store(ProcessId::none); }

  [[nodiscard]] bool running(ProcessId id) const { return entry(id).running.load() == id; }
  [[nodiscard]] bool present(ProcessId id) const { return entry(id).present.load() == id; }
  [[nodiscard]] ProcessId running_in(std::uint32_t slot) const { return entries_[slot].running; }
  [[nodiscard]] std::uint32_t slots_used() const { return slots_used_.load(); }

  /// Has the kernel raise `may_have_ended` when the calling thread ends or execs. That is before
  /// `waitpid` returns, which the daemon's own noticing is not.
  void tie_to_this_thread(ProcessId id);
  [[nodiscard]] const Life& life_of(ProcessId id) const { return entry(id).life; }
  [[nodiscard]] bool may_have_ended(ProcessId id) const { return life_of(id).may_have_ended(); }

 private:
  struct alignas(64) Entry {
    std::atomic<ProcessId> running;
    std::atomic<ProcessId> present;
    std::uint32_t generation;
    Life life;
  };

  Entry& entry(ProcessId id) { return entries_[slot_of(id)]; }
  [[nodiscard]] const Entry& entry(ProcessId id) const { return entries_[slot_of(id)]; }

  std::atomic<std::uint32_t> slots_used_;
  std::array<Entry, capacity> entries_;
};

}  // namespace softhca
