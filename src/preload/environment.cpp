#include "preload/environment.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <climits>
#include <string_view>

#include "abi/control/explaining.hpp"
#include "abi/control/tree_layout.hpp"
#include "base/device_set.hpp"
#include "base/placement.hpp"

namespace softhca::preload {
namespace {

// Threads that race to fill these in write the same values.
SOFTHCA_BULKY_START_USED std::array<char, PATH_MAX> directory_path;
std::array<char, DeviceSet::max_text_size + 1> view_text;
bool use_pointers = true;
bool quiet = false;
std::atomic<bool> captured;

/// Not getenv, which some programs replace with one that is not ready this early.
std::string_view variable(std::string_view name) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with(name) && text.substr(name.size()).starts_with('=')) {
      return text.substr(name.size() + 1);
    }
  }
  return {};
}

[[gnu::flatten]] SOFTHCA_EVERYDAY void capture() {
  // A sanitizer may call a hook before libc has set `environ`.
  if (captured.load(std::memory_order_acquire) || environ == nullptr) return;
  const std::string_view path = variable(control::directory_variable);
  if (path.starts_with('/') && path.size() < directory_path.size()) {
    path.copy(directory_path.data(), path.size());
  }
  if (const std::string_view text = variable(control::view_variable); DeviceSet::is_text(text)) {
    text.copy(view_text.data(), text.size());
  }
  use_pointers = variable(control::memory_variable) != "copy";
  quiet = !variable(control::quiet_variable).empty();
  captured.store(true, std::memory_order_release);
}

/// Keeps the fabric alive while this process or a fork of it lives. The mapping holds the lock, so
/// the program sees no descriptor and cannot close it.
void take_lease(const UniqueFd& fabric) {
  const UniqueFd lease(::syscall(SYS_openat, fabric.get(), "lease", O_RDONLY | O_CLOEXEC));
  if (lease && ::syscall(SYS_flock, lease.get(), LOCK_SH) == 0) {
    ::syscall(SYS_mmap, 0L, 1L, PROT_NONE, MAP_SHARED, lease.get(), 0L);
  }
}

/// Once a fabric has gone, anybody may make its path in /tmp again.
bool is_somebody_elses(const UniqueFd& fabric) {
  struct stat status {};
  return ::syscall(SYS_fstat, fabric.get(), &status) == 0 && status.st_uid != ::geteuid();
}

[[gnu::constructor, gnu::flatten]] void start() {
  const int saved = errno;
  if (fabric_directory() != nullptr) {
    // Not open_file, whose code lies on a page that would be faulted in for this alone.
    const UniqueFd fabric(
        ::syscall(SYS_openat, AT_FDCWD, directory_path.data(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (is_somebody_elses(fabric)) {
      directory_path[0] = '\0';
    } else {
      take_lease(fabric);
    }
  }
  errno = saved;
}

}  // namespace

SOFTHCA_EVERYDAY const char* fabric_directory() {
  capture();
  return directory_path[0] != '\0' ? directory_path.data() : nullptr;
}

bool is_quiet() {
  capture();
  return quiet;
}

std::string_view device_view() {
  capture();
  return view_text.data();
}

bool may_use_pointers() {
  capture();
  return use_pointers;
}

}  // namespace softhca::preload
