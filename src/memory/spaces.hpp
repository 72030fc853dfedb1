// The processes that this process has reached, opened on first touch.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "base/process_table.hpp"
#include "memory/space.hpp"

namespace softhca::memory {

class Spaces {
 public:
  using Fetch = std::function<Result<SpaceHandles>(ProcessId)>;

  /// Without `fetch`, only what is added can be found.
  explicit Spaces(const ProcessTable& processes, Fetch fetch = {})
      : processes_(processes), fetch_(std::move(fetch)) {}

  /// The caller holds a lock or claim on one of the process's objects. Null if it is out of reach.
  Space* find(ProcessId id) {
    const Entry& entry = entries_[ProcessTable::slot_of(id)];
    if (entry.id.load(std::memory_order_acquire) == id) [[likely]] {
      return entry.space.get();
    }
    return open_peer(id);
  }

  void add(ProcessId id, std::unique_ptr<Space> space);
  /// Closes the spaces of processes that have left the table.
  void drop_departed();

 private:
  struct Entry {
    std::atomic<ProcessId> id{};
    std::unique_ptr<Space> space;
  };

  Space* open_peer(ProcessId id);

  const ProcessTable& processes_;
  Fetch fetch_;
  std::recursive_mutex changing_;
  std::array<Entry, ProcessTable::capacity> entries_;
};

}  // namespace softhca::memory
