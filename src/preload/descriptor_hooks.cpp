// Reading, writing, duplicating and closing descriptors.
#include <fcntl.h>
#include <linux/close_range.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <climits>
#include <cstdarg>

#include "preload/devices/device_files.hpp"
#include "preload/devices/event_readers.hpp"
#include "preload/devices/umad_file.hpp"
#include "preload/function_count.hpp"
#include "preload/interposer/interposer.hpp"
#include "preload/next.hpp"
#include "preload/session.hpp"

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" ssize_t __read_chk(int fd, void* bytes, size_t size, size_t capacity);

namespace softhca::preload {
namespace {

using descriptors::Mark;

bool may_be_file(int fd) { return descriptors::mark_of(fd) == Mark::file; }

[[gnu::noinline]] SOFTHCA_EVERYDAY ssize_t write_unmarked(int fd, const void* bytes, size_t size) {
  if (is_function_count(fd)) return write_function_count(fd, bytes, size);
  return SOFTHCA_NEXT(write)(fd, bytes, size);
}

[[gnu::noinline]] ssize_t write_marked(int fd, const void* bytes, size_t size) {
  const std::optional<ssize_t> written = write_file(fd, bytes, size);
  return written ? *written : write_unmarked(fd, bytes, size);
}

/// As Linux does for a device without vectored calls: one call for each buffer, up to a short one.
template <class Transfer>
[[gnu::noinline]] ssize_t for_each_buffer(int fd, const iovec* buffers, int count,
                                          Transfer transfer) {
  ssize_t total = 0;
  for (const iovec& buffer : std::span(buffers, count)) {
    if (buffer.iov_len == 0) continue;
    const ssize_t size = transfer(fd, buffer.iov_base, buffer.iov_len);
    if (size < 0) return total != 0 ? total : size;
    total += size;
    if (static_cast<size_t>(size) != buffer.iov_len) break;
  }
  return total;
}

/// To the program, the library's own descriptors are not open.
int not_open() {
  errno = EBADF;
  return -1;
}

[[gnu::always_inline]] inline bool guarded(int fd) {
  return descriptors::mark_of(fd) == Mark::internal && descriptors::is_internal(fd) &&
         Session::owned_by_this_process();
}

/// Call it before closing, while nobody else can have been given the numbers.
void forget(int first, int last) {
  if (Session::owned_by_this_process()) descriptors::forget(first, last);
}

template <class Close>
int closing(int first, int last, Close close) {
  forget(first, last);
  const int result = close();
  if (Session::owned_by_this_process()) close_orphans();
  return result;
}

SOFTHCA_EVERYDAY int duplicated(int from, int to) {
  if (to < 0 || to == from || (!may_be_file(from) && !may_be_file(to)) ||
      !Session::owned_by_this_process()) {
    return to;
  }
  if (const auto file = descriptors::find(from)) {
    descriptors::remember(to, *file);
  } else {
    descriptors::forget(to, to);
  }
  close_orphans();
  return to;
}

template <class Duplicate>
int duplicate_onto(int from, int to, Duplicate duplicate) {
  if (guarded(from)) return not_open();
  if (!guarded(to)) return duplicated(from, duplicate());
  if (vacate_descriptor(to) != 0) return -1;
  // The old copy has kept the number from others.
  UniqueFd old(to);
  if (duplicate() < 0) return -1;
  return duplicated(from, old.release());
}

/// Closes what lies between the library's own descriptors.
int close_around_internal(unsigned first, unsigned last, int flags) {
  if ((flags & CLOSE_RANGE_CLOEXEC) != 0 || first > last || first > INT_MAX ||
      !Session::owned_by_this_process()) {
    return static_cast<int>(::syscall(SYS_close_range, first, last, flags));
  }
  return closing(static_cast<int>(first), static_cast<int>(std::min<unsigned>(last, INT_MAX)), [&] {
    for (unsigned from = first; from <= last;) {
      const auto kept = descriptors::next_internal(static_cast<int>(from));
      if (!kept || static_cast<unsigned>(*kept) > last) {
        return static_cast<int>(::syscall(SYS_close_range, from, last, flags));
      }
      if (static_cast<unsigned>(*kept) > from &&
          ::syscall(SYS_close_range, from, *kept - 1, flags) != 0)
        return -1;
      from = *kept + 1;
    }
    return 0;
  });
}

template <class Control>
int control_descriptor(int fd, int command, Control control) {
  const int result = control();
  return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? duplicated(fd, result) : result;
}

}  // namespace
}  // namespace softhca::preload

using namespace softhca::preload;

SOFTHCA_HOOK ssize_t read(int fd, void* bytes, size_t size) {
  if (may_be_file(fd)) {
    if (const auto file = descriptors::find(fd)) return read_file(fd, *file, bytes, size);
  }
  return SOFTHCA_NEXT(read)(fd, bytes, size);
}

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
SOFTHCA_HOOK ssize_t __read_chk(int fd, void* bytes, size_t size, size_t capacity) {
  if (may_be_file(fd) && size <= capacity) return read(fd, bytes, size);
  return SOFTHCA_NEXT(__read_chk)(fd, bytes, size, capacity);
}

SOFTHCA_HOOK ssize_t write(int fd, const void* bytes, size_t size) {
  if (may_be_file(fd)) {
    return fd == interposer::muted_file ? static_cast<ssize_t>(size)
                                        : write_marked(fd, bytes, size);
  }
  return write_unmarked(fd, bytes, size);
}

SOFTHCA_HOOK ssize_t readv(int fd, const iovec* buffers, int count) {
  if (may_be_file(fd) && count > 0 && descriptors::find(fd)) {
    return for_each_buffer(fd, buffers, count, read);
  }
  return SOFTHCA_NEXT(readv)(fd, buffers, count);
}

SOFTHCA_HOOK ssize_t writev(int fd, const iovec* buffers, int count) {
  if (may_be_file(fd) && count > 0 && descriptors::find(fd)) {
    return for_each_buffer(fd, buffers, count, write);
  }
  return SOFTHCA_NEXT(writev)(fd, buffers, count);
}

SOFTHCA_HOOK int ioctl(int fd, unsigned long request, ...) noexcept {
  va_list arguments;
  va_start(arguments, request);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  if (may_be_file(fd) && is_umad_request(request)) {
    const auto file = descriptors::find(fd);
    if (file && file->kind == FileKind::umad) return control_umad(*file, request, argument);
  }
  if (may_be_file(fd) && static_cast<unsigned>(request) == RDMA_VERBS_IOCTL) {
    if (const std::optional<int> result = call_method(fd, argument)) return *result;
  }
  return SOFTHCA_NEXT(ioctl)(fd, request, argument);
}

SOFTHCA_HOOK int close(int fd) {
  if (!may_be_file(fd)) return guarded(fd) ? not_open() : SOFTHCA_NEXT(close)(fd);
  if (Session::owned_by_this_process()) let_event_reader_return(fd);
  return closing(fd, fd, [&] { return SOFTHCA_NEXT(close)(fd); });
}

SOFTHCA_HOOK int close_range(unsigned first, unsigned last, int flags) noexcept {
  return close_around_internal(first, last, flags);
}

SOFTHCA_HOOK void closefrom(int first) noexcept {
  if (close_around_internal(std::max(first, 0), UINT_MAX, 0) != 0) SOFTHCA_NEXT(closefrom)(first);
}

SOFTHCA_HOOK int dup(int fd) noexcept { return duplicated(fd, SOFTHCA_NEXT(dup)(fd)); }

SOFTHCA_HOOK int dup2(int from, int to) noexcept {
  return duplicate_onto(from, to, [&] { return SOFTHCA_NEXT(dup2)(from, to); });
}

SOFTHCA_HOOK int dup3(int from, int to, int flags) noexcept {
  return duplicate_onto(from, to, [&] { return SOFTHCA_NEXT(dup3)(from, to, flags); });
}

SOFTHCA_HOOK int fcntl(int fd, int command, ...) {
  va_list arguments;
  va_start(arguments, command);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  return control_descriptor(fd, command,
                            [&] { return SOFTHCA_NEXT(fcntl)(fd, command, argument); });
}

SOFTHCA_HOOK int fcntl64(int fd, int command, ...) __attribute__((alias("fcntl")));
