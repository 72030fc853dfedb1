// What this machine allows at best between two processes: the floor under every adapter figure.
// `bench-limits NAME [BYTES]` prints the microseconds that one step of the kind NAME takes.
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/udp.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <array>
#include <atomic>
#include <string>
#include <string_view>
#include <vector>

#include "timing.hpp"

namespace bench {
namespace {

double cache_line(std::size_t /*bytes*/) {
  char* page = map_pages(4096, MAP_SHARED);
  auto& ping = *new (page) std::atomic<long>(0);
  auto& pong = *new (page + 256) std::atomic<long>(0);
  long count = 0;
  const Peer echo([&] {
    while (ping.load(std::memory_order_acquire) == count) {
    }
    pong.store(++count, std::memory_order_release);
  });
  const double trip = fastest(20'000, [&] {
    ping.store(++count, std::memory_order_release);
    while (pong.load(std::memory_order_acquire) != count) {
    }
  });
  return trip / 2;
}

double eventfd_one_way(std::size_t /*bytes*/) {
  const int ping = ::eventfd(0, 0);
  const int pong = ::eventfd(0, 0);
  eventfd_t value = 0;
  const Peer echo([&] {
    require(::eventfd_read(ping, &value) == 0 && ::eventfd_write(pong, 1) == 0, "eventfd");
  });
  // The median, as perftest gives it: how long a wake-up takes is chance, and no floor.
  std::vector<double> trips(10'000);
  for (double& trip : trips) {
    trip = seconds_for([&] {
      require(::eventfd_write(ping, 1) == 0 && ::eventfd_read(pong, &value) == 0, "eventfd");
    });
  }
  std::ranges::sort(trips);
  return trips[trips.size() / 2] / 2;
}

double unix_round_trip(std::size_t bytes) {
  std::array<int, 2> ends{};
  require(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0, "socketpair");
  std::vector<char> data(bytes);
  const auto send = [&](int end) { require(::send(end, data.data(), bytes, 0) > 0, "send"); };
  const auto receive = [&](int end) { require(::recv(end, data.data(), bytes, 0) > 0, "recv"); };
  const Peer echo([&] {
    receive(ends[1]);
    send(ends[1]);
  });
  return fastest(500, [&] {
    send(ends[0]);
    receive(ends[0]);
  });
}

std::size_t copies_of(std::size_t bytes) {
  return std::clamp<std::size_t>((std::size_t{64} << 20) / bytes, 1, 5000);
}

double copy_to_shared(std::size_t bytes) {
  const char* from = map_pages(bytes, MAP_PRIVATE);
  char* to = map_pages(bytes, MAP_SHARED);
  return fastest(copies_of(bytes), [&] {
    std::memcpy(to, from, bytes);
    asm volatile("" ::: "memory");
  });
}

double copy_by_pid(std::size_t bytes) {
  const iovec local{map_pages(bytes, MAP_PRIVATE), bytes};
  const iovec remote{map_pages(bytes, MAP_PRIVATE), bytes};
  const Peer idle([] { ::pause(); });
  return fastest(copies_of(bytes), [&] {
    require(::process_vm_writev(idle.pid(), &local, 1, &remote, 1, 0) > 0, "process_vm_writev");
  });
}

double copy_by_file(std::size_t bytes) {
  const char* from = map_pages(bytes, MAP_PRIVATE);
  const auto to = reinterpret_cast<off_t>(map_pages(bytes, MAP_PRIVATE));
  const Peer idle([] { ::pause(); });
  const int memory = ::open(("/proc/" + std::to_string(idle.pid()) + "/mem").c_str(), O_RDWR);
  return fastest(copies_of(bytes),
                 [&] { require(::pwrite(memory, from, bytes, to) > 0, "pwrite"); });
}

/// On loopback.
class Udp {
 public:
  Udp() {
    socklen_t size = sizeof address_;
    auto* address = reinterpret_cast<sockaddr*>(&address_);
    require(::bind(fd_, address, size) == 0 && ::getsockname(fd_, address, &size) == 0, "bind");
  }

  void set(int level, int option, int value) const {
    require(::setsockopt(fd_, level, option, &value, sizeof value) == 0, "setsockopt");
  }
  void send(const Udp& to, const char* data, std::size_t bytes) const {
    const auto* address = reinterpret_cast<const sockaddr*>(&to.address_);
    require(::sendto(fd_, data, bytes, 0, address, sizeof address_) > 0, "sendto");
  }
  /// `flags` is MSG_DONTWAIT to poll, or 0 to sleep.
  std::size_t receive(char* data, std::size_t bytes, int flags) const {
    for (;;) {
      if (const ssize_t got = ::recv(fd_, data, bytes, flags); got > 0) return got;
    }
  }

 private:
  int fd_ = ::socket(AF_INET, SOCK_DGRAM, 0);
  sockaddr_in address_{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
};

template <int Flags>
double udp_one_way(std::size_t bytes) {
  const Udp near;
  const Udp far;
  std::vector<char> data(bytes);
  const Peer echo([&] { far.send(near, data.data(), far.receive(data.data(), bytes, Flags)); });
  const double trip = fastest(1000, [&] {
    near.send(far, data.data(), bytes);
    near.receive(data.data(), bytes, Flags);
  });
  return trip / 2;
}

constexpr std::size_t packets_per_burst = 15;

/// Two acknowledged bursts are in flight.
template <std::size_t PacketsPerCall>
double udp_stream(std::size_t bytes) {
  const std::size_t burst_bytes = packets_per_burst * bytes;
  const Udp near;
  const Udp far;
  if (PacketsPerCall > 1) {
    near.set(SOL_UDP, UDP_SEGMENT, static_cast<int>(bytes));
    far.set(SOL_UDP, UDP_GRO, 1);
  }
  far.set(SOL_SOCKET, SO_RCVBUF, 4 << 20);
  std::vector<char> data(burst_bytes);
  const Peer sink([&] {
    for (std::size_t got = 0; got < burst_bytes;) {
      got += far.receive(data.data(), burst_bytes, MSG_DONTWAIT);
    }
    far.send(near, data.data(), 1);
  });
  const auto burst = [&] {
    for (std::size_t sent = 0; sent < packets_per_burst; sent += PacketsPerCall) {
      near.send(far, data.data(), PacketsPerCall * bytes);
    }
  };
  burst();
  const double each = fastest(300, [&] {
    burst();
    near.receive(data.data(), 1, MSG_DONTWAIT);
  });
  return each / packets_per_burst;
}

struct Limit {
  const char* name;
  double (*seconds)(std::size_t bytes);
  const char* step;
};

constexpr std::array limits{
    Limit{"cache-line", cache_line, "a cache line changes hands"},
    Limit{"eventfd", eventfd_one_way, "half of a ping-pong between sleepers"},
    Limit{"unix-socket", unix_round_trip, "a round trip between sleepers"},
    Limit{"memcpy", copy_to_shared, "a copy into shared pages"},
    Limit{"process_vm_writev", copy_by_pid, "a copy into another process"},
    Limit{"proc-mem", copy_by_file, "a copy through /proc/PID/mem"},
    Limit{"udp", udp_one_way<MSG_DONTWAIT>, "half of a ping-pong between pollers"},
    Limit{"udp-sleeping", udp_one_way<0>, "half of a ping-pong between sleepers"},
    Limit{"udp-stream", udp_stream<1>, "a packet of a stream"},
    Limit{"udp-stream-gso", udp_stream<packets_per_burst>, "a packet of a stream, 15 to a call"},
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  constexpr std::size_t most_bytes = std::size_t{1} << 30;
  const std::string_view name = argc == 2 || argc == 3 ? argv[1] : "";
  const std::size_t bytes = argc == 3 ? std::strtoull(argv[2], nullptr, 10) : 8;
  const auto* limit = std::ranges::find(bench::limits, name, &bench::Limit::name);
  if (limit == bench::limits.end() || bytes == 0 || bytes > most_bytes) {
    std::fputs("usage: bench-limits NAME [BYTES, from 1 to 2^30; default 8]\n", stderr);
    for (const auto& each : bench::limits)
      std::fprintf(stderr, "  %-18s %s\n", each.name, each.step);
    return 2;
  }
  // A lost datagram would be awaited for ever.
  ::alarm(100);
  std::printf("%.4f us\n", 1e6 * limit->seconds(bytes));
}
