// Keys whose bytes are those of other keys, and the adapter's own memcpy.
#include <infiniband/mlx5dv.h>

#include "programs/support/features.hpp"

namespace programs::indirect_keys_test {
namespace {

/// `maker` is connected to itself, and changes the keys that `local` and `peer` then use.
class KeyTest : public ConnectedTest {
 protected:
  void SetUp() override {
    ConnectedTest::SetUp();
    if (IsSkipped()) return;
    if (!is_model(local->device, "mlx5")) GTEST_SKIP() << "another model";
    cq = local->device.create_cq();
    ibv_qp_init_attr_ex shape{.send_cq = cq.get(),
                              .recv_cq = cq.get(),
                              .cap = {.max_send_wr = 16, .max_send_sge = 1, .max_inline_data = 128},
                              .qp_type = IBV_QPT_RC,
                              .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                              .pd = local->device.pd(),
                              .send_ops_flags = IBV_QP_EX_WITH_LOCAL_INV};
    mlx5dv_qp_init_attr extras{.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS,
                               .send_ops_flags = MLX5DV_QP_EX_WITH_MR_LIST |
                                                 MLX5DV_QP_EX_WITH_MR_INTERLEAVED |
                                                 MLX5DV_QP_EX_WITH_MEMCPY};
    maker = own(mlx5dv_create_qp(local->device.context(), &shape, &extras));
    QpAddress self = local->qp.address();
    self.number = maker->qp_num;
    for (QpChange step : {local->qp.to_init(), local->qp.to_rtr(self), local->qp.to_rts()}) {
      must(ibv_modify_qp(maker.get(), &step.attributes, step.mask));
    }
  }

  void TearDown() override {
    for (mlx5dv_mkey* key : keys) EXPECT_EQ(mlx5dv_destroy_mkey(key), 0);
  }

  mlx5dv_mkey* new_key(std::uint16_t entries = 4) {
    mlx5dv_mkey_init_attr wanted{local->device.pd(), MLX5DV_MKEY_INIT_ATTR_FLAGS_INDIRECT, entries};
    mlx5dv_mkey* key = mlx5dv_create_mkey(&wanted);
    must(key != nullptr ? 0 : -1);
    return keys.emplace_back(key);
  }

  ibv_wc_status execute(const std::function<void(ibv_qp_ex*, mlx5dv_qp_ex*)>& build) {
    ibv_qp_ex* builder = ibv_qp_to_qp_ex(maker.get());
    ibv_wr_start(builder);
    builder->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
    build(builder, mlx5dv_qp_ex_from_ibv_qp_ex(builder));
    must(ibv_wr_complete(builder));
    return next_completion(cq.get()).status;
  }

  mlx5dv_mkey* list_of(std::vector<ibv_sge> parts, unsigned access = full_access) {
    mlx5dv_mkey* key = new_key();
    EXPECT_EQ(execute([&](ibv_qp_ex*, mlx5dv_qp_ex* qp) {
                mlx5dv_wr_mr_list(qp, key, access, static_cast<std::uint16_t>(parts.size()),
                                  parts.data());
              }),
              IBV_WC_SUCCESS);
    return key;
  }

  ibv_wc_status peer_writes(const mlx5dv_mkey* key, std::uint64_t offset, std::size_t length) {
    return peer->run([length, to = Remote{offset, key->rkey}](Side& side) {
      fill(side.buffer.bytes(0, length), 1);
      return side.qp.execute({IBV_WR_RDMA_WRITE, {side.buffer.segment(0, length)}, to});
    });
  }

  Owned<ibv_cq> cq;
  Owned<ibv_qp> maker;
  std::vector<mlx5dv_mkey*> keys;
};

SCENARIO_SUITE(IndirectKeys, KeyTest, .links = {Link::infiniband}, .places = both_places);

TEST_P(IndirectKeys, AListJoinsRegionsForPeersAndForRequests) {
  const Buffer other(local->device, 2 * page);
  const mlx5dv_mkey* key = list_of({local->buffer.segment(7, 3000), other.segment(100, 5000)});
  EXPECT_EQ(peer_writes(key, 10, 7990), IBV_WC_SUCCESS);
  EXPECT_TRUE(local->buffer.holds_only(17, 2990, 1));
  EXPECT_TRUE(holds(other.bytes(100, 5000), 1, 2990));
  EXPECT_EQ(local->qp.execute({IBV_WR_RDMA_WRITE, {{10, 7990, key->lkey}}, peer->remote(4 * page)}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(peer->holds(4 * page, 7990, 1));
  EXPECT_EQ(peer_writes(key, 11, 7990), IBV_WC_REM_ACCESS_ERR);
}

TEST_P(IndirectKeys, APatternInterleaves) {
  const auto part = [&](std::size_t offset, std::uint32_t length, std::uint32_t skip) {
    const ibv_sge start = local->buffer.segment(offset, length);
    return mlx5dv_mr_interleaved{start.addr, length, skip, start.lkey};
  };
  std::array parts{part(0, 100, 28), part(4 * page, 8, 0)};
  mlx5dv_mkey* key = new_key();
  ASSERT_EQ(execute([&](ibv_qp_ex*, mlx5dv_qp_ex* qp) {
              mlx5dv_wr_mr_interleaved(qp, key, full_access, 50, parts.size(), parts.data());
            }),
            IBV_WC_SUCCESS);
  EXPECT_EQ(peer_writes(key, 0, 50 * 108UL), IBV_WC_SUCCESS);
  for (std::size_t round = 0; round < 50; ++round) {
    EXPECT_TRUE(holds(local->buffer.bytes(round * 128, 100), 1, round * 108));
    EXPECT_TRUE(is_zero(local->buffer.bytes(round * 128 + 100, 28)));
    EXPECT_TRUE(holds(local->buffer.bytes(4 * page + round * 8, 8), 1, round * 108 + 100));
  }
}

TEST_P(IndirectKeys, PointAtEachOtherToADepthOfFour) {
  const mlx5dv_mkey* key = list_of({local->buffer.segment(0, 1000)});
  for (std::uint32_t depth = 2; depth <= 4; ++depth)
    key = list_of({{10, 1000 - 10 * depth, key->lkey}});
  EXPECT_EQ(peer_writes(key, 0, 100), IBV_WC_SUCCESS);
  EXPECT_TRUE(local->buffer.holds_only(30, 100, 1));
  EXPECT_EQ(peer_writes(list_of({{0, 100, key->lkey}}), 0, 100), IBV_WC_REM_ACCESS_ERR);
}

TEST_P(IndirectKeys, EndWithTheirRegions) {
  Buffer other(local->device, page);
  const mlx5dv_mkey* key = list_of({other.segment(0, 100)});
  other.region.reset();
  EXPECT_EQ(peer_writes(key, 0, 100), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(is_zero(other.bytes()));
}

TEST_P(IndirectKeys, EndWhenInvalidated) {
  const mlx5dv_mkey* key = list_of({local->buffer.segment(0, 100)});
  EXPECT_EQ(execute([&](ibv_qp_ex* qp, mlx5dv_qp_ex*) { ibv_wr_local_inv(qp, key->rkey); }),
            IBV_WC_SUCCESS);
  EXPECT_EQ(peer_writes(key, 0, 100), IBV_WC_REM_ACCESS_ERR);
}

TEST_P(IndirectKeys, MemcpyCopiesBetweenKeys) {
  const Buffer target(local->device, 4 * page);
  const mlx5dv_mkey* key = list_of({target.segment(5, 10000)});
  fill(local->buffer.bytes(0, 10001), 1);
  const auto copy = [&](std::size_t length) {
    return execute([&](ibv_qp_ex* builder, mlx5dv_qp_ex* qp) {
      const ibv_sge from = local->buffer.segment(0, length);
      builder->wr_flags = IBV_SEND_SIGNALED;
      mlx5dv_wr_memcpy(qp, key->lkey, 0, from.lkey, from.addr, length);
    });
  };
  EXPECT_EQ(copy(10000), IBV_WC_SUCCESS);
  EXPECT_EQ(copy(10001), IBV_WC_LOC_PROT_ERR);
  EXPECT_TRUE(target.holds_only(5, 10000, 1));
}

}  // namespace
}  // namespace programs::indirect_keys_test
