#include "memory/spaces.hpp"

namespace softhca::memory {

void Spaces::add(ProcessId id, std::unique_ptr<Space> space) {
  const std::lock_guard lock(changing_);
  Entry& entry = entries_[ProcessTable::slot_of(id)];
  entry.space = std::move(space);
  entry.id.store(id);
}

void Spaces::drop_departed() {
  const std::lock_guard lock(changing_);
  for (std::uint32_t slot = 0; slot < processes_.slots_used(); ++slot) {
    Entry& entry = entries_[slot];
    // A process leaves only once nobody holds a lock or claim on anything of its.
    if (entry.space && !entry.space->is_own() && !processes_.present(entry.id.load())) {
      entry.id.store(ProcessId::none);
      entry.space.reset();
    }
  }
}

[[gnu::cold, gnu::noinline]] Space* Spaces::open_peer(ProcessId id) {
  if (!fetch_) return nullptr;
  const std::lock_guard lock(changing_);
  Entry& entry = entries_[ProcessTable::slot_of(id)];
  if (entry.id.load() == id) return entry.space.get();
  drop_departed();
  auto handles = fetch_(id);
  if (!handles) return nullptr;
  auto space = Space::open(Space::Kind::peer, std::move(*handles));
  if (!space) return nullptr;
  add(id, std::move(*space));
  return entry.space.get();
}

}  // namespace softhca::memory
