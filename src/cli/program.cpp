#include "cli/program.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <cstdlib>

#include "base/complaint.hpp"
#include "base/system.hpp"
#include "base/text.hpp"

namespace softhca::cli {
namespace {

using control::ProgramFile;

/// 0, or the errno that `exec` would give.
int obstacle_to_executing(const std::string& path) {
  struct stat status {};
  if (::stat(path.c_str(), &status) != 0) return errno;
  if (S_ISDIR(status.st_mode)) return EISDIR;
  const bool allowed = ::faccessat(AT_FDCWD, path.c_str(), X_OK, AT_EACCESS) == 0;
  return allowed && S_ISREG(status.st_mode) ? 0 : EACCES;
}

/// Null if the preload library can be loaded.
const char* obstacle_in(ProgramFile::Format format) {
  switch (format) {
    case ProgramFile::Format::of_32_bits: return "is a 32-bit program";
    case ProgramFile::Format::statically_linked: return "is statically linked";
    case ProgramFile::Format::musl: return "is built on musl";
    default: return nullptr;
  }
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
  int error = ENOENT;
  for (const std::string_view directory :
       split(variable != nullptr ? variable : "/bin:/usr/bin", ':')) {
    std::string candidate = std::string(directory.empty() ? "." : directory) + "/" + name;
    const int obstacle = obstacle_to_executing(candidate);
    if (obstacle == 0) return candidate;
    if (obstacle == EACCES && ::access(candidate.c_str(), F_OK) == 0) error = EACCES;
  }
  return refuse(reasons::SystemError{error});
}

std::optional<std::string> obstacle_to_serving(const std::string& path,
                                               const control::ProgramFile& file,
                                               const std::optional<std::string>& unmounted_sysfs) {
  const std::string executed = file.interpreter() ? file.interpreter()->data() : path;
  const std::string subject =
      (file.interpreter() ? "the interpreter " + in_quotes(executed) + " of " : "") +
      in_quotes(path) + " ";
  const std::string advice = unmounted_sysfs
                                 ? "; --mount-sysfs shows them in /sys, or point it at " +
                                       in_quotes(*unmounted_sysfs) + " in place of /sys"
                                 : "";
  const auto format = file.format();
  if (const char* obstacle = obstacle_in(format)) {
    return subject + obstacle + ", so it cannot use the adapters" +
           (format == ProgramFile::Format::musl ? ", nor can programs that it starts"
                                                : " (programs that it starts can)") +
           advice;
  }
  if (const char* obstacle = obstacle_in_privileges(executed)) {
    return subject + obstacle + ", so it will not see the adapters if it gains privileges";
  }
  if (!unmounted_sysfs || !file.is_go()) return std::nullopt;
  return subject + "is written in Go, so only its C libraries will see the adapters" + advice;
}

}  // namespace softhca::cli
