// What only a FastLinQ does: its numbers, its refusals, and what libqedr leaves to the adapter.
#include <rdma/ib_user_verbs.h>
#include <rdma/qedr-abi.h>

#include <cstring>

#include "programs/support/pair.hpp"

namespace programs::qedr_test {
namespace {

class QedrTest : public ConnectedTest {
 protected:
  void SetUp() override {
    if (!any_port().device.starts_with("qedr")) GTEST_SKIP() << "another model";
    ConnectedTest::SetUp();
  }
};

SCENARIO_SUITE(Qedr, QedrTest, .links = {Link::roce}, .places = {Where::other_process});

TEST_P(Qedr, ReportsTheLimitsOfAFastLinQAndRefusesWhatIsBeyondThem) {
  const Device& device = local->device;
  EXPECT_EQ(device.limits.vendor_id, 0x1077U);
  EXPECT_STREQ(device.limits.fw_ver, "8.37.7.0");
  EXPECT_EQ(device.limits.max_qp_wr, 32767);
  EXPECT_EQ(device.limits.max_sge, 4);
  EXPECT_EQ(device.limits.max_pkeys, 1);
  EXPECT_FALSE(device.offers(IBV_QPT_UC) || device.offers(IBV_QPT_UD));

  const auto cq = device.create_cq(device.limits.max_cqe);
  const auto create = [&](ibv_qp_cap capacity) {
    ibv_qp_init_attr shape{
        .send_cq = cq.get(), .recv_cq = cq.get(), .cap = capacity, .qp_type = IBV_QPT_RC};
    return error_of(ibv_create_qp(device.pd(), &shape));
  };
  EXPECT_EQ(create({32767, 32767, 4, 4, 256}), 0);
  EXPECT_EQ(create({}), 0);
  for (const ibv_qp_cap beyond : {ibv_qp_cap{32768, 1, 1, 1, 0},
                                  {1, 32768, 1, 1, 0},
                                  {1, 1, 5, 1, 0},
                                  {1, 1, 1, 5, 0},
                                  {1, 1, 1, 1, 257}}) {
    EXPECT_EQ(create(beyond), EINVAL);
  }
}

TEST_P(Qedr, AnswersACreateWithTheIdTwoConnectionsTwoDoorbellsAndAtomics) {
  const Device device(port);
  const auto cq = device.create_cq();
  const Mapping sends(page), receives(page);
  struct {
    std::array<std::uint32_t, sizeof(ib_uverbs_create_qp_resp) / 4> handle_and_number;
    qedr_create_qp_uresp own;
  } response{};
  std::array<std::uint8_t, sizeof(ib_uverbs_cmd_hdr) + 56 + sizeof(qedr_create_qp_ureq)> command{};
  const ib_uverbs_cmd_hdr header{IB_USER_VERBS_CMD_CREATE_QP, sizeof command / 4,
                                 sizeof response / 4};
  const ib_uverbs_create_qp core{.response = reinterpret_cast<std::uintptr_t>(&response),
                                 .pd_handle = device.pd()->handle,
                                 .send_cq_handle = cq->handle,
                                 .recv_cq_handle = cq->handle,
                                 .qp_type = IBV_QPT_RC};
  std::memcpy(command.data(), &header, sizeof header);
  std::memcpy(&command[sizeof header], &core, sizeof core);
  const auto create = [&](std::uint64_t send_length) {
    const qedr_create_qp_ureq own{1,
                                  2,
                                  reinterpret_cast<std::uintptr_t>(sends.data()),
                                  send_length,
                                  reinterpret_cast<std::uintptr_t>(receives.data()),
                                  page};
    std::memcpy(&command[command.size() - sizeof own], &own, sizeof own);
    return ::write(device.context()->cmd_fd, command.data(), command.size()) < 0 ? errno : 0;
  };
  for (const std::uint64_t wrong : {0UL, 100UL, 1UL << 40}) EXPECT_EQ(create(wrong), EINVAL);
  ASSERT_EQ(create(page), 0);
  EXPECT_EQ(response.own.qp_id, response.handle_and_number[1]);
  EXPECT_EQ(response.own.sq_icid, response.own.rq_icid + 1);
  EXPECT_NE(response.own.sq_db_offset, response.own.rq_db_offset);
  EXPECT_EQ(response.own.atomic_supported, 1U);
  const std::array<std::uint32_t, 6> destroy{
      IB_USER_VERBS_CMD_DESTROY_QP, 6 | 1 << 16, static_cast<std::uint32_t>(core.response),
      static_cast<std::uint32_t>(core.response >> 32), response.handle_and_number[0]};
  EXPECT_EQ(::write(device.context()->cmd_fd, destroy.data(), sizeof destroy), 24);
}

TEST_P(Qedr, ClampsThePathMtuToThePortsAndAlwaysReportsLocalWrite) {
  reconnect({.access = 0, .mtu = IBV_MTU_4096});
  const ibv_qp_attr attributes = local->qp.query();
  EXPECT_EQ(attributes.path_mtu, local->device.query_port().active_mtu);
  EXPECT_EQ(attributes.qp_access_flags, IBV_ACCESS_LOCAL_WRITE);
  EXPECT_EQ(attributes.path_mig_state, IBV_MIG_MIGRATED);
}

TEST_P(Qedr, FailsAGatherListThatOnlyTheProviderWouldTake) {
  EXPECT_EQ(local->qp.execute(
                {IBV_WR_RDMA_WRITE, std::vector(5, local->buffer.segment(0, 1)), peer->remote()}),
            IBV_WC_LOC_QP_OP_ERR);
}

TEST_P(Qedr, ExchangesEveryByteWithAnotherModelAtThePortsOwnMtu) {
  const Port other = ports_of(Link::roce).back();
  if (other.device.starts_with("qedr")) GTEST_SKIP() << "the fabric has no other model";
  constexpr std::size_t size = 50001;
  for (const auto& [here, there] : {std::pair(port, other), std::pair(other, port)}) {
    Peer target(there);
    Side side(here);
    target.connect(side.qp);
    fill(side.buffer.bytes(0, size), 1);
    const ibv_sge source = side.buffer.segment(0, size);
    target.receive(0, size);
    EXPECT_EQ(side.qp.execute({.local = {source}}), IBV_WC_SUCCESS);
    EXPECT_TRUE(target.holds_only(0, size, 1));
    EXPECT_EQ(side.qp.execute({IBV_WR_RDMA_WRITE, {source}, target.remote(size)}), IBV_WC_SUCCESS);
    EXPECT_EQ(
        side.qp.execute({IBV_WR_RDMA_READ, {side.buffer.segment(size, size)}, target.remote(size)}),
        IBV_WC_SUCCESS);
    EXPECT_TRUE(holds(side.buffer.bytes(size, size), 1));
  }
}

TEST_P(Qedr, GivesAnSrqItsPlaceBackForAReceiveOfAQpThatHasBeenReset) {
  const auto srq = local->device.create_srq(1);
  QueuePair qp(local->device, {.srq = srq.get()});
  for (std::uint64_t id = 1; id <= 3; ++id) {
    qp.connect(qp.address());
    qp.receive({local->buffer.segment(0, 8)}, id);
    ASSERT_EQ(qp.execute({}), IBV_WC_SUCCESS);
    qp.move_to(IBV_QPS_ERR);
    qp.move_to(IBV_QPS_RESET);
    EXPECT_EQ(qp.received().wr_id, id);
  }
}

TEST_P(Qedr, GivesAnSrqItsPlacesBackWhenAQpIsDestroyedWithItsReceivesUnread) {
  const auto srq = local->device.create_srq(2);
  const auto post = [&] {
    ibv_recv_wr receive{}, *bad = nullptr;
    return ibv_post_srq_recv(srq.get(), &receive, &bad);
  };
  for (int round = 0; round < 5; ++round) {
    QueuePair qp(local->device, {.srq = srq.get()});
    qp.connect(qp.address());
    for (int place = 0; place < 2; ++place) ASSERT_EQ(post(), 0) << round;
    ASSERT_NE(post(), 0);
    for (int place = 0; place < 2; ++place) ASSERT_EQ(qp.execute({}), IBV_WC_SUCCESS);
  }
}

TEST_P(Qedr, DestroysAQpThroughErrWhichWakesAnArmedCqIfThereIsWorkToFlush) {
  const Device& device = local->device;
  for (const bool posts : {false, true}) {
    const auto channel = own(ibv_create_comp_channel(device.context()));
    const auto cq = own(ibv_create_cq(device.context(), 8, nullptr, channel.get(), 0));
    QueuePair qp(device, {.send_cq = cq.get(), .receive_cq = cq.get()});
    qp.connect(qp.address());
    if (posts) qp.receive({}, 1);
    must(ibv_req_notify_cq(cq.get(), 1));
    qp.destroy();
    EXPECT_EQ(readable(channel->fd, 0ms), posts);
    EXPECT_TRUE(stays_empty(cq.get()));
  }
}

TEST_P(Qedr, NeverHandsOutACompletionOfAQpThatHasBeenResetOrDestroyed) {
  const Device& device = local->device;
  const auto cq = device.create_cq();
  const QpShape shape{.send_cq = cq.get(), .receive_cq = cq.get()};
  QueuePair stays(device, shape), reset(device, shape), destroyed(device, shape);
  for (QueuePair* qp : {&reset, &stays, &destroyed}) {
    qp->connect(qp->address());
    qp->post({.opcode = IBV_WR_RDMA_WRITE, .id = qp->number()});
  }
  reset.move_to(IBV_QPS_RESET);
  destroyed.destroy();
  EXPECT_EQ(next_completion(cq.get()).wr_id, stays.number());
  EXPECT_TRUE(stays_empty(cq.get()));

  reset.connect(reset.address());
  EXPECT_TRUE(stays_empty(cq.get()));
  EXPECT_EQ(reset.execute({IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace programs::qedr_test
