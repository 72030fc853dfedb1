#include "abi/sysfs/folder.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "base/result.hpp"

namespace softhca::sysfs {
namespace {

Result<> write_from_start(const UniqueFd& file, std::string_view text) {
  if (!file) return refuse_with_errno();
  const ssize_t written = ::pwrite(file.get(), text.data(), text.size(), 0);
  if (written < 0) return refuse_with_errno();
  if (static_cast<std::size_t>(written) < text.size()) return refuse(reasons::SystemError{ENOSPC});
  return {};
}

}  // namespace

Result<Folder> Folder::open(const std::string& path) {
  UniqueFd directory = open_file(path.c_str(), O_PATH | O_DIRECTORY);
  if (!directory) return refuse_with_errno();
  return Folder(std::move(directory));
}

Result<Folder> Folder::enter(const std::string& path) const {
  const auto open_it = [&] {
    return UniqueFd(::openat(directory_.get(), path.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  };
  if (UniqueFd existing = open_it()) return Folder(std::move(existing));
  if (const std::size_t slash = path.rfind('/'); slash != std::string::npos) {
    SOFTHCA_TRY(enter(path.substr(0, slash)));
  }
  if (::mkdirat(directory_.get(), path.c_str(), 0755) != 0) return refuse_with_errno();
  UniqueFd made = open_it();
  if (!made) return refuse_with_errno();
  return Folder(std::move(made));
}

Result<> Folder::add_file(const std::string& name, std::string_view text, mode_t mode) const {
  constexpr int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC;
  return write_from_start(UniqueFd(::openat(directory_.get(), name.c_str(), flags, mode)), text);
}

Result<> Folder::add_link(const std::string& name, const std::string& target) const {
  if (::symlinkat(target.c_str(), directory_.get(), name.c_str()) != 0) return refuse_with_errno();
  return {};
}

void Folder::remove(const std::string& name) const {
  if (::unlinkat(directory_.get(), name.c_str(), 0) != 0 && errno == EISDIR) {
    ::unlinkat(directory_.get(), name.c_str(), AT_REMOVEDIR);
  }
}

void Folder::remove_all(const std::string& path) const {
  std::error_code ignored;
  std::filesystem::remove_all("/proc/self/fd/" + std::to_string(directory_.get()) + "/" + path,
                              ignored);
}

ino_t Folder::inode_of(const std::string& path) const {
  struct stat status {};
  return ::fstatat(directory_.get(), path.c_str(), &status, 0) == 0 ? status.st_ino : 0;
}

UniqueFd Folder::open_for_writing(const std::string& name) const {
  const auto open_it = [&] {
    return UniqueFd(::openat(directory_.get(), name.c_str(), O_WRONLY | O_CLOEXEC));
  };
  if (UniqueFd file = open_it(); file || errno != EACCES) return file;
  // Most are read-only, as on Linux.
  ::fchmodat(directory_.get(), name.c_str(), 0644, 0);
  UniqueFd file = open_it();
  ::fchmodat(directory_.get(), name.c_str(), 0444, 0);
  return file;
}

Result<> Folder::overwrite(const std::string& name, std::string_view text) const {
  const UniqueFd file = open_for_writing(name);
  // Until the file is cut short, a reader finds empty lines in place of the old text's end.
  std::string padded(text);
  const off_t old_size = std::max<off_t>(::lseek(file.get(), 0, SEEK_END), 0);
  padded.resize(std::max<std::size_t>(text.size(), old_size), '\n');
  SOFTHCA_TRY(write_from_start(file, padded));
  if (padded.size() == text.size()) return {};
  if (::ftruncate(file.get(), static_cast<off_t>(text.size())) != 0) return refuse_with_errno();
  return {};
}

Result<> Folder::add_row(const std::string& name, std::string_view text) const {
  if (!text.empty()) return add_file(name, text);
  return unreadable_file() != nullptr ? add_link(name, unreadable_file()) : Result<>{};
}

Result<> Folder::change_row(const std::string& name, std::string_view text) const {
  struct stat status {};
  ::fstatat(directory_.get(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW);
  if (S_ISREG(status.st_mode) && status.st_nlink == 1 && !text.empty()) {
    return overwrite(name, text);
  }
  const std::string draft = "." + name;
  remove(draft);
  SOFTHCA_TRY(add_row(draft, text));
  if (::renameat(directory_.get(), draft.c_str(), directory_.get(), name.c_str()) != 0) {
    if (errno != ENOENT) return refuse_with_errno();
    remove(name);
  }
  return {};
}

Result<> Folder::write(const Attributes& before, const Attributes& now) const {
  for (std::size_t i = 0; i < now.size(); ++i) {
    if (i >= before.size()) {
      SOFTHCA_TRY(add_file(now[i].name, now[i].text));
    } else if (now[i].text != before[i].text) {
      SOFTHCA_TRY(overwrite(now[i].name, now[i].text));
    }
  }
  return {};
}

Result<> Folder::write(const Table& before, const Table& now) const {
  // Most rows are unused, like the last, and a hard link costs a fraction of a file.
  const auto link_to_previous = [&](std::size_t row) {
    return row > 0 && now.rows[row] == now.rows.back() && now.rows[row] == now.rows[row - 1] &&
           ::linkat(directory_.get(), std::to_string(row - 1).c_str(), directory_.get(),
                    std::to_string(row).c_str(), 0) == 0;
  };
  for (std::size_t row = 0; row < now.rows.size(); ++row) {
    if (row >= before.rows.size()) {
      if (!link_to_previous(row)) SOFTHCA_TRY(add_row(std::to_string(row), now.rows[row]));
    } else if (now.rows[row] != before.rows[row]) {
      SOFTHCA_TRY(change_row(std::to_string(row), now.rows[row]));
    }
  }
  return {};
}

}  // namespace softhca::sysfs
