#include "memory/shared_files.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <string>

#include "base/result.hpp"

namespace softhca::memory {

Result<FileId> SharedFiles::open(ProcessId owner, const UniqueFd& path, bool writable) {
  const std::size_t owned =
      std::ranges::count(files_, owner, [](const auto& entry) { return entry.second.owner; });
  if (files_.size() == file_capacity || owned == most_per_process) {
    return refuse(reasons::SystemError{ENFILE});
  }
  struct stat status {};
  if (::fstat(path.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
    return refuse(reasons::SystemError{EINVAL});
  }
  UniqueFd file = open_file(("/proc/self/fd/" + std::to_string(path.get())).c_str(),
                            (writable ? O_RDWR : O_RDONLY) | O_NONBLOCK);
  if (!file) return refuse_with_errno();
  do {
    last_ = FileId{raw(last_) + 1};
  } while (last_ == FileId::none || slot_of(last_).load() != FileId::none);
  slot_of(last_).store(last_);
  files_.emplace(last_, File{owner, {std::move(file), page_ceil(status.st_size), writable}});
  return last_;
}

void SharedFiles::close(ProcessId owner, FileId id) {
  const auto found = files_.find(id);
  if (found == files_.end() || found->second.owner != owner) return;
  files_.erase(found);
  slot_of(id).store(FileId::none);
  ++commons_.files_closed;
}

void SharedFiles::close_all_of(ProcessId owner) {
  for (auto at = files_.begin(); at != files_.end();) close(owner, (at++)->first);
}

Result<FileHandle> SharedFiles::find(FileId id) const {
  const auto found = files_.find(id);
  if (found == files_.end()) return refuse(reasons::SystemError{ENOENT});
  const FileHandle& handle = found->second.handle;
  UniqueFd copy = duplicate(handle.file.get());
  if (!copy) return refuse_with_errno();
  return FileHandle{std::move(copy), handle.size, handle.writable};
}

}  // namespace softhca::memory
