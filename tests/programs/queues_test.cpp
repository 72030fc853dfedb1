// What CQs and SRQs can do besides holding entries: overrun, resize, timestamps, limits.
#include <thread>

#include "programs/support/features.hpp"

namespace programs::queues_test {
namespace {

SCENARIO_SUITE(CompletionQueues, ScenarioTest);
SCENARIO_SUITE(SrqLimit, ScenarioTest);

/// A QP that is its own peer.
struct Loop : QueuePair {
  Loop(const Device& device, const QpShape& shape) : QueuePair(device, shape) {
    connect(address());
  }
  void complete(std::uint64_t id) const { post({.opcode = IBV_WR_RDMA_WRITE, .id = id}); }
};

bool resizes(const Device& device) { return ibv_resize_cq(device.create_cq(1).get(), 100) == 0; }

TEST_P(CompletionQueues, OneEntryTooManyIsAnOverrunThatFailsItsQpsAndNoOthers) {
  const Device device(port);
  const auto cq = device.create_cq(7);
  const auto depth = static_cast<std::uint32_t>(cq->cqe + 1);
  const Loop guilty(device, {.capacity = {depth, 1, 1, 1, 0}, .send_cq = cq.get()});
  const Loop idle(device, {.receive_cq = cq.get()});
  const Loop other(device, {});
  for (int id = 0; id < cq->cqe; ++id) guilty.complete(id);
  EXPECT_FALSE(device.has_event());
  guilty.complete(cq->cqe);

  expect_event(device, IBV_EVENT_CQ_ERR, cq.get());
  std::set<ibv_qp*> failed;
  for (int count = 0; count < 2; ++count) {
    const ibv_async_event event = device.next_event();
    EXPECT_EQ(event.event_type, IBV_EVENT_QP_FATAL);
    failed.insert(event.element.qp);
  }
  EXPECT_EQ(failed, (std::set{guilty.get(), idle.get()}));
  EXPECT_EQ(idle.state(), IBV_QPS_ERR);
  EXPECT_EQ(other.execute({IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  for (int id = 0; id < cq->cqe; ++id) expect_completion(cq.get(), id);
  EXPECT_TRUE(stays_empty(cq.get()));
  EXPECT_FALSE(device.has_event());
}

TEST_P(CompletionQueues, AResizeKeepsTheUnreadEntriesWhereverTheyLie) {
  const Device device(port);
  if (!resizes(device)) GTEST_SKIP() << "no resize";
  const auto cq = device.create_cq(7);
  const Loop loop(device, {.send_cq = cq.get()});
  std::uint64_t posted = 0, polled = 0;
  for (int round = 0; round < 40; ++round) {
    const std::uint64_t unread = round % 8;
    while (posted < polled + unread) loop.complete(posted++);
    const int entries = round % 3 == 0 ? 7 : 10 + 9 * (round % 5);
    must(ibv_resize_cq(cq.get(), entries));
    EXPECT_GE(cq->cqe, entries);
    while (posted < polled + entries) loop.complete(posted++);
    while (polled < posted) expect_completion(cq.get(), polled++);
    EXPECT_TRUE(stays_empty(cq.get(), 0ms));
  }
  EXPECT_FALSE(device.has_event());
}

TEST_P(CompletionQueues, AResizeThatIsRefusedChangesNothingAndAnotherKeepsTheArming) {
  const Device device(port);
  if (!resizes(device)) GTEST_SKIP() << "no resize";
  const auto channel = own(ibv_create_comp_channel(device.context()));
  const auto cq = device.create_cq(31, channel.get());
  const Loop loop(device, {.send_cq = cq.get()});
  for (int id = 0; id < 20; ++id) loop.complete(id);
  EXPECT_EQ(ibv_resize_cq(cq.get(), 7), EINVAL);
  EXPECT_EQ(ibv_resize_cq(cq.get(), device.limits.max_cqe + 1), EINVAL);
  for (int id = 0; id < 20; ++id) expect_completion(cq.get(), id);

  must(ibv_req_notify_cq(cq.get(), 0));
  must(ibv_resize_cq(cq.get(), 500));
  EXPECT_FALSE(readable(channel->fd, moment));
  loop.complete(20);
  EXPECT_TRUE(readable(channel->fd));
  expect_completion(cq.get(), 20);
}

TEST_P(CompletionQueues, ResizesLoseNothingWhileAnotherProcessSends) {
  if (!resizes(Device(port))) GTEST_SKIP() << "no resize";
  constexpr std::uint32_t messages = 20'000;
  Child sender([&](Pipe& parent) {
    Side side(port);
    parent.send(side.qp.address());
    side.qp.connect(parent.receive<QpAddress>());
    for (std::uint32_t id = 0; id < messages; ++id) {
      ASSERT_EQ(side.qp.execute({.opcode = IBV_WR_SEND_WITH_IMM, .immediate = id}), IBV_WC_SUCCESS);
    }
  });
  const Device device(port);
  const auto cq = device.create_cq(1023);
  QueuePair qp(device, {.capacity = {1, 512, 1, 1, 0}, .receive_cq = cq.get()});
  qp.connect(sender.receive<QpAddress>());
  for (int count = 0; count < 512; ++count) qp.receive({});
  sender.send(qp.address());
  for (std::uint32_t id = 0; id < messages; ++id) {
    ASSERT_EQ(qp.received().imm_data, id);
    qp.receive({});
    if (id % 200 == 0) must(ibv_resize_cq(cq.get(), id % 400 == 0 ? 4000 : 1000));
  }
  EXPECT_FALSE(device.has_event(0ms));
}

TEST_P(CompletionQueues, TimestampsFollowTheDevicesClock) {
  const Device device(port);
  ibv_device_attr_ex limits{};
  must(ibv_query_device_ex(device.context(), nullptr, &limits));
  if (limits.completion_timestamp_mask == 0) GTEST_SKIP() << "no timestamps";
  ibv_cq_init_attr_ex shape{
      .cqe = 16, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_BYTE_LEN};
  ibv_cq_ex* cq = ibv_create_cq_ex(device.context(), &shape);
  const auto owner = own(ibv_cq_ex_to_cq(cq));
  const Buffer buffer(device, page);
  const Loop loop(device, {.receive_cq = owner.get()});
  const auto read_clock = [&] {
    ibv_values_ex values{.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
    must(ibv_query_rt_values_ex(device.context(), &values));
    return values.raw_clock.tv_nsec & limits.completion_timestamp_mask;
  };
  const auto stamp_a_message = [&] {
    loop.receive({buffer.segment(100, 100)}, 7);
    const std::uint64_t before = read_clock();
    EXPECT_EQ(loop.execute({.local = {buffer.segment(0, 33)}}), IBV_WC_SUCCESS);
    ibv_poll_cq_attr none{};
    must(ibv_start_poll(cq, &none));
    EXPECT_EQ(cq->wr_id, 7U);
    EXPECT_EQ(ibv_wc_read_byte_len(cq), 33U);
    const std::uint64_t stamp = ibv_wc_read_completion_ts(cq);
    ibv_end_poll(cq);
    const std::uint64_t mask = limits.completion_timestamp_mask;
    EXPECT_LE((stamp - before) & mask, (read_clock() - before) & mask);
    return stamp;
  };

  const auto start = std::chrono::steady_clock::now();
  const std::uint64_t first = stamp_a_message();
  std::this_thread::sleep_for(moment);
  const std::uint64_t ticks = (stamp_a_message() - first) & limits.completion_timestamp_mask;
  const std::chrono::nanoseconds between(ticks * 1'000'000 / limits.hca_core_clock);
  EXPECT_GE(between, moment);
  EXPECT_LE(between, std::chrono::steady_clock::now() - start);
}

ibv_srq_attr query(ibv_srq* srq) {
  ibv_srq_attr attributes{};
  must(ibv_query_srq(srq, &attributes));
  return attributes;
}

int set_limit(ibv_srq* srq, std::uint32_t limit) {
  ibv_srq_attr attributes{.srq_limit = limit};
  return ibv_modify_srq(srq, &attributes, IBV_SRQ_LIMIT);
}

TEST_P(SrqLimit, FiresOnceWhenFewerReceivesRemainAndCanBeSetAgain) {
  const Device device(port);
  const auto srq = device.create_srq(16);
  const Loop loop(device, {.srq = srq.get()});
  const auto consume = [&](int receives) {
    while (receives-- > 0) EXPECT_EQ(loop.execute({}), IBV_WC_SUCCESS);
  };
  for (int count = 0; count < 10; ++count) loop.receive({});
  must(set_limit(srq.get(), 6));
  consume(4);
  EXPECT_EQ(query(srq.get()).srq_limit, 6U);
  EXPECT_FALSE(device.has_event());
  consume(1);
  expect_event(device, IBV_EVENT_SRQ_LIMIT_REACHED, srq.get());
  EXPECT_EQ(query(srq.get()).srq_limit, 0U);
  consume(2);
  EXPECT_FALSE(device.has_event());
  must(set_limit(srq.get(), 1));
  consume(3);
  expect_event(device, IBV_EVENT_SRQ_LIMIT_REACHED, srq.get());
}

TEST_P(SrqLimit, CannotExceedTheSizeThatAQueryShows) {
  const Device device(port);
  const auto srq = device.create_srq(20, 3);
  ibv_srq_attr shown = query(srq.get());
  EXPECT_GE(shown.max_wr, 20U);
  EXPECT_GE(shown.max_sge, 3U);
  EXPECT_EQ(set_limit(srq.get(), shown.max_wr), 0);
  EXPECT_EQ(set_limit(srq.get(), shown.max_wr + 1), EINVAL);
  EXPECT_EQ(query(srq.get()).srq_limit, shown.max_wr);
  if (!advertises(device, IBV_DEVICE_SRQ_RESIZE)) {
    shown.max_wr *= 2;
    EXPECT_EQ(ibv_modify_srq(srq.get(), &shown, IBV_SRQ_MAX_WR), EINVAL);
  }
}

TEST_P(SrqLimit, AQpThatFailsSaysOnceThatItHasTakenItsLastReceive) {
  const Device device(port);
  const auto srq = device.create_srq();
  const Loop loop(device, {.srq = srq.get()});
  loop.receive({});
  loop.move_to(IBV_QPS_ERR);
  expect_event(device, IBV_EVENT_QP_LAST_WQE_REACHED, loop.get());
  loop.move_to(IBV_QPS_ERR);
  EXPECT_FALSE(device.has_event());
  EXPECT_TRUE(stays_empty(loop->recv_cq, 0ms));
}

}  // namespace
}  // namespace programs::queues_test
