#include "daemon/udp_listener.hpp"

#include <arpa/inet.h>
#include <net/if.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/resource.h>

#include <thread>

#include "engine/wire.hpp"

namespace softhca::daemon {
namespace {

using namespace std::chrono_literals;

/// The daemon of a private fabric outlives its program by a moment, and its port with it.
constexpr Duration port_patience = 500ms;

/// An empty one for all addresses.
Gid gid_of(const std::string& address) {
  Gid gid;
  const bool ipv6 = address.find(':') != std::string::npos;
  if (!address.empty()) ::inet_pton(AF_INET6, ((ipv6 ? "" : "::ffff:") + address).c_str(), &gid);
  return gid;
}

bool is_ipv4_loopback(const Gid& gid) { return gid.ipv4() && gid.bytes[12] == IN_LOOPBACKNET; }

/// A packet should not wait until a program that spins has used up its time slice. Linux lets a
/// task with a shorter slice go first since 6.12, and ignores the request before.
void ask_for_short_slices() {
  struct {
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::int32_t nice;
    std::uint32_t priority;
    std::uint64_t runtime, deadline, period;
  } attributes{.size = sizeof attributes,
               .policy = SCHED_OTHER,
               .nice = ::getpriority(PRIO_PROCESS, 0),
               .runtime = Duration(100us).count()};
  if (::sched_getscheduler(0) == SCHED_OTHER) ::syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

Result<> UdpListener::listen(const std::string& address, std::span<const GidEntry> host_gids) {
  const Gid gid = gid_of(address);
  const auto row = std::ranges::find(host_gids, gid, &GidEntry::gid);
  const bool known = !gid.empty() && row != host_gids.end();
  // The kernel would also take a broadcast or a group address.
  if (!known && !gid.empty() && !is_ipv4_loopback(gid) && gid != gid_of("0.0.0.0")) {
    return refuse(reasons::CannotListen{gid, EADDRNOTAVAIL});
  }
  const std::uint32_t scope = known ? ::if_nametoindex(row->interface.data()) : 0;
  Result<UniqueFd> opened = fabric::UdpSocket::open(gid, scope);
  const auto port_is_busy = [&] {
    return !opened && opened.error().as<reasons::CannotListen>().value().number == EADDRINUSE;
  };
  for (const Instant end = monotonic_now() + port_patience;
       port_is_busy() && monotonic_now() < end;) {
    std::this_thread::sleep_for(10ms);
    opened = fabric::UdpSocket::open(gid, scope);
  }
  if (!opened) return refuse(opened.error());
  socket_.emplace(std::move(*opened));
  gate_ = UniqueFd(::epoll_create1(EPOLL_CLOEXEC));
  if (!gate_) return refuse_with_errno();
  ask_for_short_slices();
  return {};
}

std::vector<GidEntry> UdpListener::own_gids(std::span<const GidEntry> host_gids) const {
  const Gid address = socket_ ? socket_->address() : Gid{};
  if (address.empty()) return {host_gids.begin(), host_gids.end()};
  // The loopback interface has all of 127.0.0.0/8, and lists only the first.
  const Gid listed = is_ipv4_loopback(address) ? gid_of("127.0.0.1") : address;
  std::vector<GidEntry> own;
  for (const GidEntry& row : host_gids) {
    if (row.gid == listed) own.emplace_back(row).gid = address;
  }
  return own;
}

void UdpListener::watch(engine::Core& core) {
  const engine::Wire* wire = core.engine().wire();
  if (wire == nullptr || wire->wants_arrivals() == gate_open_) return;
  epoll_event readable{.events = EPOLLIN};
  if (::epoll_ctl(gate_.get(), gate_open_ ? EPOLL_CTL_DEL : EPOLL_CTL_ADD, socket_->descriptor(),
                  &readable) == 0) {
    gate_open_ = !gate_open_;
  }
}

}  // namespace softhca::daemon
