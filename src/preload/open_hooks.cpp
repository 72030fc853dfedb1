// Hooks for every spelling of open.
#include <fcntl.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "abi/control/socket.hpp"
#include "preload/device_files.hpp"
#include "preload/environment.hpp"
#include "preload/function_count.hpp"
#include "preload/next.hpp"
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

/// If the daemon cannot be asked, the reader gets the last values.
[[gnu::noinline]] void refresh_counters() {
  const int saved = errno;
  if (const auto daemon = control::connect_to(fabric_directory())) {
    static_cast<void>(
        control::call(daemon->get(), {.header = {.request = control::Request::refresh_counters}}));
  }
  errno = saved;
}

bool is_device(const Place& place) { return !place.device_node().empty() && exists(place); }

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

template <class Open>
int open_path(int directory, const char* path, int flags, Open open) {
  if (!may_lead_to_fabric(path) && !may_name_counter(path)) return open(path);
  return with_place(directory, path, [=](const Place& place) {
    if ((flags & (O_PATH | O_DIRECTORY)) == 0 && is_device(place)) {
      if ((flags & O_CREAT) != 0 && (flags & O_EXCL) != 0) return fail_with(EEXIST);
      return open_device(place.device_node(), flags);
    }
    const bool for_writing = (flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)) != 0;
    if (for_writing && (flags & O_CREAT) == 0 && place.in_fabric() && !exists(place)) {
      return fail_with(ENOENT);
    }
    if (for_writing && place.is_function_count() && exists(place)) {
      return open_function_count(place.path(), flags);
    }
    return prepare(place, for_writing) ? open(place.path()) : -1;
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
  if (!may_lead_to_fabric(path) && !may_name_counter(path)) return open(path);
  return with_place(AT_FDCWD, path, [=](const Place& place) -> FILE* {
    if (stream == Stream::fresh && is_device(place)) {
      return stream_on(open_device(place.device_node(), flags_for(mode)), mode);
    }
    const bool for_writing = mode[0] != 'r' || std::strchr(mode, '+') != nullptr;
    if (stream == Stream::fresh && for_writing && place.is_function_count() && exists(place)) {
      return stream_on(open_function_count(place.path(), flags_for(mode)), mode);
    }
    return prepare(place, for_writing) ? open(place.path()) : nullptr;
  });
}

bool takes_mode(int flags) { return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE; }

}  // namespace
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

SOFTHCA_OPEN_HOOKS(open, openat, __open_2, __openat_2, fopen, freopen)
SOFTHCA_OPEN_HOOKS(open64, openat64, __open64_2, __openat64_2, fopen64, freopen64)
