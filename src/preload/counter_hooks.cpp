// The ways back to the start of a file. There, sysfs takes a fresh look at a counter.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "abi/control/socket.hpp"
#include "preload/counter_files.hpp"
#include "preload/environment.hpp"
#include "preload/next.hpp"

namespace softhca::preload {
namespace {

/// The descriptor carries this as its SIGIO number, so that its copies are known too.
constexpr long counter_tag = 59;

/// So that no other process pays for a look at its descriptors.
constinit std::atomic<bool> has_opened_one{false};

bool may_restart_counter(off_t offset) {
  return offset == 0 && has_opened_one.load(std::memory_order_relaxed);
}

[[gnu::noinline]] void refresh_if_counter(int fd) {
  const int saved = errno;
  if (::syscall(SYS_fcntl, fd, F_GETSIG) == counter_tag) refresh_counters();
  errno = saved;
}

}  // namespace

void refresh_counters() {
  const int saved = errno;
  if (const auto daemon = control::connect_to(fabric_directory())) {
    static_cast<void>(
        control::call(daemon->get(), {.header = {.request = control::Request::refresh_counters}}));
  }
  errno = saved;
}

void note_counter_file(int fd) {
  if (fd < 0) return;
  const int saved = errno;
  if (::syscall(SYS_fcntl, fd, F_SETSIG, counter_tag) == 0) has_opened_one = true;
  errno = saved;
}

}  // namespace softhca::preload

using namespace softhca::preload;

SOFTHCA_HOOK ssize_t pread(int fd, void* bytes, size_t size, off_t offset) {
  if (may_restart_counter(offset)) refresh_if_counter(fd);
  return SOFTHCA_NEXT(pread)(fd, bytes, size, offset);
}

SOFTHCA_HOOK off_t lseek(int fd, off_t offset, int whence) noexcept {
  if (may_restart_counter(offset) && whence == SEEK_SET) refresh_if_counter(fd);
  return SOFTHCA_NEXT(lseek)(fd, offset, whence);
}

SOFTHCA_HOOK void rewind(FILE* stream) {
  if (may_restart_counter(0)) refresh_if_counter(stream->_fileno);
  SOFTHCA_NEXT(rewind)(stream);
}

SOFTHCA_HOOK ssize_t pread64(int fd, void* bytes, size_t size, off_t offset) {
  if (may_restart_counter(offset)) refresh_if_counter(fd);
  return SOFTHCA_NEXT(pread64)(fd, bytes, size, offset);
}

SOFTHCA_HOOK off_t lseek64(int fd, off_t offset, int whence) noexcept {
  if (may_restart_counter(offset) && whence == SEEK_SET) refresh_if_counter(fd);
  return SOFTHCA_NEXT(lseek64)(fd, offset, whence);
}
