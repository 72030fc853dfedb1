// What it costs to make and destroy objects on the first adapter.
//   bench-control connect PORT              the microseconds of one round
//   bench-control fork PORT MIB             of a fork with 1 GiB in use, and so much registered
//   bench-control register PORT COUNT       of one round beside COUNT regions, and a second thread
//   bench-control regions|qps PORT COUNT    the microseconds for each of COUNT that live at once
// The last two stop before and after making them, until a line comes on the standard input.
#include <malloc.h>
#include <sys/wait.h>

#include <string_view>
#include <thread>
#include <vector>

#include "adapter.hpp"

namespace bench {
namespace {

constexpr std::size_t region_size = 4096;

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

double measure(std::string_view what, const Adapter& adapter, std::size_t count) {
  if (what == "connect") return fastest(200, [&] { destroy(adapter.connected_qp()); });
  if (what == "qps") {
    return seconds_for_each_of(count, [&](std::size_t) { return adapter.connected_qp(); });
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
  const bool many = argc == 4 && (what == "regions" || what == "qps");
  const bool beside = argc == 4 && (what == "register" || what == "fork");
  const std::size_t count = argc == 4 ? std::strtoull(argv[3], nullptr, 10) : 1;
  if (!(single || beside || (many && count != 0)) ||
      count > (what == "fork" ? 1024 : most_objects)) {
    std::fputs("usage: see the head of tools/benchmark/programs/control.cpp\n", stderr);
    return 2;
  }
  const bench::Adapter adapter(static_cast<std::uint8_t>(std::atoi(argv[2])));
  std::printf("%.4f us\n", 1e6 * bench::measure(what, adapter, count));
}
