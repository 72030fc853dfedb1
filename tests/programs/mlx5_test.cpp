// The ConnectX-7's limits and counters, and libmlx5's habits.
#include "programs/support/direct.hpp"
#include "programs/support/transcript.hpp"

namespace programs::mlx5_test {
namespace {

using Mlx5 = Mlx5Test;

TEST_F(Mlx5, IsAConnectX7) {
  const Device device;
  EXPECT_EQ(device.limits.vendor_id, 0x02c9U);
  EXPECT_EQ(device.limits.vendor_part_id, 4129U);
  EXPECT_EQ(device.limits.phys_port_cnt, 1);
  EXPECT_EQ(device.limits.max_qp_wr, 32768);
  EXPECT_EQ(device.limits.max_sge, 30);
}

TEST_F(Mlx5, InlineDataOfEveryLengthWrapsAtTheRingsEnd) {
  Pair pair(any_port(), {.capacity = {2, 2, 1, 1, 800}});
  for (std::size_t length = 1; length <= pair.a.qp.capacity.max_inline_data; length += 7) {
    fill(pair.a.buffer.bytes(0, length), length);
    ASSERT_EQ(pair.a.qp.execute({IBV_WR_RDMA_WRITE,
                                 {pair.a.buffer.segment(0, length)},
                                 pair.b.buffer.remote(),
                                 IBV_SEND_SIGNALED | IBV_SEND_INLINE}),
              IBV_WC_SUCCESS);
    ASSERT_TRUE(pair.b.buffer.holds_only(0, length, length));
  }
}

TEST_F(Mlx5, WrCallsAreHeardAlsoAfterAReset) {
  Pair pair(any_port(), {.operations = IBV_QP_EX_WITH_RDMA_WRITE});
  ibv_qp_ex* calls = ibv_qp_to_qp_ex(pair.a.qp.get());
  for (std::size_t life = 1; life <= 2; ++life) {
    fill(pair.a.buffer.bytes(0, 8), life);
    ibv_wr_start(calls);
    calls->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(calls, pair.b.buffer.remote().key, pair.b.buffer.remote().address);
    ibv_wr_set_sge(calls, pair.a.buffer.region->lkey, pair.a.buffer.segment(0, 8).addr, 8);
    must(ibv_wr_complete(calls));
    // A doorbell that is heard has done its work on return.
    ibv_wc completion{};
    ASSERT_EQ(ibv_poll_cq(pair.a.qp->send_cq, 1, &completion), 1);
    EXPECT_TRUE(pair.b.buffer.holds_only(0, 8, life));
    for (Side* side : {&pair.a, &pair.b}) side->qp.move_to(IBV_QPS_RESET);
    connect(pair.a.qp, pair.b.qp);
  }
}

TEST_F(Mlx5, AWideCqeHasTheTimeOfDay) {
  const Device device;
  ibv_cq_init_attr_ex wanted{.cqe = 3, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
  mlx5dv_cq_init_attr wide{.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE, .cqe_size = 128};
  ibv_cq_ex* calls = mlx5dv_create_cq(device.context(), &wanted, &wide);
  const auto cq = own(ibv_cq_ex_to_cq(calls));
  QueuePair one(device, {.send_cq = cq.get()}), other(device);
  connect(one, other);
  const auto now = [] { return std::chrono::system_clock::now().time_since_epoch(); };
  for (std::uint64_t id = 0; id < 10; ++id) {
    const auto before = now();
    one.post({.opcode = IBV_WR_RDMA_WRITE, .id = id});
    ibv_poll_cq_attr none{};
    must(ibv_start_poll(calls, &none));
    const std::chrono::nanoseconds stamp(ibv_wc_read_completion_wallclock_ns(calls));
    EXPECT_EQ(calls->wr_id, id);
    ibv_end_poll(calls);
    // The two clocks are read one after the other.
    EXPECT_GT(stamp, before - 100ms);
    EXPECT_LT(stamp, now() + 100ms);
  }
}

TEST_F(Mlx5, CountersHaveTheNamesOfItsDriver) {
  Pair pair(any_port(), {}, {.rnr_retries = 2});
  const Device& device = pair.a.device;
  const std::array<std::pair<std::string, std::uint64_t>, 4> growth{
      {{"out_of_buffer", 3},
       {"rnr_nak_retry_err", 3},
       {"req_rnr_retries_exceeded", 1},
       {"req_cqe_error", 1}}};
  std::vector<std::uint64_t> before;
  for (const auto& [name, by] : growth) before.push_back(device.counter(name));
  EXPECT_EQ(pair.a.qp.execute({}), IBV_WC_RNR_RETRY_EXC_ERR);
  for (std::size_t at = 0; const auto& [name, by] : growth) {
    EXPECT_EQ(device.counter(name) - before[at++], by) << name;
  }
}

MISTAKE_IF(any_port().device.starts_with("mlx5"), Mistake, AsManySendsAsMaxQpWrOnMlx5) {
  const Device device;
  const auto cq = device.create_cq();
  ibv_qp_init_attr wanted{.send_cq = cq.get(),
                          .recv_cq = cq.get(),
                          .cap = {wrong ? 32768U : 8192U, 1, 1, 1},
                          .qp_type = IBV_QPT_RC};
  EXPECT_EQ(error_of(ibv_create_qp(device.pd(), &wanted)), wrong ? EINVAL : 0);
  if (wrong) expect_told({"max_send_wr is 32768", "blocks of 64 bytes"});
}

}  // namespace
}  // namespace programs::mlx5_test
