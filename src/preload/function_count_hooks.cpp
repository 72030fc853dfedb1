// Writing `sriov_numvfs`. No hook sees what stdio writes, so a stream learns how that went when it
// is flushed or closed: shells and the usual tools do one or the other, and check.
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <atomic>
#include <cstdio>

#include "abi/control/functions.hpp"
#include "abi/control/socket.hpp"
#include "base/result.hpp"
#include "preload/environment.hpp"
#include "preload/function_count.hpp"
#include "preload/next.hpp"

namespace softhca::preload {
namespace {

/// The socket carries this as its SIGIO number, so that its copies are known too, also after
/// `exec`.
constexpr long function_count_tag = 60;

/// So that no other process pays for a look at its descriptors.
constinit std::atomic<bool> has_had_one{false};

/// Keeps errno.
SOFTHCA_EVERYDAY bool is_tagged(int fd) {
  const int saved = errno;
  const bool tagged = ::syscall(SYS_fcntl, fd, F_GETSIG) == function_count_tag;
  errno = saved;
  return tagged;
}

[[gnu::constructor]] void look_at_standard_output() {
  if (fabric_directory() != nullptr && is_tagged(STDOUT_FILENO)) has_had_one = true;
}

bool send_datagram(int fd, const void* bytes, std::size_t size) {
  return ::syscall(SYS_sendto, fd, bytes, size, MSG_NOSIGNAL, nullptr, 0) >= 0;
}

/// The errno of what has been written since the last call, once the daemon has done it. Keeps
/// errno.
int await_outcome(int fd) {
  const int saved = errno;
  std::int32_t error = EIO;
  if (send_datagram(fd, control::outcome_query.data(), control::outcome_query.size())) {
    while (::syscall(SYS_recvfrom, fd, &error, sizeof error, 0, nullptr, nullptr) < 0 &&
           errno == EINTR) {
    }
  }
  errno = saved;
  return error;
}

/// Keeps errno, which `fileno` would not.
bool writes_function_count(FILE* stream) {
  return has_had_one.load(std::memory_order_relaxed) && stream != nullptr &&
         is_tagged(stream->_fileno);
}

SOFTHCA_EVERYDAY int after_flush(FILE* stream, int result) {
  const int error = writes_function_count(stream) ? await_outcome(::fileno(stream)) : 0;
  if (error == 0) return result;
  // For `ferror`, which is what bash asks.
  stream->_flags |= _IO_ERR_SEEN;
  errno = error;
  return EOF;
}

Result<UniqueFd> ask_for_socket(const char* path) {
  struct stat status {};
  if (::syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) != 0) return refuse_with_errno();
  const auto daemon = control::connect_to(fabric_directory());
  if (!daemon) return refuse(reasons::DeviceFailed{});
  SOFTHCA_LET(reply, control::call(daemon->get(),
                                   {.header = {.request = control::Request::open_function_count},
                                    .body = to_bytes(std::uint64_t{status.st_ino})}));
  if (reply.header.error != 0) return refuse(reasons::SystemError{reply.header.error});
  if (reply.descriptors.size() != 1) return refuse(reasons::SystemError{EMFILE});
  return std::move(reply.descriptors[0]);
}

}  // namespace

int open_function_count(const char* path, int flags) {
  const int saved = errno;
  Result<UniqueFd> socket = ask_for_socket(path);
  if (!socket) {
    errno = socket.error().error_number();
    return -1;
  }
  ::syscall(SYS_fcntl, socket->get(), F_SETSIG, function_count_tag);
  has_had_one = true;
  if ((flags & O_CLOEXEC) == 0) ::syscall(SYS_fcntl, socket->get(), F_SETFD, 0);
  errno = saved;
  return socket->release();
}

SOFTHCA_EVERYDAY bool is_function_count(int fd) {
  return has_had_one.load(std::memory_order_relaxed) && is_tagged(fd);
}

ssize_t write_function_count(int fd, const void* bytes, std::size_t size) {
  if (size == 0) return 0;
  if (!send_datagram(fd, bytes, size)) return -1;
  const int error = await_outcome(fd);
  if (error == 0) return static_cast<ssize_t>(size);
  errno = error;
  return -1;
}

}  // namespace softhca::preload

using namespace softhca::preload;

SOFTHCA_HOOK int fflush(FILE* stream) { return after_flush(stream, SOFTHCA_NEXT(fflush)(stream)); }

SOFTHCA_HOOK int fflush_unlocked(FILE* stream) {
  return after_flush(stream, SOFTHCA_NEXT(fflush_unlocked)(stream));
}

SOFTHCA_HOOK int fclose(FILE* stream) {
  // `tee` flushes first, and heeds only what closing says.
  if (!writes_function_count(stream) || (fflush(stream) == 0 && ::ferror(stream) == 0)) {
    return SOFTHCA_NEXT(fclose)(stream);
  }
  const int error = errno;
  SOFTHCA_NEXT(fclose)(stream);
  errno = error;
  return EOF;
}
