// RDMA netlink. A program gets a Unix socket to the daemon in its place, and these hooks give that
// socket netlink's addresses and options. The machine's own RDMA devices stay hidden.
#include <fcntl.h>
#include <linux/netlink.h>
#include <sys/socket.h>

#include <atomic>
#include <cerrno>
#include <string_view>

#include "abi/control/netlink_opening.hpp"
#include "abi/control/socket.hpp"
#include "preload/attaching.hpp"
#include "preload/environment.hpp"
#include "preload/next.hpp"

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" ssize_t __recvfrom_chk(int fd, void* bytes, size_t size, size_t capacity, int flags,
                                  sockaddr* address, socklen_t* length);

namespace softhca::preload {
namespace {

/// The socket carries this as its SIGIO number, so that its copies are known too.
constexpr long netlink_tag = 62;

/// 0 until the process has opened one.
constinit std::atomic<std::uint32_t> port_id{0};

/// Keeps errno.
bool is_netlink(int fd) {
  if (port_id.load(std::memory_order_relaxed) == 0) return false;
  const int saved = errno;
  const bool tagged = ::syscall(SYS_fcntl, fd, F_GETSIG) == netlink_tag;
  errno = saved;
  return tagged;
}

/// Without a daemon it is as on a machine without RDMA, and rdma-core turns to sysfs.
[[gnu::noinline]] int open_netlink(int type, bool devlink) {
  const int saved = errno;
  std::uint32_t unset = 0;
  port_id.compare_exchange_strong(unset, static_cast<std::uint32_t>(::getpid()));
  const control::Message request{.header = {.request = control::Request::open_netlink},
                                 .body = to_bytes(control::NetlinkOpening{
                                     port_id, DeviceSet::from_text(device_view()), devlink})};
  auto reply = control::connect_to(fabric_directory()).and_then([&](const UniqueFd& daemon) {
    return control::call(daemon.get(), request);
  });
  // rdma-core begins with this socket, and would then find no device without a word.
  if (!reply && reply.error().error_number() == EACCES) explain_other_user();
  if (!reply || reply->header.error != 0 || reply->descriptors.size() != 1) {
    errno = !reply && reply.error().error_number() == EMFILE ? EMFILE : EPROTONOSUPPORT;
    return -1;
  }
  const int fd = reply->descriptors[0].release();
  ::syscall(SYS_fcntl, fd, F_SETSIG, netlink_tag);
  if ((type & SOCK_CLOEXEC) == 0) ::syscall(SYS_fcntl, fd, F_SETFD, 0);
  if ((type & SOCK_NONBLOCK) != 0) ::syscall(SYS_fcntl, fd, F_SETFL, O_NONBLOCK);
  errno = saved;
  return fd;
}

/// Runs a call that a Unix socket refuses. If it was netlink's to take, it has succeeded.
template <class Call>
int forgiving(int fd, Call call) {
  const int saved = errno;
  const int result = call();
  if (result == 0 || errno == EFAULT || !is_netlink(fd)) return result;
  errno = saved;
  return 0;
}

void write_address(std::uint32_t id, void* to, socklen_t room, socklen_t& length) {
  const sockaddr_nl address{.nl_family = AF_NETLINK, .nl_pid = id};
  std::memcpy(to, &address, std::min<std::size_t>(room, sizeof address));
  length = sizeof address;
}

/// The daemon's end has no name, and must appear as the kernel.
template <class Receive>
ssize_t receiving(int fd, void* address, socklen_t* length, Receive receive) {
  if (address == nullptr || length == nullptr || port_id.load(std::memory_order_relaxed) == 0) {
    return receive();
  }
  const socklen_t room = *length;
  const ssize_t size = receive();
  if (size >= 0 && *length == 0 && is_netlink(fd)) write_address(0, address, room, *length);
  return size;
}

}  // namespace
}  // namespace softhca::preload

using namespace softhca::preload;

SOFTHCA_HOOK int socket(int domain, int type, int protocol) noexcept {
  if (domain == AF_NETLINK && protocol == NETLINK_RDMA) {
    if (fabric_directory() != nullptr) return open_netlink(type, false);
    if (is_locked_out()) explain_other_user();
  }
  // Only the name tells in advance that a program will speak no other family on that socket.
  if (domain == AF_NETLINK && protocol == NETLINK_GENERIC && fabric_directory() != nullptr &&
      std::string_view(program_invocation_short_name) == "devlink") {
    if (const int fd = open_netlink(type, true); fd >= 0) return fd;
  }
  return SOFTHCA_NEXT(socket)(domain, type, protocol);
}

SOFTHCA_HOOK int bind(int fd, const sockaddr* address, socklen_t length) noexcept {
  return forgiving(fd, [&] { return SOFTHCA_NEXT(bind)(fd, address, length); });
}

SOFTHCA_HOOK int setsockopt(int fd, int level, int name, const void* value,
                            socklen_t length) noexcept {
  const auto call = [&] { return SOFTHCA_NEXT(setsockopt)(fd, level, name, value, length); };
  return level == SOL_NETLINK ? forgiving(fd, call) : call();
}

SOFTHCA_HOOK int getsockname(int fd, sockaddr* address, socklen_t* length) noexcept {
  if (address == nullptr || length == nullptr || !is_netlink(fd)) {
    return SOFTHCA_NEXT(getsockname)(fd, address, length);
  }
  write_address(port_id, address, *length, *length);
  return 0;
}

SOFTHCA_HOOK ssize_t recvmsg(int fd, msghdr* message, int flags) {
  const auto receive = [&] { return SOFTHCA_NEXT(recvmsg)(fd, message, flags); };
  if (message == nullptr) return receive();
  return receiving(fd, message->msg_name, &message->msg_namelen, receive);
}

SOFTHCA_HOOK ssize_t recvfrom(int fd, void* bytes, size_t size, int flags, sockaddr* address,
                              socklen_t* length) {
  return receiving(fd, address, length,
                   [&] { return SOFTHCA_NEXT(recvfrom)(fd, bytes, size, flags, address, length); });
}

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
SOFTHCA_HOOK ssize_t __recvfrom_chk(int fd, void* bytes, size_t size, size_t capacity, int flags,
                                    sockaddr* address, socklen_t* length) {
  return receiving(fd, address, length, [&] {
    return SOFTHCA_NEXT(__recvfrom_chk)(fd, bytes, size, capacity, flags, address, length);
  });
}
