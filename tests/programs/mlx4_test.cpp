// What only a ConnectX-3 does: its numbers, its error counters and its own doorbell.
#include <endian.h>
#include <infiniband/mlx4dv.h>

#include <atomic>

#include "programs/support/pair.hpp"

namespace programs::mlx4_test {
namespace {

class Mlx4Test : public ConnectedTest {
 protected:
  void SetUp() override {
    ConnectedTest::SetUp();
    if (!port.device.starts_with("mlx4_")) GTEST_SKIP() << "another model";
  }

  /// Expects that `action` adds 1 to each of these counters.
  void expect_counted(const std::vector<std::string>& names, const std::function<void()>& action) {
    std::vector<std::uint64_t> before;
    for (const std::string& name : names) before.push_back(local->device.counter(name));
    action();
    for (std::size_t at = 0; at < names.size(); ++at) {
      EXPECT_EQ(local->device.counter(names[at]), before[at] + 1) << names[at];
    }
  }
};

SCENARIO_SUITE(Mlx4, Mlx4Test, .places = {Where::other_process});

TEST_P(Mlx4, ReportsTheLimitsOfAConnectX3Pro) {
  const ibv_device_attr& limits = local->device.limits;
  EXPECT_EQ(limits.vendor_id, 0x02c9U);
  EXPECT_EQ(limits.vendor_part_id, 4103U);
  EXPECT_EQ(limits.max_qp_wr, 16351);
  EXPECT_EQ(limits.max_sge, 32);
  EXPECT_EQ(limits.max_sge_rd, 30);
  EXPECT_EQ(limits.max_cqe, 4194303);
  EXPECT_EQ(limits.max_qp_rd_atom, 16);
  EXPECT_EQ(limits.max_qp_init_rd_atom, 128);
  EXPECT_EQ(limits.max_srq_wr, 16383);
  EXPECT_EQ(limits.max_srq_sge, 31);
  EXPECT_EQ(limits.atomic_cap, IBV_ATOMIC_HCA);
  EXPECT_EQ(local->device.query_port().max_msg_sz, GiB);
  EXPECT_TRUE(local->device.offers(IBV_QPT_UC) && local->device.offers(IBV_QPT_UD));
}

TEST_P(Mlx4, CountsErrorsByKindAtBothEnds) {
  const auto fail = [&](const Request& request) {
    EXPECT_NE(local->qp.execute(request), IBV_WC_SUCCESS);
  };
  expect_counted({"sq_num_rae", "rq_num_rae"}, [&] {
    fail({IBV_WR_RDMA_WRITE, {local->buffer.segment(0, 1)}});
  });
  expect_counted({"sq_num_wrfe"}, [&] { fail({}); });
  reconnect({});
  expect_counted({"sq_num_lpe"}, [&] { fail({.local = {{1, 1, 1}}}); });
  reconnect({});
  peer->receive(0, 1);
  expect_counted({"sq_num_rire", "rq_num_lle"},
                 [&] { fail({.local = {local->buffer.segment(0, 2)}}); });
  reconnect({.rnr_retries = 0});
  expect_counted({"sq_num_rree", "sq_num_rnr", "rq_num_rnr"}, [&] { fail({}); });
  reconnect(impatient);
  peer->process().kill();
  expect_counted({"sq_num_tree"}, [&] { fail({}); });
}

TEST_P(Mlx4, ServesAnEntryThatAProgramBuildsAndRingsThroughMlx4dv) {
  mlx4dv_qp raw{};
  mlx4dv_obj object{.qp = {local->qp.get(), &raw}};
  must(mlx4dv_init_obj(&object, MLX4DV_OBJ_QP));
  struct Entry {
    mlx4_wqe_ctrl_seg control;
    mlx4_wqe_data_seg data;
  };
  auto& entry = *reinterpret_cast<Entry*>(static_cast<char*>(raw.buf.buf) + raw.sq.offset);
  const ibv_sge source = local->buffer.segment(0, 5000);
  fill(local->buffer.bytes(), 1);
  peer->receive(0, 5000);

  entry.data = {htobe32(source.length), htobe32(source.lkey), htobe64(source.addr)};
  entry.control.srcrb_flags = 0;
  entry.control.fence_size = sizeof entry / 16;
  // On the first lap, a clear top bit hands the entry over.
  std::atomic_ref(entry.control.owner_opcode).store(htobe32(MLX4_OPCODE_SEND));
  std::atomic_ref(*raw.sdb).store(raw.doorbell_qpn);

  EXPECT_EQ(peer->received().byte_len, 5000U);
  EXPECT_TRUE(peer->holds_only(0, 5000, 1));
}

SCENARIO_SUITE(Mlx4Unreliable, Mlx4Test, .types = {IBV_QPT_UC, IBV_QPT_UD});

TEST_P(Mlx4Unreliable, CompletesAnOpcodeThatTheTypeLacksWithAnOperationError) {
  EXPECT_EQ(local->qp.execute({IBV_WR_RDMA_READ, {local->buffer.segment(0, 8)}, peer->remote()}),
            IBV_WC_LOC_QP_OP_ERR);
}

}  // namespace
}  // namespace programs::mlx4_test
