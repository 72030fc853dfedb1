// What only an InfiniHost does: its numbers, its rounding, and the habits of its provider.
#include "programs/support/pair.hpp"

namespace programs::mthca_test {
namespace {

class MthcaTest : public ConnectedTest {
 protected:
  void SetUp() override {
    if (!any_port().device.starts_with("mthca")) GTEST_SKIP() << "another model";
    ConnectedTest::SetUp();
  }

  int error_of_qp(ibv_qp_cap capacity, ibv_qp_type kind) {
    ibv_qp_init_attr shape{.send_cq = local->qp->send_cq,
                           .recv_cq = local->qp->recv_cq,
                           .cap = capacity,
                           .qp_type = kind};
    return error_of(ibv_create_qp(local->device.pd(), &shape));
  }

  /// Sends the pattern of `seed` from one end to the other, and checks it.
  static void expect_delivered(Side& from, Side& to, std::size_t length, std::size_t seed) {
    fill(from.buffer.bytes(0, length), seed);
    to.qp.receive({to.buffer.segment(8 * KiB, to.qp.headroom() + length)}, seed);
    EXPECT_EQ(from.qp.execute({.local = {from.buffer.segment(0, length)}}), IBV_WC_SUCCESS);
    EXPECT_EQ(to.qp.received().wr_id, seed);
    EXPECT_TRUE(holds(to.buffer.bytes(8 * KiB + to.qp.headroom(), length), seed));
  }
};

SCENARIO_SUITE(Mthca, MthcaTest, .links = {Link::infiniband}, .places = {Where::other_process});
SCENARIO_SUITE(MthcaEachType, MthcaTest, .types = all_types, .links = {Link::infiniband});

TEST_P(Mthca, ReportsTheLimitsOfAMemFreeInfiniHostThree) {
  const ibv_device_attr& limits = local->device.limits;
  EXPECT_EQ(limits.vendor_part_id, 25218U);
  EXPECT_STREQ(limits.fw_ver, "5.3.0");
  EXPECT_EQ(limits.phys_port_cnt, 2);
  EXPECT_EQ(limits.max_qp_wr, 16384);
  EXPECT_EQ(limits.max_sge, 27);
  EXPECT_EQ(limits.max_cqe, 131071);
  EXPECT_EQ(limits.max_qp_rd_atom, 4);
  EXPECT_EQ(limits.max_mcast_qp_attach, 56);
  EXPECT_EQ(limits.max_mw, 0);
  const ibv_port_attr attributes = local->device.query_port();
  EXPECT_EQ(attributes.max_mtu, IBV_MTU_2048);
  EXPECT_EQ(attributes.gid_tbl_len, 32);
  EXPECT_EQ(attributes.pkey_tbl_len, 64);
}

TEST_P(Mthca, RefusesWhatTheAdapterLacks) {
  EXPECT_EQ(error_of_qp({1, 1, 1, 1, 0}, IBV_QPT_RAW_PACKET), EOPNOTSUPP);
  EXPECT_EQ(error_of_qp({16385, 1, 1, 1, 0}, IBV_QPT_RC), EINVAL);
  EXPECT_EQ(error_of_qp({1, 1, 1, 28, 0}, IBV_QPT_RC), EINVAL);
  EXPECT_EQ(error_of_qp({1, 1, 1, 1, 461}, IBV_QPT_RC), EINVAL);
  EXPECT_EQ(error_of_qp({1, 1, 1, 1, 429}, IBV_QPT_UD), EINVAL);

  const QueuePair qp(local->device);
  must(qp.modify(qp.to_init()));
  EXPECT_EQ(qp.modify(qp.to_rtr(qp.address(), {.mtu = IBV_MTU_4096})), EINVAL);
  EXPECT_EQ(qp.modify(qp.to_rtr(qp.address(), {.responder_depth = 5})), EINVAL);
  EXPECT_EQ(qp.state(), IBV_QPS_INIT);
}

TEST_P(Mthca, RoundsDepthsUpToPowersOfTwoAndGrantsAllThatAStrideHolds) {
  const QueuePair qp(local->device, {.capacity = {100, 5, 3, 4, 0}});
  for (const ibv_qp_cap& granted : {qp.capacity, qp.query().cap}) {
    EXPECT_EQ(granted.max_send_wr, 128U);
    EXPECT_EQ(granted.max_recv_wr, 8U);
    EXPECT_EQ(granted.max_send_sge, 6U);
    EXPECT_EQ(granted.max_recv_sge, 7U);
    EXPECT_EQ(granted.max_inline_data, 92U);
  }
}

TEST_P(Mthca, AQueryReturnsTheLiveContextWithBothPaths) {
  const QueuePair qp(local->device);
  must(qp.modify(qp.to_init()));
  QpChange rtr = qp.to_rtr(qp.address(), {.responder_depth = 3, .global = true});
  rtr.attributes.ah_attr.static_rate = IBV_RATE_5_GBPS;
  rtr.attributes.alt_ah_attr = {
      .dlid = 77, .sl = 3, .static_rate = IBV_RATE_40_GBPS, .port_num = 2};
  rtr.attributes.alt_port_num = 2;
  rtr.attributes.alt_timeout = 9;
  rtr.mask |= IBV_QP_ALT_PATH;
  must(qp.modify(rtr));
  must(qp.modify(qp.to_rts({.timeout = 17, .retries = 5, .rnr_retries = 6})));
  EXPECT_EQ(
      qp.execute(
          {IBV_WR_RDMA_WRITE, {local->buffer.segment(0, 5000)}, local->buffer.remote(8 * KiB)}),
      IBV_WC_SUCCESS);

  const ibv_qp_attr now = qp.query();
  EXPECT_EQ(now.qp_state, IBV_QPS_RTS);
  EXPECT_EQ(now.path_mtu, IBV_MTU_2048);
  EXPECT_EQ(now.sq_psn, (qp.first_psn + 3) % (1U << 24));
  EXPECT_EQ(now.rq_psn, now.sq_psn);
  EXPECT_EQ(now.dest_qp_num, qp.number());
  EXPECT_EQ(now.max_dest_rd_atomic, 4);
  EXPECT_EQ(now.retry_cnt, 5);
  EXPECT_EQ(now.rnr_retry, 6);
  EXPECT_EQ(now.timeout, 17);
  EXPECT_EQ(now.ah_attr.static_rate, IBV_RATE_5_GBPS);
  EXPECT_TRUE(now.ah_attr.is_global);
  EXPECT_EQ(now.alt_timeout, 9);
  EXPECT_EQ(now.alt_port_num, 2);
  EXPECT_EQ(now.alt_ah_attr.dlid, 77);
  EXPECT_EQ(now.alt_ah_attr.static_rate, IBV_RATE_20_GBPS);
}

TEST_P(Mthca, AChainAfterARefusedRequestKeepsEachRequestsOpcode) {
  reconnect({}, {.capacity = {4, 4, 1, 1, 0}});
  fill(local->buffer.bytes(0, 300), 1);
  const std::vector too_many(local->qp.capacity.max_send_sge + 1, local->buffer.segment(0, 1));
  // Often enough to break the link at every place of the ring.
  for (std::size_t round = 1; round <= 5; ++round) {
    const std::size_t place = round * KiB;
    ASSERT_NE(local->qp.try_post({.local = too_many}), 0);
    peer->receive(place + 300, 100);
    local->qp.post_chain(
        {{IBV_WR_RDMA_WRITE, {local->buffer.segment(0, 300)}, peer->remote(place)},
         {IBV_WR_RDMA_READ, {local->buffer.segment(place, 300)}, peer->remote(place)},
         {.local = {local->buffer.segment(0, 100)}}});
    for (const ibv_wc_opcode opcode : {IBV_WC_RDMA_WRITE, IBV_WC_RDMA_READ, IBV_WC_SEND}) {
      const ibv_wc completion = local->qp.sent();
      ASSERT_EQ(completion.status, IBV_WC_SUCCESS);
      EXPECT_EQ(completion.opcode, opcode);
    }
    EXPECT_EQ(peer->received().byte_len, 100U);
    EXPECT_TRUE(holds(local->buffer.bytes(place, 300), 1));
  }
}

TEST_P(Mthca, QueuesWorkWhoseRecordsLieBeyondTheFirstPage) {
  std::vector<Owned<ibv_cq>> others(520);
  for (Owned<ibv_cq>& cq : others) cq = local->device.create_cq(1);
  QueuePair qp(local->device);
  others.clear();
  qp.connect(qp.address());
  qp.receive({local->buffer.segment(KiB, 8)}, 7);
  EXPECT_EQ(qp.execute({.local = {local->buffer.segment(0, 8)}}), IBV_WC_SUCCESS);
  EXPECT_EQ(qp.received().wr_id, 7U);
}

TEST_P(Mthca, AResizedCqKeepsItsUnreadCompletionsAndTakesMoreFromAnotherProcess) {
  const auto cq = local->device.create_cq(3);
  QueuePair qp(local->device, {.receive_cq = cq.get()});
  Peer sender(port);
  sender.connect(qp);
  std::uint64_t posted = 0;
  std::uint64_t read = 0;
  for (const int entries : {15, 3, 1023, 7}) {
    while (posted != read + 3) {
      qp.receive({}, ++posted);
      ASSERT_EQ(sender.run([](Side& side) { return side.qp.execute({}); }), IBV_WC_SUCCESS);
    }
    EXPECT_EQ(ibv_resize_cq(cq.get(), 1), EINVAL);
    must(ibv_resize_cq(cq.get(), entries));
    EXPECT_EQ(cq->cqe, entries);
    for (int i = 0; i < 2; ++i) EXPECT_EQ(qp.received().wr_id, ++read);
  }
}

TEST_P(Mthca, TheDaemonFindsANotificationRequestThatNoHookSaw) {
  const Device device(port);
  const auto arm = device.context()->ops.req_notify_cq;
  const auto channel = own(ibv_create_comp_channel(device.context()));
  QueuePair qp(device, {.channel = channel.get()});
  qp.connect(qp.address());
  // More rounds than the request's sequence number can count.
  for (int round = 0; round < 5; ++round) {
    must(arm(qp->send_cq, 0));
    qp.post({IBV_WR_RDMA_WRITE});
    ASSERT_TRUE(readable(channel->fd));
    ibv_cq* cq = nullptr;
    void* unused = nullptr;
    must(ibv_get_cq_event(channel.get(), &cq, &unused));
    ibv_ack_cq_events(cq, 1);
    EXPECT_EQ(qp.sent().status, IBV_WC_SUCCESS);
  }
}

TEST_P(Mthca, AMulticastReachesTheMembersOnEveryInfiniBandPortUntilTheyLeave) {
  const PortAddress group{.lid = 0xc001, .gid = {{0xff, 0x12, 7}}};
  Side from(port, {.type = IBV_QPT_UD});
  from.qp.connect(from.qp.address());
  from.qp.aim(from.device.path_to(group, true), 0xffffff);
  for (const Port& where : ports_of(Link::infiniband)) {
    Side member(where, {.type = IBV_QPT_UD});
    member.qp.connect(member.qp.address());
    must(ibv_attach_mcast(member.qp.get(), &group.gid, group.lid));
    expect_delivered(from, member, 500, 1);
    must(ibv_detach_mcast(member.qp.get(), &group.gid, group.lid));
    member.qp.receive({member.buffer.segment(0, KiB)});
    EXPECT_EQ(from.qp.execute({}), IBV_WC_SUCCESS);
    EXPECT_TRUE(stays_empty(member.qp->recv_cq));
  }
}

TEST_P(MthcaEachType, QueuesOfEveryShapeCarryTheirLongestInlineMessage) {
  const std::uint32_t longest = type() == IBV_QPT_UD ? 428 : 460;
  // No receive queue; one that is shorter than a send; one entry; a receive queue of many pages.
  for (const ibv_qp_cap& capacity : std::vector<ibv_qp_cap>{
           {2, 0, 1, 0, 0}, {2, 1, 1, 1, longest}, {1, 1, 0, 0, 0}, {8, 1024, 27, 27, 0}}) {
    Side from(port, {.type = type(), .capacity = capacity});
    Side to(port, {.type = type(), .capacity = {0, 1, 0, 1, 0}});
    connect(from.qp, to.qp);
    const std::size_t length = from.qp.capacity.max_inline_data;
    for (std::size_t id = 1; id <= 3; ++id) {
      fill(from.buffer.bytes(0, length), id);
      to.qp.receive({to.buffer.segment(0, KiB)}, id);
      from.qp.post({.local = {from.buffer.segment(0, length)},
                    .flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE,
                    .id = id});
      EXPECT_EQ(from.qp.sent().wr_id, id);
      EXPECT_EQ(to.qp.received().byte_len, to.qp.headroom() + length);
      EXPECT_TRUE(holds(to.buffer.bytes(to.qp.headroom(), length), id));
    }
  }
}

TEST_P(MthcaEachType, ItsSecondPortTalksToEveryOtherInfiniBandPortWithAGrh) {
  for (const Port& other : ports_of(Link::infiniband)) {
    Side own_end({port.device, 2}, {.type = type()});
    Side other_end(other, {.type = type()});
    connect(own_end.qp, other_end.qp, {.mtu = IBV_MTU_2048, .global = true});
    const std::size_t length = type() == IBV_QPT_UD ? 2048 : 5000;
    expect_delivered(own_end, other_end, length, 1);
    expect_delivered(other_end, own_end, length, 2);
  }
}

}  // namespace
}  // namespace programs::mthca_test
