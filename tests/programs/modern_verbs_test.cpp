// What only newer devices offer: ibv_wr_* posting, atomic write, flush, on-demand paging and
// resizing an SRQ.
#include <endian.h>

#include "programs/support/pair.hpp"

namespace programs::modern_verbs_test {
namespace {

constexpr std::uint64_t usual_operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM |
                                           IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ;

// Flush is newer than the headers that the tests are built with.
constexpr std::uint64_t with_flush = 1U << 11;
constexpr unsigned may_flush = 1U << 8, may_flush_persistently = 1U << 9;
constexpr std::uint8_t global = 1, persistent = 2, range = 0, whole_region = 1;
constexpr int flush_completed = 8;
using Flush = void (*)(ibv_qp_ex*, std::uint32_t rkey, std::uint64_t address, std::size_t length,
                       std::uint8_t placement, std::uint8_t level);

class BuilderTest : public ConnectedTest {
 protected:
  /// Replaces both ends, if the device offers these operations.
  bool connect_with(std::uint64_t operations, const QpSettings& settings = {}) {
    ibv_qp_init_attr_ex shape{.send_cq = local->qp->send_cq,
                              .recv_cq = local->qp->recv_cq,
                              .cap = {1, 1, 1, 1, 0},
                              .qp_type = type(),
                              .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                              .pd = local->device.pd(),
                              .send_ops_flags = operations};
    if (error_of(ibv_create_qp_ex(local->device.context(), &shape)) != 0) return false;
    reconnect(settings, {.operations = operations});
    return true;
  }

  /// Posts what `build` builds, and gives the next completion.
  ibv_wc execute(const std::function<void(ibv_qp_ex*)>& build) {
    ibv_qp_ex* qp = ibv_qp_to_qp_ex(local->qp.get());
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    build(qp);
    must(ibv_wr_complete(qp));
    return local->qp.sent();
  }

  ibv_wc write_atomically(Remote to, std::uint64_t value) {
    return execute([&](ibv_qp_ex* qp) { ibv_wr_atomic_write(qp, to.key, to.address, &value); });
  }

  ibv_wc flush(Remote at, std::size_t length, std::uint8_t placement, std::uint8_t level) {
    return execute([&](ibv_qp_ex* qp) {
      const auto call = *reinterpret_cast<Flush*>(&qp->wr_atomic_write + 1);
      call(qp, at.key, at.address, length, placement, level);
    });
  }
};

SCENARIO_SUITE(Builders, BuilderTest, .links = {Link::roce}, .places = {Where::other_process});

TEST_P(Builders, PostABatchInOrderAndNothingThatWasAborted) {
  if (!connect_with(usual_operations)) GTEST_SKIP() << "no ibv_wr_* calls";
  fill(local->buffer.bytes(0, 3000), 1);
  peer->receive(8 * KiB, 100, 7);
  const Remote target = peer->remote();
  const std::array pieces{local->buffer.segment(0, 10), local->buffer.segment(10, 2990)};

  ibv_qp_ex* aborted = ibv_qp_to_qp_ex(local->qp.get());
  ibv_wr_start(aborted);
  ibv_wr_send(aborted);
  ibv_wr_abort(aborted);
  const ibv_wc read = execute([&](ibv_qp_ex* qp) {
    qp->wr_flags = 0;
    ibv_wr_rdma_write(qp, target.key, target.address);
    ibv_wr_set_sge_list(qp, pieces.size(), pieces.data());
    ibv_wr_send_imm(qp, htobe32(0x01020304));
    ibv_wr_set_inline_data(qp, local->buffer.data(), 40);
    qp->wr_id = 3;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_read(qp, target.key, target.address);
    ibv_wr_set_sge(qp, local->buffer.region->lkey, local->buffer.remote(8 * KiB).address, 3000);
  });
  EXPECT_EQ(std::tuple(read.status, read.opcode, read.wr_id, read.byte_len),
            std::tuple(IBV_WC_SUCCESS, IBV_WC_RDMA_READ, 3U, 3000U));
  EXPECT_TRUE(holds(local->buffer.bytes(8 * KiB, 3000), 1));
  const ibv_wc received = peer->received();
  EXPECT_EQ(std::tuple(received.wr_id, received.byte_len, be32toh(received.imm_data)),
            std::tuple(7U, 40U, 0x01020304U));
  EXPECT_TRUE(peer->holds(8 * KiB, 40, 1));
}

TEST_P(Builders, WriteAnAlignedWordAtomically) {
  if (!connect_with(IBV_QP_EX_WITH_ATOMIC_WRITE)) GTEST_SKIP() << "no atomic write";
  std::uint64_t value = 0;
  fill({reinterpret_cast<std::uint8_t*>(&value), sizeof value}, 5);
  const ibv_wc done = write_atomically(peer->remote(64), value);
  EXPECT_EQ(std::tuple(done.status, done.opcode), std::tuple(IBV_WC_SUCCESS, IBV_WC_ATOMIC_WRITE));
  EXPECT_EQ(write_atomically(peer->remote(132), value).status, IBV_WC_REM_INV_REQ_ERR);
  EXPECT_TRUE(peer->holds_only(64, 8, 5));

  connect_with(IBV_QP_EX_WITH_ATOMIC_WRITE);
  EXPECT_EQ(write_atomically(peer->remote(Side::buffer_size), value).status, IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(peer->is_untouched());
}

SCENARIO_SUITE(Flushes, BuilderTest, .links = {Link::roce});

TEST_P(Flushes, NeedTheirKindOfAccessOnTheQpAndTheRegion) {
  if (!connect_with(with_flush)) GTEST_SKIP() << "no flush";
  const auto status_of = [&](unsigned of_qp, unsigned of_region, std::size_t length,
                             std::uint8_t placement, std::uint8_t level) {
    connect_with(with_flush, {.access = of_qp});
    const Buffer target(*peer->run([](Side& side) { return &side.device; }), page, of_region);
    const ibv_wc done = flush(target.remote(), length, placement, level);
    EXPECT_TRUE(done.status != IBV_WC_SUCCESS || int{done.opcode} == flush_completed);
    return done.status;
  };
  const unsigned both = may_flush | may_flush_persistently;
  EXPECT_EQ(status_of(both, may_flush, page, global, range), IBV_WC_SUCCESS);
  EXPECT_EQ(status_of(both, may_flush, page + 1, global, whole_region), IBV_WC_SUCCESS);
  EXPECT_EQ(status_of(both, may_flush, page + 1, global, range), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(status_of(both, may_flush, page, persistent, range), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(status_of(both, full_access, page, global, range), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(status_of(full_access, may_flush, page, global, range), IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(status_of(both, may_flush, page, 0, range), IBV_WC_LOC_QP_OP_ERR);
  EXPECT_EQ(error_of(ibv_reg_mr(local->device.pd(), local->buffer.data(), page, both)), EOPNOTSUPP);
}

bool pages_on_demand(const Device& device) {
  ibv_device_attr_ex limits{};
  must(ibv_query_device_ex(device.context(), nullptr, &limits));
  return (limits.odp_caps.general_caps & IBV_ODP_SUPPORT_IMPLICIT) != 0;
}

Request write_of(const Side& side, std::size_t length, Remote to) {
  return {.opcode = IBV_WR_RDMA_WRITE, .local = {side.buffer.segment(0, length)}, .remote = to};
}

constexpr unsigned on_demand = full_access | IBV_ACCESS_ON_DEMAND;

TEST(OnDemandPaging, IsRefusedUnlessItIsAdvertised) {
  const Device device;
  const Mapping memory(page);
  EXPECT_EQ(error_of(ibv_reg_mr(device.pd(), memory.data(), page, on_demand)),
            pages_on_demand(device) ? 0 : EOPNOTSUPP);
}

TEST(OnDemandPaging, FollowsWhatIsMappedAtTheMoment) {
  Pair pair;
  if (!pages_on_demand(pair.b.device)) GTEST_SKIP() << "no on-demand paging";
  const Mapping memory(2 * page);
  must(::mprotect(memory.data(), memory.size(), PROT_NONE));
  const auto region = pair.b.device.register_memory(memory.bytes(), on_demand);
  fill(pair.a.buffer.bytes(0, page), 1);
  for (int round = 0; round < 2; ++round) {
    ASSERT_EQ(::mmap(memory.data(), memory.size(), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
              memory.data());
    EXPECT_EQ(pair.a.qp.execute(write_of(pair.a, page, remote_of(*region) + 5)), IBV_WC_SUCCESS);
    EXPECT_TRUE(holds(memory.bytes(5, page), 1));
  }
  must(::mprotect(memory.data(), memory.size(), PROT_READ));
  EXPECT_EQ(pair.a.qp.execute(write_of(pair.a, 5, remote_of(*region))), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(is_zero(memory.bytes(0, 5)));
}

TEST(OnDemandPaging, CoversTheWholeAddressSpaceWithOneImplicitRegion) {
  Pair pair;
  if (!pages_on_demand(pair.a.device)) GTEST_SKIP() << "no on-demand paging";
  const auto all = own(ibv_reg_mr(pair.a.device.pd(), nullptr, SIZE_MAX, on_demand));
  std::vector<std::uint8_t> later(100);
  fill(later, 2);
  Request request{.opcode = IBV_WR_RDMA_WRITE,
                  .local = {{reinterpret_cast<std::uintptr_t>(later.data()), 100, all->lkey}},
                  .remote = pair.b.buffer.remote()};
  EXPECT_EQ(pair.a.qp.execute(request), IBV_WC_SUCCESS);
  request.local[0].addr = 8;
  EXPECT_EQ(pair.a.qp.execute(request), IBV_WC_LOC_PROT_ERR);
  EXPECT_TRUE(pair.b.buffer.holds_only(0, 100, 2));
}

TEST(AResizedSrq, KeepsItsReceivesInOrder) {
  Side sender;
  const Device device;
  const Buffer buffer(device, page);
  const auto srq = device.create_srq(3);
  const auto resize = [&](std::uint32_t requests) {
    ibv_srq_attr size{.max_wr = requests};
    return ibv_modify_srq(srq.get(), &size, IBV_SRQ_MAX_WR);
  };
  if ((device.limits.device_cap_flags & IBV_DEVICE_SRQ_RESIZE) == 0) {
    EXPECT_NE(resize(30), 0);
    return;
  }
  QueuePair receiver(device, {.srq = srq.get()});
  connect(sender.qp, receiver);
  std::uint64_t posted = 0;
  std::uint64_t taken = 0;
  const auto post = [&](int count) {
    for (; count != 0; --count, ++posted) receiver.receive({buffer.segment(posted * 8, 8)}, posted);
  };
  const auto take = [&](int count) {
    for (; count != 0; --count, ++taken) {
      fill(sender.buffer.bytes(0, 8), taken);
      ASSERT_EQ(sender.qp.execute({.local = {sender.buffer.segment(0, 8)}}), IBV_WC_SUCCESS);
      EXPECT_EQ(receiver.received().wr_id, taken);
      EXPECT_TRUE(holds(buffer.bytes(taken * 8, 8), taken));
    }
  };
  post(3);
  take(2);
  post(2);
  EXPECT_EQ(receiver.try_receive({buffer.segment(0, 8)}), ENOMEM);
  EXPECT_EQ(resize(30), 0);
  post(20);
  EXPECT_EQ(resize(7), EINVAL);
  take(20);
  EXPECT_EQ(resize(3), 0);
  take(3);
}

TEST(AFailFault, ReachesTheExtendedCalls) {
  if (!any_port().device.starts_with("mlx5")) GTEST_SKIP() << "once is enough";
  if (!in_own_fabric({"--adapter", "mlx5", "--fault", "fail=post_send,nth=1", "--fault",
                      "fail=poll_cq,errno=EIO,nth=1"})) {
    return;
  }
  const Device device;
  const Buffer buffer(device, page);
  ibv_cq_init_attr_ex wanted{.cqe = 4};
  ibv_cq_ex* cq = ibv_create_cq_ex(device.context(), &wanted);
  const auto owned = own(ibv_cq_ex_to_cq(cq));
  QueuePair one(device, {.send_cq = owned.get(), .operations = usual_operations}), other(device);
  connect(one, other);
  fill(buffer.bytes(0, 8), 1);
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(one.get());
  for (const std::size_t offset : {8, 16}) {
    ibv_wr_start(qp);
    qp->wr_id = offset;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, buffer.region->rkey, buffer.remote(offset).address);
    ibv_wr_set_sge(qp, buffer.region->lkey, buffer.remote().address, 8);
    EXPECT_EQ(ibv_wr_complete(qp), offset == 8 ? ENOMEM : 0);
  }
  ibv_poll_cq_attr plain{};
  EXPECT_EQ(ibv_start_poll(cq, &plain), EIO);
  ASSERT_TRUE(eventually([&] { return ibv_start_poll(cq, &plain) == 0; }));
  EXPECT_EQ(cq->wr_id, 16U);
  ibv_end_poll(cq);
  EXPECT_TRUE(is_zero(buffer.bytes(8, 8)));
  EXPECT_TRUE(holds(buffer.bytes(16, 8), 1));
}

}  // namespace
}  // namespace programs::modern_verbs_test
