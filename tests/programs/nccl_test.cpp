// What NCCL 2.30 asks of an adapter, in its order (src/transport/net_ib/). NCCL itself needs a GPU.
#include <dlfcn.h>

#include <filesystem>

#include "programs/support/direct.hpp"

namespace programs::nccl_test {
namespace {

using Nccl = Mlx5Test;

/// It takes any other errno for support, and would then register GPU memory.
bool says_unsupported(int error) { return error == EOPNOTSUPP || error == EPROTONOSUPPORT; }

TEST_F(Nccl, FindsAnMlx5WithItsSpeedAndPlaceAndNoWayToGpuMemory) {
  const Device device;
  EXPECT_TRUE(mlx5dv_is_supported(device.context()->device));
  const ibv_port_attr port = device.query_port();
  EXPECT_EQ(port.state, IBV_PORT_ACTIVE);
  // Four lanes of NDR.
  EXPECT_EQ(port.active_speed, 128);
  EXPECT_EQ(port.active_width, 2);
  ibv_gid second{};
  EXPECT_EQ(ibv_query_gid(device.context(), 1, 1, &second), 0);

  EXPECT_TRUE(says_unsupported(error_of(ibv_reg_dmabuf_mr(device.pd(), 0, 0, 0, -1, 0))));
  // Only in current releases. If it looked supported, a failed next probe would end the transport.
  using Register = ibv_mr*(ibv_pd*, std::uint64_t, std::size_t, std::uint64_t, int, int, int);
  if (void* found = ::dlsym(RTLD_DEFAULT, "mlx5dv_reg_dmabuf_mr")) {
    EXPECT_TRUE(says_unsupported(
        error_of(reinterpret_cast<Register*>(found)(device.pd(), 0, 0, 0, -1, 0, 0))));
  }
  // It overwrites the function's number with 0, and merges the devices that then agree.
  const auto place =
      std::filesystem::canonical("/sys/class/infiniband/" + device.port.device + "/device");
  EXPECT_TRUE(place.string().ends_with("00.0")) << place;
}

TEST_F(Nccl, MovesDataByWritesAndEndsEachStepWithAnImmediateThatMayBeEmpty) {
  Pair pair(any_port(), {.capacity = {512, 256, 1, 1, 0}});
  auto& [sender, receiver] = pair;
  ibv_ece options{};
  must(ibv_query_ece(sender.qp.get(), &options));
  EXPECT_EQ(ibv_set_ece(sender.qp.get(), &options), EOPNOTSUPP);
  const Mapping staging(64 * KiB);
  const auto region = own(ibv_reg_mr_iova2(receiver.device.pd(), staging.data(), staging.size(),
                                           reinterpret_cast<std::uintptr_t>(staging.data()),
                                           full_access | IBV_ACCESS_RELAXED_ORDERING));
  for (std::uint32_t step = 1; step <= 600; ++step) {
    const std::uint32_t length = step % 3 * 10000;
    fill(sender.buffer.bytes(0, length), step);
    receiver.qp.receive({}, step);
    sender.qp.post_chain(
        {{IBV_WR_RDMA_WRITE, {sender.buffer.segment(0, length)}, remote_of(*region), 0},
         {IBV_WR_RDMA_WRITE_WITH_IMM, {}, {}, IBV_SEND_SIGNALED, step, length}});
    const ibv_wc arrival = expect_completion(receiver.qp->recv_cq, step);
    ASSERT_EQ(arrival.imm_data, length);
    ASSERT_TRUE(holds(staging.bytes(0, length), step));
    expect_completion(sender.qp->send_cq, step);
  }
}

}  // namespace
}  // namespace programs::nccl_test
