// `bench-direct PORT [polling]` prints the median microseconds that an mlx5 takes over a write that
// is posted with stores alone, after a pause. With `polling` there is no userfaultfd, as in Docker.
#include <infiniband/mlx5dv.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <thread>

#include "adapter.hpp"

namespace bench {
namespace {

void refuse_userfaultfd() {
  std::array<sock_filter, 4> filter{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                     BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 1, 0),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)}};
  const sock_fprog program{filter.size(), filter.data()};
  require(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
              ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0,
          "seccomp");
}

double median_start(std::uint8_t port) {
  struct Write {
    mlx5_wqe_ctrl_seg control;
    mlx5_wqe_raddr_seg remote;
    mlx5_wqe_data_seg data;
  };
  const Adapter adapter(port);
  ibv_qp* qp = adapter.connected_qp();
  mlx5dv_qp rings{};
  mlx5dv_obj object{.qp = {qp, &rings}};
  require(::mlx5dv_init_obj(&object, MLX5DV_OBJ_QP) == 0, "mlx5dv_init_obj");
  char* bytes = map_pages(2, MAP_PRIVATE);
  const ibv_mr* region = adapter.region(bytes, 2);
  const auto address = reinterpret_cast<std::uint64_t>(bytes);

  constexpr std::uint16_t posts = 15;
  std::array<double, posts> seconds{};
  for (std::uint16_t index = 0; index < posts; ++index) {
    // Pauses of one length would keep step with the daemon's looks.
    std::this_thread::sleep_for(std::chrono::microseconds(30'000 + 137 * index));
    auto* wqe = reinterpret_cast<Write*>(static_cast<char*>(rings.sq.buf) +
                                         std::size_t{index} * rings.sq.stride);
    mlx5dv_set_ctrl_seg(&wqe->control, index, MLX5_OPCODE_RDMA_WRITE, 0, qp->qp_num, 0, 3, 0, 0);
    wqe->remote = {htobe64(address + 1), htobe32(region->rkey), 0};
    mlx5dv_set_data_seg(&wqe->data, 1, region->lkey, address);
    const char sent = ++bytes[0];
    seconds[index] = seconds_for([&] {
      std::atomic_ref(rings.dbrec[MLX5_SND_DBR]).store(htobe32(index + 1U));
      std::atomic_ref(*static_cast<std::uint64_t*>(rings.bf.reg))
          .store(*reinterpret_cast<std::uint64_t*>(wqe));
      while (std::atomic_ref(bytes[1]).load() != sent) {
      }
    });
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  if (argc < 2) {
    std::fputs("usage: bench-direct PORT [polling]\n", stderr);
    return 2;
  }
  if (argc > 2) bench::refuse_userfaultfd();
  const auto port = static_cast<std::uint8_t>(std::strtoul(argv[1], nullptr, 10));
  std::printf("%.4f us\n", 1e6 * bench::median_start(port));
}
