#include "abi/control/socket.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <atomic>
#include <climits>
#include <cstdio>
#include <memory>

#include "base/placement.hpp"
#include "base/result.hpp"

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#endif

namespace softhca::control {
namespace {

template <class... Arguments>
long uninterrupted(long number, Arguments... arguments) {
  long result = 0;
  do {
    result = ::syscall(number, arguments...);
  } while (result < 0 && errno == EINTR);
  return result;
}

tl::unexpected<Reason> refuse_transfer() {
  if (errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN) {
    return refuse(reasons::DeviceFailed{});
  }
  return refuse_with_errno();
}

/// Makes a socket and applies SYS_connect or SYS_bind to it.
Result<UniqueFd> socket_in(const char* directory, long operation, int flags) {
  sockaddr_un address{.sun_family = AF_UNIX};
  UniqueFd shortcut;
  constexpr int capacity = sizeof address.sun_path;
  if (std::snprintf(address.sun_path, capacity, "%s/socket", directory) >= capacity) {
    shortcut = open_file(directory, O_PATH | O_DIRECTORY);
    if (!shortcut) return refuse_with_errno();
    std::snprintf(address.sun_path, capacity, "/proc/thread-self/fd/%d/socket", shortcut.get());
  }
  UniqueFd socket(::syscall(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0));
  if (!socket || uninterrupted(operation, socket.get(), &address, sizeof address) != 0) {
    return refuse_with_errno();
  }
  return socket;
}

struct DescriptorSpace {
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(max_descriptors * sizeof(int))> bytes{};
};

/// Room for the largest body, neither cleared nor, unless two threads need it at once, allocated.
class BodySpace {
 public:
  BodySpace() {
    if (taken.exchange(true, std::memory_order_acquire)) {
      own_ = std::make_unique_for_overwrite<Space>();
    }
  }
  BodySpace(const BodySpace&) = delete;
  BodySpace& operator=(const BodySpace&) = delete;
  ~BodySpace() {
    if (!own_) taken.store(false, std::memory_order_release);
  }

  std::byte* data() { return own_ ? own_->data() : common.data(); }

 private:
  using Space = std::array<std::byte, max_body_size>;
  static Space common;
  static inline std::atomic<bool> taken;
  std::unique_ptr<Space> own_;
};

SOFTHCA_BULKY BodySpace::Space BodySpace::common;

std::vector<UniqueFd> descriptors_in(msghdr& packet) {
  std::vector<UniqueFd> descriptors;
  for (cmsghdr* part = CMSG_FIRSTHDR(&packet); part != nullptr; part = CMSG_NXTHDR(&packet, part)) {
    if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
    const auto* data = reinterpret_cast<const std::byte*>(CMSG_DATA(part));
    for (std::size_t at = 0; CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
      descriptors.emplace_back(load<int>(data + at));
    }
  }
  return descriptors;
}

}  // namespace

Result<UniqueFd> connect_to(const char* directory) {
  SOFTHCA_LET(socket, socket_in(directory, SYS_connect, 0));
  // Once a fabric has gone, anybody may make its path in /tmp again, and a client hands over its
  // whole memory.
  ucred peer{};
  socklen_t size = sizeof peer;
  if (::syscall(SYS_getsockopt, socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
      !is_trusted(peer.uid)) {
    return refuse(reasons::SystemError{EPERM});
  }
  return std::move(socket);
}

Result<UniqueFd> listen_in(const char* directory) {
  SOFTHCA_LET(socket, socket_in(directory, SYS_bind, SOCK_NONBLOCK));
  if (::syscall(SYS_listen, socket.get(), INT_MAX) != 0) return refuse_with_errno();
  return std::move(socket);
}

Result<> send(int socket, const Message& message) {
  if (message.body.size() > max_body_size || message.descriptors.size() > max_descriptors) {
    return refuse(reasons::SystemError{EMSGSIZE});
  }
#ifdef VALGRIND_MAKE_MEM_DEFINED
  // The padding of our structures must not count against a program under valgrind.
  VALGRIND_MAKE_MEM_DEFINED(message.body.data(), message.body.size());
#endif
  std::array<iovec, 2> parts{{{const_cast<Header*>(&message.header), sizeof(Header)},
                              {const_cast<std::byte*>(message.body.data()), message.body.size()}}};
  msghdr packet{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  DescriptorSpace space;
  if (!message.descriptors.empty()) {
    const std::size_t size = message.descriptors.size() * sizeof(int);
    packet.msg_control = space.bytes.data();
    packet.msg_controllen = CMSG_SPACE(size);
    store(space.bytes.data(),
          cmsghdr{.cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS});
    std::byte* next = space.bytes.data() + CMSG_LEN(0);
    for (const UniqueFd& descriptor : message.descriptors) {
      store(next, descriptor.get());
      next += sizeof(int);
    }
  }
  if (uninterrupted(SYS_sendmsg, socket, &packet, MSG_NOSIGNAL) < 0) return refuse_transfer();
  return {};
}

Result<Message> receive(int socket) {
  Message message;
  BodySpace body;
  DescriptorSpace space;
  std::array<iovec, 2> parts{{{&message.header, sizeof(Header)}, {body.data(), max_body_size}}};
  msghdr packet{.msg_iov = parts.data(),
                .msg_iovlen = parts.size(),
                .msg_control = space.bytes.data(),
                .msg_controllen = space.bytes.size()};
  const long received = uninterrupted(SYS_recvmsg, socket, &packet, MSG_CMSG_CLOEXEC);
  if (received < 0) return refuse_transfer();
  message.descriptors = descriptors_in(packet);
  if (received == 0) return refuse(reasons::DeviceFailed{});

  const auto size = static_cast<std::size_t>(received);
  // Of another version's message only the version can be understood.
  if (size >= sizeof(Header::version) && message.header.version != protocol_version) return message;
  if (size < sizeof(Header) || (packet.msg_flags & MSG_TRUNC) != 0) {
    return refuse(reasons::SystemError{EBADMSG});
  }
  if ((packet.msg_flags & MSG_CTRUNC) != 0) return refuse(reasons::SystemError{EMFILE});
  message.body.assign(body.data(), body.data() + (size - sizeof(Header)));
  return message;
}

Result<Message> call(int socket, const Message& request) {
  SOFTHCA_TRY(send(socket, request));
  return receive(socket);
}

}  // namespace softhca::control
