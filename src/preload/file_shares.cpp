#include "preload/file_shares.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>

#include "abi/control/device_file.hpp"
#include "preload/session.hpp"

namespace softhca::preload {
namespace {

using memory::Area;

/// An O_PATH descriptor has no part in the file's locks.
UniqueFd path_if_file_of(const Area& area, int directory, const char* path) {
  UniqueFd file(::syscall(SYS_openat, directory, path, O_PATH | O_CLOEXEC));
  struct stat status {};
  const bool same = ::syscall(SYS_fstat, file.get(), &status) == 0 &&
                    status.st_dev == area.device && status.st_ino == area.inode;
  return same ? std::move(file) : UniqueFd();
}

UniqueFd find_among_descriptors(const Area& area) {
  const UniqueFd folder = open_file("/proc/thread-self/fd", O_RDONLY | O_DIRECTORY);
  std::vector<char> listing(4000);
  std::string target(area.name.size() + 1, '\0');
  for (long size = 0;
       (size = ::syscall(SYS_getdents64, folder.get(), listing.data(), listing.size())) > 0;) {
    for (long at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&listing[at]);
      at += entry->d_reclen;
      // The name first, since a look at any other file might wait for a network.
      const long length =
          ::syscall(SYS_readlinkat, folder.get(), entry->d_name, target.data(), target.size());
      if (length < 0 || std::string_view(target.data(), length) != area.name) continue;
      if (UniqueFd file = path_if_file_of(area, folder.get(), entry->d_name)) return file;
    }
  }
  return {};
}

UniqueFd find_file_in_memory(const Area& area) {
  // Shared anonymous memory and System V segments have neither a path nor a descriptor.
  if (!area.shared || major(area.device) != 0 || area.name.starts_with("/dev/zero") ||
      area.name.starts_with("/SYSV") || area.name.starts_with("/anon_hugepage")) {
    return {};
  }
  UniqueFd file = area.name.ends_with(" (deleted)")
                      ? find_among_descriptors(area)
                      : path_if_file_of(area, AT_FDCWD, area.name.c_str());
  struct statfs system {};
  const bool in_memory = ::syscall(SYS_fstatfs, file.get(), &system) == 0 &&
                         (system.f_type == TMPFS_MAGIC || system.f_type == HUGETLBFS_MAGIC);
  return in_memory ? std::move(file) : UniqueFd();
}

}  // namespace

memory::FileId FileShares::take(const Area& area, bool writable) {
  if (!area.shared) return memory::FileId::none;
  for (auto& [id, share] : shares_) {
    if (share.device == area.device && share.inode == area.inode &&
        area.offset + area.range.size() <= page_ceil(share.size) && (share.writable || !writable)) {
      ++share.regions;
      return id;
    }
  }
  control::Message request{.header = {.request = control::Request::share_file},
                           .body = to_bytes(control::FileTerms{.writable = writable})};
  struct stat status {};
  const UniqueFd& file = request.descriptors.emplace_back(find_file_in_memory(area));
  if (::syscall(SYS_fstat, file.get(), &status) != 0) return memory::FileId::none;
  const auto reply = session_.call(request);
  if (!reply) return memory::FileId::none;
  const auto id = load_prefix<memory::FileId>(reply->body);
  shares_[id] = {area.device, area.inode, static_cast<std::uint64_t>(status.st_size), writable, 1};
  return id;
}

void FileShares::release(memory::FileId id) {
  if (--shares_[id].regions != 0) return;
  shares_.erase(id);
  static_cast<void>(
      session_.call({.header = {.request = control::Request::unshare_file}, .body = to_bytes(id)}));
}

}  // namespace softhca::preload
