// What it costs to make and destroy objects on the first adapter.
//   bench-control register|connect PORT     the microseconds of one round
//   bench-control regions|qps PORT COUNT    the microseconds for each of COUNT that live at once
// The last two stop before and after making them, until a line comes on the standard input.
#include <malloc.h>

#include <string_view>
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
  char* pages = map_pages(count * region_size, MAP_PRIVATE);
  if (what == "register")
    return fastest(2000, [&] { destroy(adapter.region(pages, region_size)); });
  return seconds_for_each_of(
      count, [&](std::size_t i) { return adapter.region(pages + i * region_size, region_size); });
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  constexpr std::size_t most_objects = 1'000'000;
  const std::string_view what = argc > 1 ? argv[1] : "";
  const bool single = argc == 3 && (what == "register" || what == "connect");
  const bool many = argc == 4 && (what == "regions" || what == "qps");
  const std::size_t count = many ? std::strtoull(argv[3], nullptr, 10) : 1;
  if ((!single && !many) || count == 0 || count > most_objects) {
    std::fputs(
        "usage: bench-control register|connect PORT\n"
        "       bench-control regions|qps PORT COUNT (from 1 to 1000000)\n",
        stderr);
    return 2;
  }
  const bench::Adapter adapter(static_cast<std::uint8_t>(std::atoi(argv[2])));
  std::printf("%.4f us\n", 1e6 * bench::measure(what, adapter, count));
}
