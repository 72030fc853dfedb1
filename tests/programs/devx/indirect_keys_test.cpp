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

/// Streams are copied in batches, by the addresses of a region.
TEST_P(IndirectKeys, TakeAStreamOfWritesAndOneOfReads) {
  constexpr std::size_t length = 40, count = 1500, half = count / 2 * length + length / 2;
  const mlx5dv_mkey* key =
      list_of({local->buffer.segment(128 * KiB, half), local->buffer.segment(3, 2 * half)});
  const auto stream = [&](ibv_wr_opcode opcode, std::size_t start) {
    peer->run([=, rkey = key->rkey](Side& side) {
      constexpr std::size_t per_list = 50;
      for (std::size_t first = 0; first < count; first += per_list) {
        std::vector<Request> list;
        for (std::size_t at = first * length; list.size() < per_list; at += length) {
          list.push_back({opcode, {side.buffer.segment(start + at, length)}, {at, rkey}, 0});
        }
        list.back().flags = IBV_SEND_SIGNALED;
        side.qp.post_chain(list);
        ASSERT_EQ(side.qp.sent().status, IBV_WC_SUCCESS);
      }
    });
  };
  // Plain writes first, since a QP has to find them costly before it makes batches.
  peer->fill(0, count * length, 1);
  for (int times = 0; times < 3; ++times) {
    peer->run([to = local->buffer.remote(200 * KiB)](Side& side) {
      EXPECT_EQ(side.qp.execute({IBV_WR_RDMA_WRITE, {side.buffer.segment(0, 8)}, to}),
                IBV_WC_SUCCESS);
    });
  }
  stream(IBV_WR_RDMA_WRITE, 0);
  EXPECT_TRUE(holds(local->buffer.bytes(128 * KiB, half), 1));
  EXPECT_TRUE(holds(local->buffer.bytes(3, count * length - half), 1, half));
  stream(IBV_WR_RDMA_READ, 128 * KiB);
  EXPECT_TRUE(peer->holds(128 * KiB, count * length, 1));
}

/// A receiver that polls gets its datagrams by receive slots.
TEST_P(IndirectKeys, PartADatagramFromItsGrh) {
  constexpr std::size_t length = 100, payload_at = 2 * KiB;
  const mlx5dv_mkey* key =
      list_of({local->buffer.segment(0, grh_bytes), local->buffer.segment(payload_at, length)});
  QueuePair qp(local->device, {.type = IBV_QPT_UD});
  Peer sender(port, {.type = IBV_QPT_UD}, GetParam().where);
  sender.connect(qp, {.global = true});
  for (std::size_t seed = 1; seed <= 30; ++seed) {
    std::ranges::fill(local->buffer.bytes(), 0);
    qp.receive({{0, grh_bytes + length, key->lkey}});
    ibv_wc none{};
    for (int polls = 0; polls < 20'000; ++polls) ASSERT_EQ(ibv_poll_cq(qp->recv_cq, 1, &none), 0);
    sender.fill(0, length, seed);
    sender.run([](Side& side) {
      EXPECT_EQ(side.qp.execute({.local = {side.buffer.segment(0, length)}}), IBV_WC_SUCCESS);
    });
    ASSERT_EQ(qp.received().status, IBV_WC_SUCCESS);
    ASSERT_EQ(local->buffer.data()[0] >> 4, 6) << "the GRH's version";
    ASSERT_TRUE(is_zero(local->buffer.bytes(grh_bytes, payload_at - grh_bytes)));
    ASSERT_TRUE(holds(local->buffer.bytes(payload_at, length), seed));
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
