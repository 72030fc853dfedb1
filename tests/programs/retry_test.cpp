// Receivers that are not ready, peers that do not answer, and the flush that follows an error.
#include "programs/support/pair.hpp"

namespace programs::retry_test {
namespace {

using Clock = std::chrono::steady_clock;

/// Codes of `min_rnr_timer` and `timeout`, and what they stand for.
constexpr std::uint8_t rnr_code = 18, timeout_code = 10;
constexpr auto rnr_delay = 5120us;
constexpr auto timeout = 4096ns * (1 << timeout_code);

SCENARIO_SUITE(ReceiverNotReady, ConnectedTest, .places = both_places);

TEST_P(ReceiverNotReady, HoldsBackTheQueueUntilAReceiveComesAndThenDeliversOnce) {
  const Buffer& buffer = local->buffer;
  fill(buffer.bytes(), 1);
  local->qp.post({.local = {buffer.segment(0, 9000)}, .id = 1});
  local->qp.post({IBV_WR_RDMA_WRITE, {buffer.segment(9000, 100)}, peer->remote(9000)});
  EXPECT_TRUE(stays_empty(local->qp->send_cq));
  EXPECT_TRUE(peer->is_untouched());

  // The sender calls no verb while the retry happens.
  peer->receive(0, 9000);
  peer->receive(20'000, 9000);
  EXPECT_EQ(peer->received().byte_len, 9000U);
  EXPECT_EQ(local->qp.sent().wr_id, 1U);
  EXPECT_EQ(local->qp.sent().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(peer->holds_only(0, 9100, 1));
}

TEST_P(ReceiverNotReady, FailsAfterTheRetriesAtTheReceiversPace) {
  for (const std::uint8_t retries : {std::uint8_t{0}, std::uint8_t{3}}) {
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM}) {
      reconnect({.rnr_retries = retries, .rnr_timer = rnr_code});
      const auto start = Clock::now();
      EXPECT_EQ(local->qp.execute({opcode}), IBV_WC_RNR_RETRY_EXC_ERR);
      EXPECT_GE(Clock::now() - start, retries * rnr_delay);
      EXPECT_EQ(local->qp.state(), IBV_QPS_ERR);
      EXPECT_EQ(peer->state(), IBV_QPS_RTS);
    }
  }
}

TEST_P(ReceiverNotReady, SevenRetriesAreEndlessAndUseUpNoOtherRetries) {
  reconnect({.timeout = 8, .retries = 0, .rnr_retries = 7});
  local->qp.post({});
  EXPECT_TRUE(stays_empty(local->qp->send_cq, 30ms));
  peer->receive(0, 1);
  EXPECT_EQ(local->qp.sent().status, IBV_WC_SUCCESS);
}

SCENARIO_SUITE(NoReceive, ConnectedTest, .types = {IBV_QPT_UC, IBV_QPT_UD}, .places = both_places);

TEST_P(NoReceive, LosesAnUnreliableMessageButNotTheNext) {
  EXPECT_EQ(local->qp.execute({.opcode = IBV_WR_SEND_WITH_IMM, .immediate = 1}), IBV_WC_SUCCESS);
  peer->receive(0, 100);
  EXPECT_EQ(local->qp.execute({.opcode = IBV_WR_SEND_WITH_IMM, .immediate = 2}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer->received().imm_data, 2U);
}

SCENARIO_SUITE(Silence, ScenarioTest);

TEST_P(Silence, OfAPeerThatIsNotInRtrEndsAfterEveryTryHasTimedOut) {
  Side sender(port), receiver(port);
  must(receiver.qp.modify(receiver.qp.to_init()));
  sender.qp.connect(receiver.qp.address(), {.timeout = timeout_code, .retries = 3});
  const auto start = Clock::now();
  EXPECT_EQ(sender.qp.execute({IBV_WR_RDMA_WRITE}), IBV_WC_RETRY_EXC_ERR);
  EXPECT_GE(Clock::now() - start, 4 * timeout);
  EXPECT_EQ(sender.qp.state(), IBV_QPS_ERR);
  EXPECT_EQ(receiver.qp.state(), IBV_QPS_INIT);
}

TEST_P(Silence, IsForgivenWhenThePeerGetsReadyInTime) {
  Side sender(port), receiver(port);
  sender.qp.connect(receiver.qp.address(), {.timeout = 15});
  fill(sender.buffer.bytes(), 1);
  sender.qp.post({IBV_WR_RDMA_WRITE, {sender.buffer.segment(0, 9000)}, receiver.buffer.remote()});
  EXPECT_TRUE(stays_empty(sender.qp->send_cq, 0ms));
  receiver.qp.connect(sender.qp.address());
  EXPECT_EQ(sender.qp.sent().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(receiver.buffer.holds_only(0, 9000, 1));
}

TEST_P(Silence, NeverEndsWithATimeoutOfZero) {
  Side sender(port), receiver(port);
  sender.qp.connect(receiver.qp.address(), {.timeout = 0, .retries = 0});
  sender.qp.post({});
  EXPECT_TRUE(stays_empty(sender.qp->send_cq, 30ms));
  sender.qp.move_to(IBV_QPS_ERR);
  EXPECT_EQ(sender.qp.sent().status, IBV_WC_WR_FLUSH_ERR);
}

TEST_P(Silence, FollowsWhenThePeersQpFailsOrIsResetOrDestroyed) {
  for (const ibv_qp_state fate : {IBV_QPS_ERR, IBV_QPS_RESET, IBV_QPS_UNKNOWN}) {
    Pair pair(port, {}, impatient);
    ASSERT_EQ(pair.a.qp.execute({IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
    fate == IBV_QPS_UNKNOWN ? pair.b.qp.destroy() : pair.b.qp.move_to(fate);
    fill(pair.a.buffer.bytes(), 1);
    EXPECT_EQ(pair.a.qp.execute(
                  {IBV_WR_RDMA_WRITE, {pair.a.buffer.segment(0, 8)}, pair.b.buffer.remote()}),
              IBV_WC_RETRY_EXC_ERR);
    EXPECT_TRUE(is_zero(pair.b.buffer.bytes()));
  }
}

TEST_P(Silence, FollowsAWrongQpNumberOrPsnOrLid) {
  std::vector<void (*)(QpAddress&)> slips{[](QpAddress& peer) { peer.number ^= 0x8000; },
                                          [](QpAddress& peer) { peer.psn -= 100; }};
  if (link() == Link::infiniband) slips.push_back([](QpAddress& peer) { peer.port.lid += 1000; });
  for (const auto slip : slips) {
    Side sender(port), receiver(port);
    QpAddress misheard = sender.qp.address();
    slip(misheard);
    receiver.qp.connect(misheard);
    sender.qp.connect(receiver.qp.address(), impatient);
    EXPECT_EQ(sender.qp.execute({IBV_WR_RDMA_WRITE}), IBV_WC_RETRY_EXC_ERR);
  }
}

TEST_P(Silence, IsNotTheAnswerToALargerMtuWhichFailsOnlyLongMessages) {
  Side sender(port), receiver(port);
  sender.qp.connect(receiver.qp.address(), {.mtu = IBV_MTU_512});
  receiver.qp.connect(sender.qp.address(), {.mtu = IBV_MTU_256});
  const auto write = [&](std::size_t size) {
    return sender.qp.execute(
        {IBV_WR_RDMA_WRITE, {sender.buffer.segment(0, size)}, receiver.buffer.remote()});
  };
  EXPECT_EQ(write(256), IBV_WC_SUCCESS);
  EXPECT_EQ(write(2000), IBV_WC_REM_INV_REQ_ERR);
}

void expect_flushed(const QueuePair& qp, ibv_cq* cq, std::uint64_t first, std::uint64_t last) {
  for (std::uint64_t id = first; id <= last; ++id) {
    const ibv_wc completion = next_completion(cq);
    EXPECT_EQ(completion.status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(completion.wr_id, id);
    EXPECT_EQ(completion.qp_num, qp.number());
  }
  EXPECT_TRUE(stays_empty(cq, 0ms));
}

SCENARIO_SUITE(Flush, ConnectedTest, .types = all_types);

TEST_P(Flush, ReturnsEveryReceiveInOrderAndWhateverIsPostedLater) {
  const QueuePair& qp = local->qp;
  for (std::uint64_t id = 1; id <= qp.capacity.max_recv_wr; ++id) qp.receive({}, id);
  qp.move_to(IBV_QPS_ERR);
  expect_flushed(qp, qp->recv_cq, 1, qp.capacity.max_recv_wr);
  qp.receive({}, 1000);
  expect_flushed(qp, qp->recv_cq, 1000, 1000);
  qp.post({.flags = 0, .id = 2000});
  expect_flushed(qp, qp->send_cq, 2000, 2000);
}

TEST_P(Flush, FollowsTheFailedRequestAndSparesThoseBeforeIt) {
  const QueuePair& qp = local->qp;
  for (int count = 0; count < 4; ++count) peer->receive(0, 100);
  const ibv_sge outside = local->buffer.segment(Side::buffer_size, 1);
  qp.post_chain({{.id = 1}, {.local = {outside}, .id = 2}, {.flags = 0, .id = 3}, {.id = 4}});
  EXPECT_EQ(qp.sent().status, IBV_WC_SUCCESS);
  EXPECT_EQ(qp.sent().status, IBV_WC_LOC_PROT_ERR);
  expect_flushed(qp, qp->send_cq, 3, 4);
  EXPECT_EQ(peer->received().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(peer->run([](Side& side) { return stays_empty(side.qp->recv_cq); }));
}

SCENARIO_SUITE(ReliableFlush, ConnectedTest, .places = both_places);

TEST_P(ReliableFlush, EmptiesBothQueuesAtBothEndsAfterARemoteError) {
  const QueuePair& qp = local->qp;
  qp.receive({}, 10);
  peer->receive(0, 1, 20);
  peer->receive(0, 1, 21);
  qp.post_chain(
      {{IBV_WR_RDMA_READ, {local->buffer.segment(0, 1)}, peer->remote() + -1}, {.id = 2}});
  EXPECT_EQ(qp.sent().status, IBV_WC_REM_ACCESS_ERR);
  expect_flushed(qp, qp->send_cq, 2, 2);
  expect_flushed(qp, qp->recv_cq, 10, 10);
  peer->run([](Side& side) { expect_flushed(side.qp, side.qp->recv_cq, 20, 21); });
}

TEST_P(ReliableFlush, ReturnsSendsThatWaitForAReceiveAndNeverDeliversThem) {
  const QueuePair& qp = local->qp;
  qp.post_chain({{.id = 1}, {.flags = 0, .id = 2}, {.id = 3}});
  qp.move_to(IBV_QPS_ERR);
  expect_flushed(qp, qp->send_cq, 1, 3);
  peer->receive(0, 1);
  EXPECT_TRUE(peer->run([](Side& side) { return stays_empty(side.qp->recv_cq); }));
}

TEST_P(ReliableFlush, IsNotNeededBeforeAQpWithWaitingSendsIsDestroyed) {
  local->qp.post({});
  local->qp.destroy();
  peer->receive(0, 1);
  EXPECT_TRUE(peer->run([](Side& side) { return stays_empty(side.qp->recv_cq); }));
}

}  // namespace
}  // namespace programs::retry_test
