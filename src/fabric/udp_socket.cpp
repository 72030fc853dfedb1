// It makes raw system calls, since programs such as those under librspreload hook libc's.
#include "fabric/udp_socket.hpp"

#include <net/if.h>
#include <netinet/in.h>
#include <netinet/udp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "base/addresses.hpp"
#include "base/big_endian.hpp"
#include "base/result.hpp"
#include "wire/formats.hpp"

namespace softhca::fabric {
namespace {

constexpr std::uint16_t roce_port = wire::UdpHeader::roce_v2_port;
/// The kernel grants no more than net.core.rmem_max and wmem_max.
constexpr int wanted_buffer_size = 8 << 20;
constexpr std::size_t ipv4_offset = 12;

/// Verbs leave errno alone when they succeed.
struct KeptErrno {
  int saved = errno;
  ~KeptErrno() { errno = saved; }
};

Gid gid_of(in_addr address) { return mapped(std::bit_cast<Ipv4>(address)); }

in_addr ipv4_of(const Gid& gid) { return load<in_addr>(bytes_in(gid).data() + ipv4_offset); }

union SocketAddress {
  sockaddr_in6 ipv6;
  sockaddr_in ipv4;

  static SocketAddress of(const Gid& gid, std::uint32_t scope) {
    const std::uint16_t port = to_big_endian(roce_port);
    if (gid.ipv4()) return {.ipv4 = {AF_INET, port, ipv4_of(gid)}};
    return {.ipv6 = {AF_INET6, port, 0, std::bit_cast<in6_addr>(gid), scope}};
  }
  [[nodiscard]] Gid gid() const {
    return ipv6.sin6_family == AF_INET ? gid_of(ipv4.sin_addr) : std::bit_cast<Gid>(ipv6.sin6_addr);
  }
  [[nodiscard]] std::uint16_t port() const { return to_big_endian(ipv6.sin6_port); }
};

bool set_option(int socket, int level, int name, int value) {
  return ::syscall(SYS_setsockopt, socket, level, name, &value, sizeof value) == 0;
}

UniqueFd new_socket(int family) {
  return UniqueFd(::syscall(SYS_socket, family, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

Gid own_address(int socket) {
  SocketAddress own{};
  socklen_t size = sizeof own;
  ::syscall(SYS_getsockname, socket, &own, &size);
  return own.gid();
}

/// The ancillary data of one message.
class Controls {
 public:
  template <class Value>
  void add(int level, int type, const Value& value) {
    std::memset(&bytes_[size_], 0, CMSG_SPACE(sizeof value));
    store(&bytes_[size_], cmsghdr{CMSG_LEN(sizeof value), level, type});
    store(&bytes_[size_ + CMSG_LEN(0)], value);
    size_ += CMSG_SPACE(sizeof value);
  }
  void add_source(const Gid& source, std::uint32_t scope) {
    if (source.ipv4()) return add(SOL_IP, IP_PKTINFO, in_pktinfo{.ipi_spec_dst = ipv4_of(source)});
    add(SOL_IPV6, IPV6_PKTINFO, in6_pktinfo{std::bit_cast<in6_addr>(source), scope});
  }
  [[nodiscard]] std::byte* data() { return bytes_.data(); }
  [[nodiscard]] std::size_t size() const { return size_; }

  static constexpr std::size_t capacity = 192;

 private:
  alignas(cmsghdr) std::array<std::byte, capacity> bytes_;
  std::size_t size_ = 0;
};

void take_control(const cmsghdr& control, Batch& batch) {
  const auto* data = reinterpret_cast<const std::byte*>(&control) + CMSG_LEN(0);
  const auto is = [&](int level, int type) {
    return control.cmsg_level == level && control.cmsg_type == type;
  };
  if (is(SOL_UDP, UDP_GRO)) {
    batch.packet_size = load<std::uint32_t>(data);
  } else if (is(SOL_IPV6, IPV6_PKTINFO)) {
    batch.path.destination = load<Gid>(data);
  } else if (is(SOL_IP, IP_PKTINFO)) {
    batch.path.destination = gid_of(load<in_pktinfo>(data).ipi_addr);
  } else if (is(SOL_IP, IP_TTL) || is(SOL_IPV6, IPV6_HOPLIMIT)) {
    batch.path.hop_limit = static_cast<std::uint8_t>(load<int>(data));
  } else if (is(SOL_IP, IP_TOS)) {
    batch.path.traffic_class = load<std::uint8_t>(data);
  } else if (is(SOL_IPV6, IPV6_TCLASS)) {
    batch.path.traffic_class = static_cast<std::uint8_t>(load<int>(data));
  }
}

bool await_room(int socket, Duration patience) {
  pollfd room{.fd = socket, .events = POLLOUT};
  timespec limit{.tv_nsec = patience.count()};
  return patience > Duration{} && ::syscall(SYS_ppoll, &room, 1L, &limit, nullptr, 0L) == 1;
}

}  // namespace

Result<UniqueFd> UdpSocket::open(const Gid& address, std::uint32_t scope) {
  Gid bound = address;
  UniqueFd socket = new_socket(bound.ipv4() ? AF_INET : AF_INET6);
  if (!socket && errno == EAFNOSUPPORT && bound.empty()) {
    bound = gid_of({INADDR_ANY});
    socket = new_socket(AF_INET);
  }
  const auto set = [&](int level, int name, int value) {
    return set_option(socket.get(), level, name, value);
  };
  const auto prepare_family = [&] {
    // Each piece of ancillary data costs the kernel as much as a packet costs us.
    if (bound.ipv4()) return set(SOL_IP, IP_PKTINFO, bound == gid_of({INADDR_ANY}) ? 1 : 0);
    // Linux's RoCE drivers send no UDP checksum, even over IPv6.
    return set(SOL_IPV6, IPV6_V6ONLY, 0) && set(SOL_UDP, UDP_NO_CHECK6_RX, 1) &&
           set(SOL_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO) &&
           set(SOL_IPV6, IPV6_RECVPKTINFO, bound.empty() ? 1 : 0) &&
           set(SOL_IPV6, IPV6_RECVHOPLIMIT, 1) && set(SOL_IPV6, IPV6_RECVTCLASS, 1);
  };
  // The ICRC covers the IPv4 ID, which only an unconnected socket that sets DF lets us know.
  const SocketAddress own = SocketAddress::of(bound, scope);
  if (!socket || !prepare_family() || !set(SOL_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO) ||
      !set(SOL_IP, IP_RECVTTL, 1) || !set(SOL_IP, IP_RECVTOS, 1) ||
      ::syscall(SYS_bind, socket.get(), &own, sizeof own) != 0) {
    return refuse(reasons::CannotListen{address, errno});
  }
  set(SOL_SOCKET, SO_RCVBUF, wanted_buffer_size);
  set(SOL_SOCKET, SO_SNDBUF, wanted_buffer_size);
  set(SOL_UDP, UDP_GRO, 1);
  return socket;
}

/// An older kernel would ignore the request, and send a whole batch as one packet.
bool UdpSocket::can_segment() const { return set_option(socket_.get(), SOL_UDP, UDP_SEGMENT, 0); }

UdpSocket::UdpSocket(UniqueFd socket) : socket_(std::move(socket)) {
  if (const Gid own = own_address(socket_.get()); own != gid_of({INADDR_ANY})) address_ = own;
  socklen_t size = sizeof capacity_;
  ::syscall(SYS_getsockopt, socket_.get(), SOL_SOCKET, SO_RCVBUF, &capacity_, &size);
}

std::uint32_t UdpSocket::index_of(const std::array<char, 16>& interface) const {
  ifreq request{};
  std::ranges::copy(interface, request.ifr_name);
  return ::syscall(SYS_ioctl, socket_.get(), SIOCGIFINDEX, &request) == 0 ? request.ifr_ifindex : 0;
}

Result<> UdpSocket::send(const IpPath& path, ByteView packets, std::uint32_t packet_size,
                         Duration patience) {
  const KeptErrno kept;
  const bool ipv4 = path.source.ipv4();
  const bool scoped = is_link_local(path.source) || is_link_local(path.destination);
  const std::uint32_t scope = scoped ? index_of(path.interface) : 0;
  Controls controls;
  if (path.source != address_) controls.add_source(path.source, scope);
  const int level = ipv4 ? SOL_IP : SOL_IPV6;
  if (path.hop_limit != 0) controls.add(level, ipv4 ? IP_TTL : IPV6_HOPLIMIT, int{path.hop_limit});
  if (path.traffic_class != 0) {
    controls.add(level, ipv4 ? IP_TOS : IPV6_TCLASS, int{path.traffic_class});
  }
  const bool segmented = packets.size() > packet_size;
  if (segmented) controls.add(SOL_UDP, UDP_SEGMENT, static_cast<std::uint16_t>(packet_size));

  SocketAddress to = SocketAddress::of(path.destination, scope);
  iovec bytes{pointer_to(address_of(packets.data())), packets.size()};
  const msghdr message{&to, sizeof to, &bytes, 1, controls.data(), controls.size()};
  const auto attempt = [&] {
    const long sent = controls.size() == 0
                          ? ::syscall(SYS_sendto, socket_.get(), packets.data(), packets.size(),
                                      MSG_DONTWAIT, &to, sizeof to)
                          : ::syscall(SYS_sendmsg, socket_.get(), &message, MSG_DONTWAIT);
    return sent >= 0 ? 0 : errno;
  };
  int error = attempt();
  if (error == EAGAIN && await_room(socket_.get(), patience)) error = attempt();
  if (error == 0) return {};
  if (segmented && (error == EIO || error == EINVAL)) {
    return refuse(reasons::Unsupported{Quantity::flags, UDP_SEGMENT});
  }
  return refuse(reasons::SendFailed{path.destination, error});
}

bool UdpSocket::adopt_hop_limit(std::uint8_t limit) {
  const KeptErrno kept;
  // A socket for IPv4 alone has no such option.
  return (set_option(socket_.get(), SOL_IPV6, IPV6_UNICAST_HOPS, limit) || errno == ENOPROTOOPT) &&
         set_option(socket_.get(), SOL_IP, IP_TTL, limit);
}

std::optional<Batch> UdpSocket::receive(std::span<std::byte, batch_buffer_size> buffer,
                                        IpFields wanted) {
  const KeptErrno kept;
  // The kernel gives the segment size and the destination first, and drops what has no room.
  const std::size_t room =
      wanted == IpFields::all
          ? Controls::capacity
          : CMSG_SPACE(sizeof(int)) + (address_.empty() ? CMSG_SPACE(sizeof(in6_pktinfo)) : 0);
  SocketAddress from;
  Controls controls;
  iovec bytes{buffer.data(), buffer.size()};
  msghdr message{&from, sizeof from, &bytes, 1, controls.data(), room};
  const long size = ::syscall(SYS_recvmsg, socket_.get(), &message, MSG_DONTWAIT);
  if (size < 0) return std::nullopt;
  Batch batch{.path = {.source = from.gid(), .destination = address_},
              .source_port = from.port(),
              .size = static_cast<std::uint32_t>(size)};
  for (cmsghdr* control = CMSG_FIRSTHDR(&message); control != nullptr;
       control = CMSG_NXTHDR(&message, control)) {
    take_control(*control, batch);
  }
  if (batch.packet_size == 0) batch.packet_size = batch.size;
  return batch;
}

Result<Gid> UdpSocket::source_towards(const Gid& destination, std::uint32_t scope) const {
  const UniqueFd probe = new_socket(destination.ipv4() ? AF_INET : AF_INET6);
  const SocketAddress to = SocketAddress::of(destination, scope);
  if (!probe || ::syscall(SYS_connect, probe.get(), &to, sizeof to) != 0) {
    return refuse(reasons::SendFailed{destination, errno});
  }
  return own_address(probe.get());
}

}  // namespace softhca::fabric
