// The files that the fabric's owner holds open because regions lie in them.
#pragma once

#include <map>

#include "memory/spaces.hpp"

namespace softhca::memory {

class SharedFiles {
 public:
  /// So that one program leaves room for the others.
  static constexpr std::size_t most_per_process = file_capacity / 4;

  explicit SharedFiles(Commons& commons) : commons_(commons) {}

  /// Opens the file behind an O_PATH descriptor, as large as it is now.
  Result<FileId> open(ProcessId owner, const UniqueFd& path, bool writable);
  /// Once no key has pages in it.
  void close(ProcessId owner, FileId id);
  void close_all_of(ProcessId owner);

  [[nodiscard]] Result<FileHandle> find(FileId id) const;

 private:
  struct File {
    ProcessId owner;
    FileHandle handle;
  };

  std::atomic<FileId>& slot_of(FileId id) { return commons_.files[raw(id) % file_capacity]; }

  Commons& commons_;
  std::map<FileId, File> files_;
  FileId last_{};
};

}  // namespace softhca::memory
