#include "base/process_table.hpp"

#include <algorithm>

namespace softhca {

std::optional<ProcessId> ProcessTable::add() {
  constexpr std::uint32_t generations = UINT32_MAX / capacity;
  for (std::uint32_t slot = 0; slot < capacity; ++slot) {
    Entry& entry = entries_[slot];
    if (entry.present.load() != ProcessId::none) continue;
    entry.generation = entry.generation % generations + 1;
    const ProcessId id{entry.generation * capacity + slot};
    entry.life = {};
    entry.present.store(id);
    entry.running.store(id);
    slots_used_.store(std::max(slots_used_.load(), slot + 1));
    return id;
  }
  return std::nullopt;
}

void ProcessTable::tie_to_this_thread(ProcessId id) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_t& mutex = entry(id).life.mutex;
  if (pthread_mutex_init(&mutex, &attributes) == 0) pthread_mutex_trylock(&mutex);
  pthread_mutexattr_destroy(&attributes);
}

}  // namespace softhca
