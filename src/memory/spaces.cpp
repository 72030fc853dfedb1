#include "memory/spaces.hpp"

#include <sys/mman.h>

#include "base/result.hpp"

namespace softhca::memory {

Result<> Spaces::add(ProcessId id, SpaceHandles handles) {
  SOFTHCA_LET(table, Mapping::anonymous(Space::window_count * sizeof(std::byte*)));
  const std::lock_guard lock(changing_);
  Entry& entry = entries_[ProcessTable::slot_of(id)];
  // Another thread may have been first.
  if (entry.id.load() == id) return {};
  entry.space = std::make_unique<Space>(*this, id, std::move(handles));
  entry.space->window_table_ = std::move(table);
  entry.id.store(id);
  return {};
}

void Spaces::for_each(const std::function<void(ProcessId, const Space&)>& visit) {
  const std::lock_guard lock(changing_);
  for (const Entry& entry : std::span(entries_).first(commons_.processes.slots_used())) {
    if (entry.space) visit(entry.id.load(), *entry.space);
  }
}

void Spaces::drop_departed() {
  const std::lock_guard lock(changing_);
  for (Entry& entry : std::span(entries_).first(commons_.processes.slots_used())) {
    // A process leaves only once nobody holds a lock or claim on anything of its.
    if (entry.space && !entry.space->is_own() && !commons_.processes.present(entry.id.load())) {
      entry.id.store(ProcessId::none);
      entry.space.reset();
    }
  }
}

[[gnu::cold, gnu::noinline]] Space* Spaces::open_peer(ProcessId id) {
  drop_departed();
  auto handles = directory_.find_process(id);
  if (!handles) return nullptr;
  // The shared file is needed only to map a window, and is asked for again then.
  if (!add(id,
           {{}, directory_.keep(std::move(handles->memory_file)), handles->pid, handles->canary})) {
    return nullptr;
  }
  return entries_[ProcessTable::slot_of(id)].space.get();
}

/// A failure is remembered too: the pages then go by system call.
[[gnu::cold, gnu::noinline]] void Spaces::map_file(FileId id) {
  Mapping pages;
  if (const auto found = directory_.find_file(id)) {
    pages =
        Mapping::of_file(found->file.get(), 0, found->size, found->writable).value_or(Mapping());
    ::syscall(SYS_madvise, pages.data(), pages.size(), MADV_DONTFORK);
  }
  const std::lock_guard lock(changing_);
  File& file = files_[raw(id) % files_.size()];
  if (file.id.load() == id) return;
  file.pages = std::move(pages);
  file.id.store(id);
}

/// A file is closed only once its keys have died, and nobody uses them.
[[gnu::cold, gnu::noinline]] void Spaces::unmap_closed_files() {
  const int saved = errno;
  const std::lock_guard lock(changing_);
  files_closed_.store(commons_.files_closed.load());
  for (std::size_t index = 0; index < files_.size(); ++index) {
    const FileId id = files_[index].id.load();
    if (id == FileId::none || id == commons_.files[index].load()) continue;
    files_[index].id.store(FileId::none);
    files_[index].pages = {};
  }
  errno = saved;
}

}  // namespace softhca::memory
