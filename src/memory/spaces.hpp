// The processes and the shared files that this process has reached, opened on first touch.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "base/process_table.hpp"
#include "base/shared_lock.hpp"
#include "memory/space.hpp"

namespace softhca::memory {

struct FileHandle {
  UniqueFd file;
  std::uint64_t size = 0;
  bool writable = false;
};

/// What only the fabric's owner knows, or can do. Locks may be held.
class Directory {
 public:
  virtual Result<SpaceHandles> find_process(ProcessId process) = 0;
  /// For a peer's descriptor that is worth keeping open. Empty if there is no room for it.
  virtual UniqueFd keep(UniqueFd descriptor) { return descriptor; }
  virtual Result<FileHandle> find_file(FileId file) = 0;
  /// True once the receive slots that the process had filled before are empty.
  virtual bool empty_slots(ProcessId /*process*/) { return true; }
  /// True if none of the process's threads can be running.
  virtual bool is_stopped(ProcessId /*process*/) { return true; }
  virtual void report(const reasons::StaleKey& use) = 0;

 protected:
  ~Directory() = default;
};

class Spaces {
 public:
  Spaces(Commons& commons, const Locker& locker, Directory& directory)
      : commons_(commons), locker_(locker), directory_(directory) {}

  [[nodiscard]] Commons& commons() const { return commons_; }
  [[nodiscard]] const Locker& locker() const { return locker_; }
  [[nodiscard]] Directory& directory() const { return directory_; }

  /// The caller holds a lock or claim on one of the process's objects. Null if it is out of reach.
  Space* find(ProcessId id) {
    const Entry& entry = entries_[ProcessTable::slot_of(id)];
    if (entry.id.load(std::memory_order_acquire) == id) [[likely]] {
      return entry.space.get();
    }
    return open_peer(id);
  }

  Result<> add(ProcessId id, SpaceHandles handles);
  void for_each(const std::function<void(ProcessId, const Space&)>& visit);
  /// Closes the spaces of processes that have left the table.
  void drop_departed();

  /// The caller has claimed a key whose pages these are. Null if they cannot be mapped.
  std::byte* in_file(FileId id, std::uint64_t offset, std::size_t length) {
    const File& file = files_[raw(id) % files_.size()];
    if (file.id.load(std::memory_order_acquire) != id) [[unlikely]] {
      map_file(id);
    }
    const std::size_t size = file.pages.size();
    return offset < size && length <= size - offset ? file.pages.data() + offset : nullptr;
  }
  /// A mapping keeps a file's memory alive. This is cheap enough for every post and poll.
  void drop_closed_files() {
    if (commons_.files_closed.load(std::memory_order_relaxed) !=
        files_closed_.load(std::memory_order_relaxed)) [[unlikely]] {
      unmap_closed_files();
    }
  }

 private:
  struct Entry {
    std::atomic<ProcessId> id{};
    std::unique_ptr<Space> space;
  };
  struct File {
    std::atomic<FileId> id{};
    Mapping pages;
  };

  Space* open_peer(ProcessId id);
  void map_file(FileId id);
  void unmap_closed_files();

  Commons& commons_;
  Locker locker_;
  Directory& directory_;
  std::atomic<std::uint32_t> files_closed_{0};
  /// Never held while the directory is asked.
  std::mutex changing_;
  std::array<Entry, ProcessTable::capacity> entries_;
  std::array<File, file_capacity> files_;
};

}  // namespace softhca::memory
