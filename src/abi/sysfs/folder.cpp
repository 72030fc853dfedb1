#include "abi/sysfs/folder.hpp"

#include <fcntl.h>
#include <sys/stat.h>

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

Result<> Folder::overwrite(const std::string& name, std::string_view text) const {
  const UniqueFd file(::openat(directory_.get(), name.c_str(), O_WRONLY | O_CLOEXEC));
  SOFTHCA_TRY(write_from_start(file, text));
  if (::ftruncate(file.get(), static_cast<off_t>(text.size())) != 0) return refuse_with_errno();
  return {};
}

Result<> Folder::replace(const std::string& name, std::string_view text) const {
  const std::string draft = "." + name;
  remove(draft);
  SOFTHCA_TRY(add_file(draft, text));
  if (::renameat(directory_.get(), draft.c_str(), directory_.get(), name.c_str()) != 0) {
    return refuse_with_errno();
  }
  return {};
}

Result<> Folder::write(const Attributes& before, const Attributes& now) const {
  for (std::size_t i = 0; i < now.size(); ++i) {
    if (i >= before.size()) {
      SOFTHCA_TRY(add_file(now[i].name, now[i].text));
    } else if (now[i].text != before[i].text) {
      SOFTHCA_TRY(replace(now[i].name, now[i].text));
    }
  }
  return {};
}

Result<> Folder::write(const Table& before, const Table& now) const {
  // Most rows are like the one before, and a hard link costs a fraction of a file.
  const auto link_to_previous = [&](std::size_t row) {
    return row > 0 && now.rows[row] == now.rows[row - 1] &&
           ::linkat(directory_.get(), std::to_string(row - 1).c_str(), directory_.get(),
                    std::to_string(row).c_str(), 0) == 0;
  };
  for (std::size_t row = 0; row < now.rows.size(); ++row) {
    const bool existed = row < before.rows.size() && !before.rows[row].empty();
    if (now.rows[row].empty()) {
      if (existed) remove(std::to_string(row));
    } else if (row >= before.rows.size()) {
      if (!link_to_previous(row)) SOFTHCA_TRY(add_file(std::to_string(row), now.rows[row]));
    } else if (now.rows[row] != before.rows[row]) {
      SOFTHCA_TRY(replace(std::to_string(row), now.rows[row]));
    }
  }
  return {};
}

}  // namespace softhca::sysfs
