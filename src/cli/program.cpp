#include "cli/program.hpp"

#include <elf.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <cstdlib>

#include "base/complaint.hpp"
#include "base/system.hpp"

namespace softhca::cli {
namespace {

/// Linux's limits for scripts.
constexpr std::size_t max_first_line = 256;
constexpr int max_interpreters = 4;

/// 0, or the errno that `exec` would give.
int obstacle_to_executing(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return errno;
  if (S_ISDIR(status.st_mode)) return EISDIR;
  const bool allowed = ::faccessat(AT_FDCWD, path.c_str(), X_OK, AT_EACCESS) == 0;
  return allowed && S_ISREG(status.st_mode) ? 0 : EACCES;
}

UniqueFd open_for_reading(const std::string& path) {
  return open_file(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY);
}

template <class Plain>
std::optional<Plain> read_at(const UniqueFd& file, std::uint64_t offset) {
  Plain value{};
  const ssize_t size = ::pread(file.get(), &value, sizeof value, static_cast<off_t>(offset));
  return size == sizeof value ? std::optional(value) : std::nullopt;
}

/// The dynamic loader names no loader either, but unlike a static program it has a soname.
bool has_soname(const UniqueFd& file, const Elf64_Phdr& dynamic) {
  for (std::uint64_t at = 0; at < dynamic.p_filesz; at += sizeof(Elf64_Dyn)) {
    const auto entry = read_at<Elf64_Dyn>(file, dynamic.p_offset + at);
    if (!entry || entry->d_tag == DT_NULL) break;
    if (entry->d_tag == DT_SONAME) return true;
  }
  return false;
}

const char* obstacle_in_format(const std::string& path) {
  const UniqueFd file = open_for_reading(path);
  const auto header = read_at<Elf64_Ehdr>(file, 0);
  if (!header || std::memcmp(header->e_ident, ELFMAG, SELFMAG) != 0) return nullptr;
  if (header->e_ident[EI_CLASS] != ELFCLASS64) return "is a 32-bit program";
  for (std::uint64_t i = 0; i < header->e_phnum; ++i) {
    const auto segment = read_at<Elf64_Phdr>(file, header->e_phoff + i * header->e_phentsize);
    if (!segment || segment->p_type == PT_INTERP) return nullptr;
    if (segment->p_type == PT_DYNAMIC && has_soname(file, *segment)) return nullptr;
  }
  return "is statically linked";
}

const char* obstacle_in_privileges(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return nullptr;
  if ((status.st_mode & S_ISUID) != 0) return "is setuid";
  if ((status.st_mode & S_ISGID) != 0 && (status.st_mode & S_IXGRP) != 0) return "is setgid";
  const bool capable = ::getxattr(path.c_str(), "security.capability", nullptr, 0) > 0;
  return capable && ::geteuid() != 0 ? "has file capabilities" : nullptr;
}

}  // namespace

Result<std::string> find_program(const std::string& name) {
  if (name.empty() || name.find('/') != std::string::npos) {
    if (const int error = obstacle_to_executing(name)) return refuse(reasons::SystemError{error});
    return name;
  }
  const char* variable = std::getenv("PATH");
  const std::string search = variable != nullptr ? variable : "/bin:/usr/bin";
  int error = ENOENT;
  for (std::size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
    end = search.find(':', start);
    const std::string directory = search.substr(start, end - start);
    std::string candidate = (directory.empty() ? "." : directory) + "/" + name;
    const int obstacle = obstacle_to_executing(candidate);
    if (obstacle == 0) return candidate;
    if (obstacle == EACCES && ::access(candidate.c_str(), F_OK) == 0) error = EACCES;
  }
  return refuse(reasons::SystemError{error});
}

std::optional<std::string> interpreter_of(const std::string& path) {
  std::string line(max_first_line, '\0');
  if (::read(open_for_reading(path).get(), line.data(), line.size()) < 2 ||
      !line.starts_with("#!")) {
    return std::nullopt;
  }
  line.erase(0, line.find_first_not_of(" \t", 2));
  line.resize(std::min(line.size(), line.find_first_of(std::string_view(" \t\n\0", 4))));
  return line.empty() ? std::nullopt : std::optional(line);
}

std::optional<std::string> obstacle_to_preloading(const std::string& path) {
  std::string executed = path;
  for (int depth = 0; depth < max_interpreters; ++depth) {
    executed = interpreter_of(executed).value_or(executed);
  }
  const char* format = obstacle_in_format(executed);
  const char* obstacle = format != nullptr ? format : obstacle_in_privileges(executed);
  if (obstacle == nullptr) return std::nullopt;
  const std::string subject =
      executed == path ? in_quotes(path)
                       : "the interpreter " + in_quotes(executed) + " of " + in_quotes(path);
  return subject + " " + obstacle +
         (format != nullptr ? ", so it will not see the adapters (programs that it starts can)"
                            : ", so it will not see the adapters if it gains privileges");
}

}  // namespace softhca::cli
