// What it costs to make and destroy objects on the first adapter.
//   bench-control register|connect PORT     the microseconds of one round
//   bench-control regions|qps PORT COUNT    the microseconds for each of COUNT that live at once
// The last two stop before and after making them, until a line comes on the standard input.
#include <infiniband/verbs.h>
#include <malloc.h>

#include <string_view>
#include <vector>

#include "timing.hpp"

namespace bench {
namespace {

constexpr std::size_t region_size = 4096;

/// Its objects go with the process.
class Adapter {
 public:
  explicit Adapter(std::uint8_t port) : port_(port) {
    ibv_device** devices = ::ibv_get_device_list(nullptr);
    require(devices != nullptr && devices[0] != nullptr, "ibv_get_device_list");
    ibv_context* context = ::ibv_open_device(devices[0]);
    require(context != nullptr, "ibv_open_device");
    ibv_port_attr attributes{};
    require(ibv_query_port(context, port, &attributes) == 0, "ibv_query_port");
    self_ = {.dlid = attributes.lid, .port_num = port};
    if (attributes.link_layer == IBV_LINK_LAYER_ETHERNET) {
      self_.is_global = 1;
      self_.grh.hop_limit = 1;
      require(::ibv_query_gid(context, port, 0, &self_.grh.dgid) == 0, "ibv_query_gid");
    }
    domain_ = ::ibv_alloc_pd(context);
    cq_ = ::ibv_create_cq(context, 16, nullptr, nullptr, 0);
    require(domain_ != nullptr && cq_ != nullptr, "ibv_create_cq");
  }

  [[nodiscard]] ibv_mr* region(char* page) const {
    ibv_mr* made =
        ibv_reg_mr(domain_, page, region_size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    require(made != nullptr, "ibv_reg_mr");
    return made;
  }

  /// An RC QP that is ready to send to itself.
  [[nodiscard]] ibv_qp* connected_qp() const {
    ibv_qp_init_attr shape{
        .send_cq = cq_, .recv_cq = cq_, .cap = {16, 16, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    ibv_qp* qp = ::ibv_create_qp(domain_, &shape);
    require(qp != nullptr, "ibv_create_qp");
    ibv_qp_attr wanted{.path_mtu = IBV_MTU_1024,
                       .dest_qp_num = qp->qp_num,
                       .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                       .ah_attr = self_,
                       .max_rd_atomic = 1,
                       .max_dest_rd_atomic = 1,
                       .min_rnr_timer = 12,
                       .port_num = port_,
                       .timeout = 14,
                       .retry_cnt = 7,
                       .rnr_retry = 7};
    const auto enter = [&](ibv_qp_state state, int mask) {
      wanted.qp_state = state;
      errno = ::ibv_modify_qp(qp, &wanted, IBV_QP_STATE | mask);
      require(errno == 0, "ibv_modify_qp");
    };
    enter(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    enter(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    enter(IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                           IBV_QP_MAX_QP_RD_ATOMIC);
    return qp;
  }

 private:
  std::uint8_t port_;
  ibv_ah_attr self_{};
  ibv_pd* domain_ = nullptr;
  ibv_cq* cq_ = nullptr;
};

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
  if (what == "register") return fastest(2000, [&] { destroy(adapter.region(pages)); });
  return seconds_for_each_of(
      count, [&](std::size_t i) { return adapter.region(pages + i * region_size); });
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
