// The QP state machine, what a query shows, and the events of a QP.
#include <cstring>

#include "programs/support/features.hpp"

namespace programs::qp_states_test {
namespace {

SCENARIO_SUITE(QpStates, ScenarioTest, .types = all_types);
SCENARIO_SUITE(ReliableQpStates, ScenarioTest);
SCENARIO_SUITE(UnreliableQpStates, ScenarioTest, .types = {IBV_QPT_UC, IBV_QPT_UD});
SCENARIO_SUITE(ConnectedQpStates, ScenarioTest, .types = connected_types);

constexpr QpChange drain{{.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
                         IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY};

bool same(const ibv_qp_attr& one, const ibv_qp_attr& other) {
  return std::memcmp(&one, &other, sizeof one) == 0;
}

TEST_P(QpStates, EachStepToRtsNeedsEveryAttributeAndTakesNoSurplusOne) {
  Side side(port, {.type = type()});
  const QueuePair& qp = side.qp;
  for (const QpChange& step : {qp.to_init(), qp.to_rtr(qp.address()), qp.to_rts()}) {
    const ibv_qp_attr before = qp.query();
    for (int bit = IBV_QP_CUR_STATE; bit <= IBV_QP_DEST_QPN; bit <<= 1) {
      if ((step.mask & bit) == 0) continue;
      EXPECT_EQ(qp.modify({step.attributes, step.mask & ~bit}), EINVAL) << bit;
    }
    EXPECT_EQ(qp.modify({step.attributes, step.mask | IBV_QP_EN_SQD_ASYNC_NOTIFY}), EINVAL);
    EXPECT_EQ(qp.modify({step.attributes, step.mask | IBV_QP_CAP}), EINVAL);
    EXPECT_TRUE(same(qp.query(), before));
    must(qp.modify(step));
    EXPECT_EQ(qp.state(), step.attributes.qp_state);
  }
}

TEST_P(QpStates, NoStateCanBeSkippedAndOnlyResetLeadsOutOfError) {
  Side side(port, {.type = type()});
  const QueuePair& qp = side.qp;
  const auto move = [&](ibv_qp_state to) { return qp.modify({{.qp_state = to}, IBV_QP_STATE}); };
  EXPECT_EQ(qp.modify(qp.to_rtr(qp.address())), EINVAL);
  EXPECT_EQ(move(IBV_QPS_ERR), EINVAL);
  must(qp.modify(qp.to_init()));
  EXPECT_EQ(qp.modify(qp.to_rts()), EINVAL);
  must(qp.modify(qp.to_rtr(qp.address())));
  EXPECT_EQ(move(IBV_QPS_RTR), EINVAL);
  EXPECT_EQ(move(IBV_QPS_SQD), EINVAL);
  must(qp.modify(qp.to_rts()));
  EXPECT_EQ(move(IBV_QPS_SQE), EINVAL);
  EXPECT_EQ(move(IBV_QPS_UNKNOWN), EINVAL);
  EXPECT_EQ(move(IBV_QPS_ERR), 0);
  EXPECT_EQ(qp.modify(qp.to_init()), EINVAL);
  EXPECT_EQ(move(IBV_QPS_RTS), EINVAL);
  EXPECT_EQ(move(IBV_QPS_RESET), 0);
  EXPECT_EQ(qp.state(), IBV_QPS_RESET);
}

TEST_P(QpStates, AStatedCurrentStateMustBeTheRealOne) {
  Pair pair(port, {.type = type()});
  QpChange change{{.qp_state = IBV_QPS_RTS, .cur_qp_state = IBV_QPS_SQD},
                  IBV_QP_STATE | IBV_QP_CUR_STATE};
  EXPECT_EQ(pair.a.qp.modify(change), EINVAL);
  change.attributes.cur_qp_state = IBV_QPS_RTS;
  EXPECT_EQ(pair.a.qp.modify(change), 0);
}

TEST_P(QpStates, SqdHoldsBackNewSendsButStillReceives) {
  Pair pair(port, {.type = type()});
  auto& [a, b] = pair;
  must(a.qp.modify(drain));
  expect_event(a.device, IBV_EVENT_SQ_DRAINED, a.qp.get());
  EXPECT_EQ(a.qp.state(), IBV_QPS_SQD);
  EXPECT_EQ(a.qp.query().sq_draining, 0);
  expect_delivery(b, a, 1);

  fill(a.buffer.bytes(0, 100), 2);
  b.qp.receive({b.buffer.segment(2 * page, page)}, 2);
  a.qp.post({.local = {a.buffer.segment(0, 100)}, .id = 2});
  EXPECT_TRUE(stays_empty(b.qp->recv_cq));
  a.qp.move_to(IBV_QPS_RTS);
  expect_completion(a.qp->send_cq, 2);
  expect_completion(b.qp->recv_cq, 2);
  EXPECT_TRUE(holds(b.buffer.bytes(2 * page + b.qp.headroom(), 100), 2));

  a.qp.move_to(IBV_QPS_SQD);
  EXPECT_FALSE(a.device.has_event());
  a.qp.post({.id = 3});
  a.qp.move_to(IBV_QPS_ERR);
  expect_completion(a.qp->send_cq, 3, IBV_WC_WR_FLUSH_ERR);
}

TEST_P(ReliableQpStates, SqdDrainsOnlyOnceTheSendsInFlightHaveCompleted) {
  Pair pair(port, {}, {.rnr_timer = 14});
  auto& [a, b] = pair;
  a.qp.post({.id = 1});
  must(a.qp.modify(drain));
  a.qp.post({.id = 2});
  EXPECT_EQ(a.qp.query().sq_draining, 1);
  EXPECT_EQ(a.qp.modify({{.qp_state = IBV_QPS_RTS}, IBV_QP_STATE}), EINVAL);
  EXPECT_FALSE(a.device.has_event());

  b.qp.receive({}, 1);
  b.qp.receive({}, 2);
  expect_event(a.device, IBV_EVENT_SQ_DRAINED, a.qp.get());
  expect_completion(a.qp->send_cq, 1);
  EXPECT_TRUE(stays_empty(a.qp->send_cq));

  must(a.qp.modify({{.timeout = 17, .retry_cnt = 3}, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT}));
  a.qp.move_to(IBV_QPS_RTS);
  expect_completion(a.qp->send_cq, 2);
  EXPECT_EQ(a.qp.query().timeout, 17);
  EXPECT_EQ(a.qp.query().retry_cnt, 3);
  EXPECT_FALSE(a.device.has_event());
}

TEST_P(UnreliableQpStates, SqeFlushesSendsKeepsReceivingAndLeadsBackToRts) {
  Pair pair(port, {.type = type()});
  auto& [a, b] = pair;
  ibv_sge wrong = a.buffer.segment(0, 8);
  wrong.lkey ^= 1;
  a.qp.post_chain({{.local = {wrong}, .id = 1}, {.id = 2}});
  expect_completion(a.qp->send_cq, 1, IBV_WC_LOC_PROT_ERR);
  expect_completion(a.qp->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(a.qp.state(), IBV_QPS_SQE);
  a.qp.post({.id = 3});
  expect_completion(a.qp->send_cq, 3, IBV_WC_WR_FLUSH_ERR);
  expect_delivery(b, a, 4);

  must(a.qp.modify(
      {{.qp_state = IBV_QPS_RTS, .cur_qp_state = IBV_QPS_SQE}, IBV_QP_STATE | IBV_QP_CUR_STATE}));
  expect_delivery(a, b, 5);
  EXPECT_FALSE(a.device.has_event());
}

TEST_P(QpStates, AfterResetAQpIsAsNew) {
  Pair pair(port, {.type = type()});
  auto& [a, b] = pair;
  const ibv_qp_attr fresh = QueuePair(a.device, {.type = type()}).query();
  for (unsigned round = 1; round <= 4; ++round) {
    // More than a lap of the queues, and never the same part of one.
    for (unsigned seed = 0; seed < 50 * round; ++seed) expect_delivery(a, b, seed);
    for (Side* side : {&a, &b}) {
      side->qp.receive({}, 999);
      if (round % 2 == 0) side->qp.move_to(IBV_QPS_ERR);
      // This provider leaves a QP's completions in the CQ.
      if (round % 2 == 0 && is_model(side->device, "rxe")) {
        expect_completion(side->qp->recv_cq, 999, IBV_WC_WR_FLUSH_ERR);
      }
      side->qp.move_to(IBV_QPS_RESET);
      EXPECT_TRUE(stays_empty(side->qp->recv_cq, 0ms));
      EXPECT_TRUE(same(side->qp.query(), fresh));
      side->qp.first_psn = 1000 * round;
    }
    connect(a.qp, b.qp);
    expect_delivery(b, a, round);
  }
}

TEST_P(ConnectedQpStates, AModifyWithOneBadValueChangesNothing) {
  Side a(port, {.type = type()}), b(port, {.type = type()});
  const ibv_port_attr tables = a.device.query_port();
  const auto refused = [&](QpChange change, const std::function<void(ibv_qp_attr&)>& spoil) {
    const ibv_qp_attr before = a.qp.query();
    spoil(change.attributes);
    return a.qp.modify(change) == EINVAL && same(a.qp.query(), before);
  };
  const std::uint8_t no_port = a.device.limits.phys_port_cnt + 1;
  const QpChange init = a.qp.to_init(), rtr = a.qp.to_rtr(b.qp.address(), {.global = true});
  EXPECT_TRUE(refused(init, [&](auto& to) { to.port_num = 0; }));
  EXPECT_TRUE(refused(init, [&](auto& to) { to.port_num = no_port; }));
  EXPECT_TRUE(refused(init, [&](auto& to) { to.pkey_index = tables.pkey_tbl_len; }));
  must(a.qp.modify(init));
  EXPECT_TRUE(refused(rtr, [&](auto& to) { to.ah_attr.port_num = no_port; }));
  EXPECT_TRUE(refused(rtr, [&](auto& to) { to.ah_attr.grh.sgid_index = 255; }));
  EXPECT_TRUE(refused(rtr, [&](auto& to) { to.path_mtu = ibv_mtu{}; }));
  EXPECT_TRUE(refused(rtr, [&](auto& to) { to.path_mtu = ibv_mtu(IBV_MTU_4096 + 1); }));
  if (link() == Link::roce) {
    EXPECT_TRUE(refused(rtr, [&](auto& to) { to.ah_attr.is_global = 0; }));
  }
  must(a.qp.modify(rtr));
  must(a.qp.modify(a.qp.to_rts()));
  b.qp.connect(a.qp.address());
  expect_delivery(a, b, 1);
}

TEST_P(ConnectedQpStates, AQueryShowsBothPsnsAsTheyStandNow) {
  Pair pair(port, {.type = type()}, {.mtu = IBV_MTU_256});
  auto& [a, b] = pair;
  const auto expect_packets = [&](std::uint32_t packets) {
    EXPECT_EQ(pair.a.qp.query().sq_psn, (pair.a.qp.first_psn + packets) % (1U << 24));
    EXPECT_EQ(pair.b.qp.query().rq_psn, pair.a.qp.query().sq_psn);
  };
  expect_packets(0);
  expect_delivery(a, b, 1);
  expect_packets(1);
  EXPECT_EQ(a.qp.execute({IBV_WR_RDMA_WRITE, {a.buffer.segment(0, 1025)}, b.buffer.remote()}),
            IBV_WC_SUCCESS);
  expect_packets(6);
  if (type() == IBV_QPT_RC) {
    EXPECT_EQ(a.qp.execute({IBV_WR_RDMA_READ, {a.buffer.segment(0, 512)}, b.buffer.remote()}),
              IBV_WC_SUCCESS);
    expect_packets(8);
  }
  EXPECT_EQ(b.qp.query().sq_psn, b.qp.first_psn);
}

TEST_P(ReliableQpStates, AQueryShowsWhatWasSet) {
  Side a(port), b(port);
  const QpSettings settings{.access = IBV_ACCESS_REMOTE_READ,
                            .mtu = IBV_MTU_512,
                            .timeout = 19,
                            .retries = 5,
                            .rnr_retries = 6,
                            .rnr_timer = 21,
                            .initiator_depth = 2,
                            .responder_depth = 4,
                            .global = true};
  QpChange rtr = a.qp.to_rtr(b.qp.address(), settings);
  ibv_ah_attr& path = rtr.attributes.ah_attr;
  path.sl = 3;
  path.grh.flow_label = 0x54321;
  path.grh.traffic_class = 0x68;
  for (const QpChange& step : {a.qp.to_init(settings), rtr, a.qp.to_rts(settings)}) {
    must(a.qp.modify(step));
  }
  const ibv_qp_attr shown = a.qp.query();
  EXPECT_EQ(shown.qp_access_flags & ~IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ);
  EXPECT_EQ(shown.path_mtu, IBV_MTU_512);
  EXPECT_EQ(shown.path_mig_state, IBV_MIG_MIGRATED);
  EXPECT_EQ(shown.dest_qp_num, b.qp.number());
  EXPECT_EQ(shown.port_num, port.number);
  EXPECT_EQ((std::vector<int>{shown.timeout, shown.retry_cnt, shown.rnr_retry, shown.min_rnr_timer,
                              shown.max_rd_atomic, shown.max_dest_rd_atomic}),
            (std::vector{19, 5, 6, 21, 2, 4}));
  EXPECT_EQ(std::memcmp(&shown.ah_attr.grh, &path.grh, offsetof(ibv_global_route, traffic_class)),
            0);
  EXPECT_EQ(shown.ah_attr.grh.traffic_class, 0x68);
  EXPECT_EQ(shown.ah_attr.dlid, path.dlid);
  // A FastLinQ keeps no service level, and shows the inline size that every QP has.
  const bool fastlinq = is_model(a.device, "qedr");
  if (fastlinq) a.qp.capacity.max_inline_data = 256;
  EXPECT_EQ(shown.ah_attr.sl, fastlinq ? 0 : 3);
  EXPECT_EQ(std::memcmp(&shown.cap, &a.qp.capacity, sizeof shown.cap), 0);
}

TEST_P(ReliableQpStates, AConnectX3RoundsSizesAndDepthsUpAndRatesDown) {
  Side a(port, {.capacity = {5, 5, 3, 3, 0}}), b(port);
  if (!is_model(a.device, "mlx4")) GTEST_SKIP() << "another model";
  EXPECT_EQ(a.qp.capacity.max_recv_wr, 8U);
  EXPECT_EQ(a.qp.capacity.max_recv_sge, 4U);
  const QpSettings settings{.initiator_depth = 5, .responder_depth = 3};
  QpChange rtr = a.qp.to_rtr(b.qp.address(), settings);
  rtr.attributes.ah_attr.static_rate = IBV_RATE_120_GBPS;
  for (const QpChange& step : {a.qp.to_init(), rtr, a.qp.to_rts(settings)}) must(a.qp.modify(step));
  EXPECT_EQ(a.qp.query().max_rd_atomic, 8);
  EXPECT_EQ(a.qp.query().max_dest_rd_atomic, 4);
  EXPECT_EQ(a.qp.query().ah_attr.static_rate, IBV_RATE_40_GBPS);
}

TEST_P(ReliableQpStates, AResponderDepthOfZeroTurnsReadsOffWithAnInvalidRequestEvent) {
  Pair pair(port, {}, {.responder_depth = 0});
  auto& [a, b] = pair;
  Request request{IBV_WR_RDMA_WRITE, {a.buffer.segment(0, 8)}, b.buffer.remote()};
  EXPECT_EQ(a.qp.execute(request), IBV_WC_SUCCESS);
  request.opcode = IBV_WR_RDMA_READ;
  EXPECT_EQ(a.qp.execute(request), IBV_WC_REM_INV_REQ_ERR);
  expect_event(b.device, IBV_EVENT_QP_REQ_ERR, b.qp.get());
  EXPECT_FALSE(a.device.has_event());
}

TEST_P(ReliableQpStates, AccessThatIsChangedInRtsAppliesToTheNextRequest) {
  Pair pair(port, {}, {.access = 0});
  auto& [a, b] = pair;
  must(b.qp.modify({{.qp_access_flags = IBV_ACCESS_REMOTE_WRITE}, IBV_QP_ACCESS_FLAGS}));
  const ibv_sge source = a.buffer.segment(0, 8);
  EXPECT_EQ(a.qp.execute({IBV_WR_RDMA_WRITE, {source}, b.buffer.remote()}), IBV_WC_SUCCESS);
  EXPECT_EQ(a.qp.execute({IBV_WR_RDMA_WRITE, {source}, b.buffer.remote() + -1}),
            IBV_WC_REM_ACCESS_ERR);
  expect_event(b.device, IBV_EVENT_QP_ACCESS_ERR, b.qp.get());
}

TEST_P(ConnectedQpStates, TheFirstMessageInRtrEstablishesCommunicationOnce) {
  Side a(port, {.type = type()}), b(port, {.type = type()});
  for (unsigned round = 0; round < 2; ++round) {
    a.qp.connect(b.qp.address());
    must(b.qp.modify(b.qp.to_init()));
    must(b.qp.modify(b.qp.to_rtr(a.qp.address())));
    expect_delivery(a, b, 1);
    expect_event(b.device, IBV_EVENT_COMM_EST, b.qp.get());
    expect_delivery(a, b, 2);
    EXPECT_FALSE(b.device.has_event());
    a.qp.move_to(IBV_QPS_RESET);
    b.qp.move_to(IBV_QPS_RESET);
  }
}

TEST_P(ReliableQpStates, APulledCableDelaysTrafficUntilItIsBackOrTheRetriesEnd) {
  Pair patient(port, {}, {.timeout = 17}), hasty(port, {}, impatient);
  auto& [a, b] = patient;
  const std::uint64_t discards = a.device.counter("port_xmit_discards");
  fill(a.buffer.bytes(0, 100), 1);
  {
    const PulledCable cable(port);
    expect_port_event(a.device, IBV_EVENT_PORT_ERR, port.number);
    EXPECT_EQ(a.device.query_port().state, IBV_PORT_DOWN);
    EXPECT_EQ(hasty.a.qp.execute({}), IBV_WC_RETRY_EXC_ERR);
    EXPECT_EQ(a.device.counter("port_xmit_discards"), discards + 3);
    a.qp.post({IBV_WR_RDMA_WRITE, {a.buffer.segment(0, 100)}, b.buffer.remote()});
    EXPECT_TRUE(is_zero(b.buffer.bytes()));
  }
  expect_port_event(a.device, IBV_EVENT_PORT_ACTIVE, port.number);
  EXPECT_EQ(a.qp.sent().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(b.buffer.holds_only(0, 100, 1));
}

TEST(AFatalAdapterError, FlushesEveryQp) {
  if (!in_own_fabric()) return;
  // In a child, which leaves its dead objects as they are.
  in_child([] {
    static const Pair pair(any_port(), {}, {.rnr_timer = 20});
    const Side& side = pair.a;
    side.qp.receive({}, 1);
    side.qp.post({.id = 2});
    softhca({"down"});
    EXPECT_EQ(side.device.next_event().event_type, IBV_EVENT_DEVICE_FATAL);
    expect_completion(side.qp->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
    expect_completion(side.qp->send_cq, 2, IBV_WC_WR_FLUSH_ERR);
  });
}

}  // namespace
}  // namespace programs::qp_states_test
