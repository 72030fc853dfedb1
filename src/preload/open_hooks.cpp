// Hooks for every spelling of open.
#include <fcntl.h>
#include <linux/openat2.h>
#include <spawn.h>
#include <sys/stat.h>

#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "abi/control/device_nodes.hpp"
#include "abi/control/launching.hpp"
#include "base/bytes.hpp"
#include "base/system.hpp"
#include "preload/counter_files.hpp"
#include "preload/devices/device_files.hpp"
#include "preload/environment.hpp"
#include "preload/function_count.hpp"
#include "preload/next.hpp"
#include "preload/path_calls.hpp"
#include "preload/paths.hpp"

namespace softhca::preload {
namespace {

int fail_with(int error) {
  errno = error;
  return -1;
}

bool exists(const Place& place) {
  const int saved = errno;
  const bool found = ::syscall(SYS_faccessat, AT_FDCWD, place.path(), F_OK) == 0;
  errno = saved;
  return found;
}

bool is_device(const Place& place) { return !place.device_node().empty() && exists(place); }

/// Whether `--no-access` names the node's device.
[[gnu::noinline]] bool is_denied(std::string_view node) {
  std::string_view list = kept_variable(control::no_access_variable);
  if (list.empty()) return false;
  PathBuffer path;
  path.append("/sys/class/infiniband_");
  path.append(control::uverbs_index_of(node) ? "verbs/" : "mad/");
  path.append(node);
  path.append("/ibdev");
  path.move_into_tree();
  std::array<char, 80> text{};
  const int saved = errno;
  ::syscall(SYS_read, open_file(path.c_str(), O_RDONLY).get(), text.data(), text.size() - 1);
  errno = saved;
  const std::string_view device(text.data(), std::strcspn(text.data(), "\n"));
  while (!list.empty()) {
    const std::string_view name = list.substr(0, list.find(','));
    if (name == device) return true;
    list.remove_prefix(std::min(name.size() + 1, list.size()));
  }
  return false;
}

/// EPERM is what a container's device cgroup gives.
int open_node(std::string_view node, int flags) {
  return is_denied(node) ? fail_with(EPERM) : open_device(node, flags);
}

bool is_for_writing(int flags) { return (flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)) != 0; }

/// Returns whether the file may be opened; sets errno if not.
bool prepare(const Place& place, bool for_writing) {
  // File modes would not stop root, and one write would show in every hard link of a table.
  if (for_writing && place.in_fabric()) {
    errno = EACCES;
    return false;
  }
  if (place.is_counter()) refresh_counters();
  return true;
}

[[gnu::always_inline]] inline bool needs_place(const char* path) {
  return may_lead_to_fabric(path) || may_name_counter(path);
}

template <class Open>
int open_path(int directory, const char* path, int flags, Open open) {
  return at_path(directory, path, needs_place(path), open, [=](const Place& place) {
    if ((flags & (O_PATH | O_DIRECTORY)) == 0 && is_device(place)) {
      if ((flags & O_CREAT) != 0 && (flags & O_EXCL) != 0) return fail_with(EEXIST);
      return open_node(place.device_node(), flags);
    }
    const bool for_writing = is_for_writing(flags);
    if (for_writing && (flags & O_CREAT) == 0 && place.in_fabric() && !exists(place)) {
      return fail_with(ENOENT);
    }
    if (for_writing && place.is_function_count() && exists(place)) {
      return open_function_count(place.path(), flags);
    }
    const int fd = prepare(place, for_writing) ? open(place.path()) : -1;
    if (place.is_counter()) note_counter_file(fd);
    return fd;
  });
}

int flags_for(const char* mode) {
  return O_RDWR | (std::strchr(mode, 'e') != nullptr ? O_CLOEXEC : 0);
}

FILE* stream_on(int fd, const char* mode) {
  if (fd < 0) return nullptr;
  FILE* stream = ::fdopen(fd, mode);
  if (stream == nullptr) ::close(fd);
  return stream;
}

enum class Stream : std::uint8_t { fresh, reused };

template <class Open>
FILE* open_stream(const char* path, const char* mode, Stream stream, Open open) {
  return at_path(AT_FDCWD, path, needs_place(path), open, [=](const Place& place) -> FILE* {
    if (stream == Stream::fresh && is_device(place)) {
      return stream_on(open_node(place.device_node(), flags_for(mode)), mode);
    }
    const bool for_writing = mode[0] != 'r' || std::strchr(mode, '+') != nullptr;
    if (stream == Stream::fresh && for_writing && place.is_function_count() && exists(place)) {
      return stream_on(open_function_count(place.path(), flags_for(mode)), mode);
    }
    FILE* opened = prepare(place, for_writing) ? open(place.path()) : nullptr;
    if (opened != nullptr && place.is_counter()) note_counter_file(::fileno(opened));
    return opened;
  });
}

bool takes_mode(int flags) { return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE; }

}  // namespace

long path_syscall(long number, int directory, const char* path, long c, long d, long e) {
  const auto call = [=](const char* real) {
    return static_cast<int>(::syscall(number, directory, real, c, d, e));
  };
  if (!may_lead_to_fabric(path)) return call(path);
  if (number == SYS_statx) {
    return ::statx(directory, path, static_cast<int>(c), static_cast<unsigned>(d),
                   reinterpret_cast<struct statx*>(pointer_to(e)));
  }
  if (number == SYS_openat) return open_path(directory, path, static_cast<int>(c), call);
  if (c == 0 || static_cast<std::size_t>(d) < sizeof(open_how)) return call(path);
  const auto how = load<open_how>(pointer_to(c));
  // A path that must stay below its directory cannot lead into the tree.
  if ((how.resolve & (RESOLVE_BENEATH | RESOLVE_IN_ROOT)) != 0) return call(path);
  return open_path(directory, path, static_cast<int>(how.flags), call);
}

}  // namespace softhca::preload

using namespace softhca::preload;

/// Declares `mode`, the argument that follows `flags` if they call for one.
#define SOFTHCA_READ_MODE(flags)                                          \
  va_list arguments;                                                      \
  va_start(arguments, flags);                                             \
  const mode_t mode = takes_mode(flags) ? va_arg(arguments, mode_t) : 0U; \
  va_end(arguments)

/// One definition serves each function and its `64` twin.
#define SOFTHCA_OPEN_HOOKS(open, openat, open_2, openat_2, fopen, freopen)                     \
  SOFTHCA_HOOK int open(const char* path, int flags, ...) {                                    \
    SOFTHCA_READ_MODE(flags);                                                                  \
    return open_path(AT_FDCWD, path, flags,                                                    \
                     [=](const char* real) { return SOFTHCA_NEXT(open)(real, flags, mode); }); \
  }                                                                                            \
  SOFTHCA_HOOK int openat(int directory, const char* path, int flags, ...) {                   \
    SOFTHCA_READ_MODE(flags);                                                                  \
    return open_path(directory, path, flags, [=](const char* real) {                           \
      return SOFTHCA_NEXT(openat)(directory, real, flags, mode);                               \
    });                                                                                        \
  }                                                                                            \
  SOFTHCA_HOOK int open_2(const char* path, int flags) {                                       \
    return open_path(AT_FDCWD, path, flags,                                                    \
                     [=](const char* real) { return SOFTHCA_NEXT(open_2)(real, flags); });     \
  }                                                                                            \
  SOFTHCA_HOOK int openat_2(int directory, const char* path, int flags) {                      \
    return open_path(directory, path, flags, [=](const char* real) {                           \
      return SOFTHCA_NEXT(openat_2)(directory, real, flags);                                   \
    });                                                                                        \
  }                                                                                            \
  SOFTHCA_HOOK FILE* fopen(const char* path, const char* mode) {                               \
    return open_stream(path, mode, Stream::fresh,                                              \
                       [=](const char* real) { return SOFTHCA_NEXT(fopen)(real, mode); });     \
  }                                                                                            \
  SOFTHCA_HOOK FILE* freopen(const char* path, const char* mode, FILE* stream) {               \
    return open_stream(path, mode, Stream::reused, [=](const char* real) {                     \
      return SOFTHCA_NEXT(freopen)(real, mode, stream);                                        \
    });                                                                                        \
  }

/// libc opens the file in the child, where no hook sees it. A device does not outlive `exec`.
SOFTHCA_HOOK int posix_spawn_file_actions_addopen(posix_spawn_file_actions_t* actions, int fd,
                                                  const char* path, int flags,
                                                  mode_t mode) noexcept {
  const auto add = [=](const char* real) {
    return SOFTHCA_NEXT(posix_spawn_file_actions_addopen)(actions, fd, real, flags, mode);
  };
  // The child may be in another directory by then.
  if (!may_lead_to_fabric(path) || path[0] != '/') return add(path);
  return with_place(AT_FDCWD, path, [=](const Place& place) {
    const bool readable = !is_device(place) && !is_for_writing(flags) && prepare(place, false);
    return add(readable ? place.path() : path);
  });
}

SOFTHCA_OPEN_HOOKS(open, openat, __open_2, __openat_2, fopen, freopen)
SOFTHCA_OPEN_HOOKS(open64, openat64, __open64_2, __openat64_2, fopen64, freopen64)
