// What it costs to make and destroy objects on the first adapter. QPs that it has no room for go to
// the next.
//   bench-control connect PORT              the microseconds of one round
//   bench-control cq PORT ENTRIES           of making and destroying a CQ
//   bench-control churn PORT THREADS        of a QP's life with one write, while all threads do so
//   bench-control exit PORT COUNT           of a short process with one QP, beside COUNT QPs
//   bench-control fork PORT MIB             of a fork with 1 GiB in use, and so much registered
//   bench-control register PORT COUNT       of one round beside COUNT regions, and a second thread
//   bench-control regions|qps PORT COUNT    the microseconds for each of COUNT that live at once
// The last two stop before and after making them, until a line comes on the standard input.
#include <malloc.h>
#include <sys/wait.h>

#include <array>
#include <string_view>
#include <thread>
#include <vector>

#include "adapter.hpp"

namespace bench {
namespace {

constexpr std::size_t region_size = 4096;
constexpr std::size_t qps_of_an_adapter = 125'000;

void destroy(ibv_mr* region) { require(::ibv_dereg_mr(region) == 0, "ibv_dereg_mr"); }
void destroy(ibv_qp* qp) { require(::ibv_destroy_qp(qp) == 0, "ibv_destroy_qp"); }

/// What malloc holds is rdma-core's and this program's, and no part of the adapter's memory.
void stop_at(const char* point) {
  const auto heap = ::mallinfo2();
  std::printf("%s with a heap of %zu\n", point, heap.arena + heap.hblkhd - heap.keepcost);
  std::fflush(stdout);
  std::getchar();
}

template <class Make>
double seconds_for_each_of(std::size_t count, Make make) {
  std::vector<decltype(make(0))> objects(count);
  destroy(make(0));
  stop_at("empty");
  double seconds = seconds_for([&] {
    for (std::size_t i = 0; i < count; ++i) objects[i] = make(i);
  });
  stop_at("full");
  seconds += seconds_for([&] {
    for (auto* object : objects) destroy(object);
  });
  return seconds / static_cast<double>(count);
}

double churn(const Adapter& adapter, std::size_t threads) {
  constexpr std::size_t lives = 4000;
  const auto live = [&] {
    ibv_cq* cq = adapter.cq(16);
    for (std::size_t life = 0; life < lives / threads; ++life) {
      ibv_qp* qp = adapter.qp(cq, cq, 16);
      adapter.connect(qp, qp->qp_num);
      ibv_send_wr request{.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
      ibv_send_wr* bad = nullptr;
      require(::ibv_post_send(qp, &request, &bad) == 0, "ibv_post_send");
      for (ibv_wc completion; ::ibv_poll_cq(cq, 1, &completion) == 0;) {
      }
      destroy(qp);
    }
  };
  return seconds_for([&] {
           std::vector<std::jthread> running;
           while (running.size() < threads) running.emplace_back(live);
         }) /
         lives;
}

/// The daemon clears up after each process while the next one waits for it.
double short_lives(std::uint8_t port, std::size_t count) {
  std::array<int, 2> ready{};
  require(::pipe(ready.data()) == 0, "pipe");
  const Peer holder([&] {
    const Adapter adapter(port);
    for (std::size_t i = 0; i < count; ++i) static_cast<void>(adapter.connected_qp());
    require(::write(ready[1], "", 1) == 1, "write");
    ::pause();
  });
  ::close(ready[1]);
  char sign = 0;
  require(::read(ready[0], &sign, 1) == 1, "the other process");
  return fastest(10, [&] {
    const pid_t child = ::fork();
    if (child == 0) ::_exit(Adapter(port).connected_qp() == nullptr ? 1 : 0);
    int status = 0;
    require(::waitpid(child, &status, 0) == child && status == 0, "a short process");
  });
}

double measure(std::string_view what, std::uint8_t port, std::size_t count) {
  if (what == "exit") return short_lives(port, count);
  const Adapter adapter(port);
  if (what == "churn") return churn(adapter, count);
  if (what == "cq") {
    return fastest(1 + 20'000 / count,
                   [&] { ::ibv_destroy_cq(adapter.cq(static_cast<int>(count))); });
  }
  if (what == "connect") return fastest(200, [&] { destroy(adapter.connected_qp()); });
  if (what == "qps") {
    std::vector adapters{adapter};
    while (adapters.size() * qps_of_an_adapter < count) {
      adapters.emplace_back(port, static_cast<int>(adapters.size()));
    }
    return seconds_for_each_of(
        count, [&](std::size_t i) { return adapters[i / qps_of_an_adapter].connected_qp(); });
  }
  if (what == "fork") {
    char* memory = map_pages(std::size_t{1} << 30, MAP_PRIVATE);
    if (count != 0) static_cast<void>(adapter.region(memory, count << 20));
    return fastest(3, [] {
      const pid_t child = ::fork();
      if (child == 0) ::_exit(0);
      ::waitpid(child, nullptr, 0);
    });
  }
  char* pages = map_pages((count + 1) * region_size, MAP_PRIVATE);
  if (what == "register") {
    std::thread([] { ::pause(); }).detach();
    for (std::size_t i = 1; i <= count; ++i) {
      static_cast<void>(adapter.region(pages + i * region_size, region_size));
    }
    return fastest(2000, [&] { destroy(adapter.region(pages, region_size)); });
  }
  return seconds_for_each_of(
      count, [&](std::size_t i) { return adapter.region(pages + i * region_size, region_size); });
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  constexpr std::size_t most_objects = 1'000'000;
  const std::string_view what = argc > 1 ? argv[1] : "";
  const bool single = argc == 3 && what == "connect";
  const bool many =
      argc == 4 && (what == "regions" || what == "qps" || what == "cq" || what == "churn");
  const bool beside = argc == 4 && (what == "register" || what == "fork" || what == "exit");
  const std::size_t count = argc == 4 ? std::strtoull(argv[3], nullptr, 10) : 1;
  if (!(single || beside || (many && count != 0)) ||
      count > (what == "fork" || what == "churn" ? 1024 : most_objects)) {
    std::fputs("usage: see the head of tools/benchmark/programs/control.cpp\n", stderr);
    return 2;
  }
  const auto port = static_cast<std::uint8_t>(std::atoi(argv[2]));
  std::printf("%.4f us\n", 1e6 * bench::measure(what, port, count));
}
