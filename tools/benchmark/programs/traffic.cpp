// Traffic between two processes in shapes that perftest lacks. Each prints one message's
// microseconds.
//   bench-traffic pingpong PORT BYTES             one way, on buffers from malloc
//   bench-traffic writes|reads PORT BYTES [polled|gathered]
//       a stream of them, with gaps between their bytes. Their target may be polling, or they have
//       16 SGEs each
//   bench-traffic stream PORT BYTES WORKING_SET   sends through so many bytes; the receiver reads
//   bench-traffic writers PORT THREADS [contexts]
//       8-byte writes to shared files. Each thread has a QP, and with `contexts` a context too.
#include <sys/socket.h>

#include <array>
#include <functional>
#include <numeric>
#include <string_view>
#include <thread>
#include <vector>

#include "adapter.hpp"

namespace bench {
namespace {

constexpr std::uint32_t depth = 256;
constexpr std::size_t signal_every = 64;
constexpr std::uint32_t most_segments = 16;

/// One end of a connection to the other process.
class End {
 public:
  End(const Adapter& adapter, int socket, char* buffer, std::size_t size,
      std::uint32_t segments = 1)
      : segments_(segments),
        buffer_(buffer),
        region_(adapter.region(buffer, size)),
        qp_(adapter.qp(adapter.cq(depth), adapter.cq(depth), depth, segments)) {
    peer_ = exchange(socket, {qp_->qp_num, region_->rkey, reinterpret_cast<std::uint64_t>(buffer)});
    adapter.connect(qp_, peer_.qp);
    exchange(socket, {});
  }

  void post_receive(std::size_t offset, std::size_t size) const {
    ibv_sge segment = segment_at(offset, size);
    ibv_recv_wr request{.wr_id = offset, .sg_list = &segment, .num_sge = 1};
    ibv_recv_wr* bad = nullptr;
    require(::ibv_post_recv(qp_, &request, &bad) == 0, "ibv_post_recv");
  }

  /// The offset of what has arrived.
  [[nodiscard]] std::size_t receive() const { return await(qp_->recv_cq); }

  void post(ibv_wr_opcode opcode, std::size_t offset, std::size_t size) {
    const bool signaled = ++posted_ % signal_every == 0;
    std::array<ibv_sge, most_segments> list;
    const std::size_t part = size / segments_;
    for (std::uint32_t i = 0; i < segments_; ++i) list[i] = segment_at(offset + i * part, part);
    ibv_send_wr request{.sg_list = list.data(),
                        .num_sge = static_cast<int>(segments_),
                        .opcode = opcode,
                        .send_flags = signaled ? unsigned{IBV_SEND_SIGNALED} : 0U};
    request.wr.rdma = {peer_.address + offset, peer_.rkey};
    ibv_send_wr* bad = nullptr;
    require(::ibv_post_send(qp_, &request, &bad) == 0, "ibv_post_send");
    if (signaled) await(qp_->send_cq);
  }

 private:
  struct Card {
    std::uint32_t qp, rkey;
    std::uint64_t address;
  };

  static Card exchange(int socket, Card card) {
    require(::write(socket, &card, sizeof card) == sizeof card &&
                ::read(socket, &card, sizeof card) == sizeof card,
            "the other process");
    return card;
  }

  static std::uint64_t await(ibv_cq* cq) {
    ibv_wc completion;
    while (::ibv_poll_cq(cq, 1, &completion) == 0) {
    }
    require(completion.status == IBV_WC_SUCCESS, ::ibv_wc_status_str(completion.status));
    return completion.wr_id;
  }

  [[nodiscard]] ibv_sge segment_at(std::size_t offset, std::size_t size) const {
    return {reinterpret_cast<std::uint64_t>(buffer_ + offset), static_cast<std::uint32_t>(size),
            region_->lkey};
  }

  std::uint32_t segments_;
  char* buffer_;
  ibv_mr* region_;
  ibv_qp* qp_;
  Card peer_{};
  std::size_t posted_ = 0;
};

using Role = std::function<double(int socket, bool leads)>;

/// Runs `role` in two processes. The one that does not lead must never return.
double in_two_processes(const Role& role) {
  std::array<int, 2> sockets{};
  require(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()) == 0, "socketpair");
  const Peer follower([&] { role(sockets[1], false); });
  return role(sockets[0], true);
}

/// As most programs have it: in use, from malloc, in a process with a second thread.
End ordinary_end(const Adapter& adapter, int socket, std::size_t size, std::uint32_t segments = 1) {
  std::thread([] { ::pause(); }).detach();
  return {adapter, socket, static_cast<char*>(std::memset(std::malloc(size), 1, size)), size,
          segments};
}

double pingpong(std::uint8_t port, std::size_t size) {
  return in_two_processes([&](int socket, bool leads) {
    const Adapter adapter(port);
    End end = ordinary_end(adapter, socket, 2 * size);
    for (std::uint32_t i = 0; i < depth; ++i) end.post_receive(size, size);
    const auto hear = [&] { end.post_receive(end.receive(), size); };
    while (!leads) {
      hear();
      end.post(IBV_WR_SEND, 0, size);
    }
    const double trip = fastest(2000, [&] {
      end.post(IBV_WR_SEND, 0, size);
      hear();
    });
    return trip / 2;
  });
}

double one_sided(ibv_wr_opcode opcode, std::uint8_t port, std::size_t size, std::string_view how) {
  const std::size_t stride = size + 8;
  return in_two_processes([&](int socket, bool leads) {
    const Adapter adapter(port);
    End end =
        ordinary_end(adapter, socket, signal_every * stride, how == "gathered" ? most_segments : 1);
    while (!leads) how == "polled" ? void(end.receive()) : void(::pause());
    std::size_t sent = 0;
    return fastest((size < 4096 ? 100 : 4) * signal_every,
                   [&] { end.post(opcode, sent++ % signal_every * stride, size); });
  });
}

double stream(std::uint8_t port, std::size_t size, std::size_t working_set) {
  const std::size_t slots = std::clamp<std::size_t>(working_set / size, 1, depth);
  return in_two_processes([&](int socket, bool leads) {
    const Adapter adapter(port);
    char* buffer = map_pages(slots * size, MAP_PRIVATE);
    End end(adapter, socket, buffer, slots * size);
    for (std::size_t slot = 0; slot < slots; ++slot)
      end.post_receive(slot * size, leads ? 0 : size);
    // An empty message answers each, so that no send meets a missing receive.
    while (!leads) {
      const std::size_t offset = end.receive();
      const auto* words = reinterpret_cast<const std::uint64_t*>(buffer + offset);
      const std::uint64_t sum = std::reduce(words, words + size / sizeof *words);
      asm volatile("" : : "r"(sum));
      end.post_receive(offset, size);
      end.post(IBV_WR_SEND, 0, 0);
    }
    std::size_t sent = 0;
    return fastest(2 * slots, [&] {
      if (sent >= slots) end.post_receive(end.receive(), 0);
      end.post(IBV_WR_SEND, sent++ % slots * size, size);
    });
  });
}

/// Peers reach these pages by pointer.
char* map_shared_file(std::size_t bytes) {
  const int file = ::memfd_create("bench", 0);
  require(::ftruncate(file, static_cast<off_t>(bytes)) == 0, "ftruncate");
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(memory != MAP_FAILED, "mmap");
  return static_cast<char*>(memory);
}

double writers(std::uint8_t port, std::size_t threads, bool own_contexts) {
  constexpr std::size_t page = 4096;
  constexpr std::size_t writes = 3'000'000;
  return in_two_processes([&](int socket, bool leads) {
    const Adapter adapter(port);
    struct alignas(128) Apart {
      End end;
    };
    std::vector<Apart> ends;
    ends.reserve(threads);
    while (ends.size() < threads) {
      ends.push_back(
          {End(own_contexts ? Adapter(port) : adapter, socket, map_shared_file(page), page)});
    }
    while (!leads) ::pause();
    const double seconds = seconds_for([&] {
      std::vector<std::jthread> running;
      for (Apart& each : ends) {
        running.emplace_back([&end = each.end, last = running.size() % 2 == 1] {
          pin(last);
          for (std::size_t i = 0; i < writes; ++i) end.post(IBV_WR_RDMA_WRITE, 0, 8);
        });
      }
    });
    return seconds / static_cast<double>(threads * writes);
  });
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  const auto word = [&](int at) { return std::string_view(at < argc ? argv[at] : ""); };
  const auto number = [&](int at) { return std::strtoull(word(at).data(), nullptr, 10); };
  const auto port = static_cast<std::uint8_t>(number(2));
  constexpr std::size_t most = std::size_t{1} << 28;
  const bool in_range = port != 0 && number(3) != 0 && number(3) <= most;
  double seconds = 0;
  if (in_range && word(1) == "pingpong") {
    seconds = bench::pingpong(port, number(3));
  } else if (in_range && (word(1) == "writes" || word(1) == "reads")) {
    seconds = bench::one_sided(word(1) == "reads" ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, port,
                               number(3), word(4));
  } else if (in_range && word(1) == "stream") {
    seconds = bench::stream(port, number(3), number(4));
  } else if (in_range && word(1) == "writers" && number(3) <= 64) {
    seconds = bench::writers(port, number(3), word(4) == "contexts");
  } else {
    std::fputs("usage: see the head of tools/benchmark/programs/traffic.cpp\n", stderr);
    return 2;
  }
  std::printf("%.4f us\n", 1e6 * seconds);
}
