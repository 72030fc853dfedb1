// Completion channels and asynchronous events, and their descriptors as programs handle them.
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/time.h>

#include <csignal>
#include <deque>
#include <fstream>

#include "programs/support/pair.hpp"

namespace programs::notification_test {
namespace {

/// A QP whose two CQs report to one channel, and its peer.
class ChannelTest : public ScenarioTest {
 protected:
  void SetUp() override {
    ScenarioTest::SetUp();
    if (IsSkipped()) return;
    peer.emplace(port, QpShape{.type = type()}, GetParam().where);
    device.emplace(port);
    buffer.emplace(*device, page);
    channel = own(ibv_create_comp_channel(device->context()));
    qp.emplace(*device, QpShape{.type = type(), .channel = channel.get()});
    peer->connect(*qp);
  }

  ibv_cq* receive_cq() const { return qp->get()->recv_cq; }
  void arm(bool solicited_only = false) { must(ibv_req_notify_cq(receive_cq(), solicited_only)); }
  bool notified() const { return readable(channel->fd, moment); }

  /// Returns once the message has completed here.
  void deliver(unsigned flags = 0) {
    qp->receive({buffer->segment(0, page)});
    peer->run([=](Side& side) { side.qp.execute({.flags = IBV_SEND_SIGNALED | flags}); });
    EXPECT_EQ(qp->received().status, IBV_WC_SUCCESS);
  }

  ibv_cq* take_event() const {
    if (!readable(channel->fd)) give_up("no completion event came");
    ibv_cq* cq = nullptr;
    void* cq_context = nullptr;
    must(ibv_get_cq_event(channel.get(), &cq, &cq_context));
    ibv_ack_cq_events(cq, 1);
    return cq;
  }

  std::optional<Peer> peer;
  std::optional<Device> device;
  std::optional<Buffer> buffer;
  Owned<ibv_comp_channel> channel;
  std::optional<QueuePair> qp;
};

SCENARIO_SUITE(Notification, ChannelTest, .types = all_types, .places = both_places);

TEST_P(Notification, ComesOncePerArming) {
  deliver();
  EXPECT_FALSE(notified());
  for (int round = 0; round < 10; ++round) {
    arm();
    arm();
    deliver();
    deliver();
    ASSERT_EQ(take_event(), receive_cq());
    ASSERT_FALSE(readable(channel->fd, 0ms));
  }
  deliver();
  EXPECT_FALSE(notified());
}

TEST_P(Notification, ForSolicitedOnlyIgnoresOtherMessagesButNotErrors) {
  arm(true);
  deliver();
  EXPECT_FALSE(notified());
  deliver(IBV_SEND_SOLICITED);
  EXPECT_EQ(take_event(), receive_cq());
  arm(true);
  qp->receive({});
  qp->move_to(IBV_QPS_ERR);
  EXPECT_EQ(take_event(), receive_cq());
}

TEST_P(Notification, NamesEachCqOfAChannelInTheOrderOfTheCompletions) {
  arm();
  must(ibv_req_notify_cq(qp->get()->send_cq, 0));
  peer->receive(0, page);
  ASSERT_EQ(qp->execute({}), IBV_WC_SUCCESS);
  deliver();
  EXPECT_EQ(take_event(), qp->get()->send_cq);
  EXPECT_EQ(take_event(), receive_cq());
}

SCENARIO_SUITE(Channel, ChannelTest, .links = {Link::roce}, .places = both_places);

TEST_P(Channel, ThatDoesNotBlockSaysTryAgain) {
  set_non_blocking(channel->fd);
  ibv_cq* cq = nullptr;
  void* cq_context = nullptr;
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(ibv_get_cq_event(channel.get(), &cq, &cq_context), -1);
    EXPECT_EQ(errno, EAGAIN);
    arm();
    deliver();
    EXPECT_EQ(take_event(), receive_cq());
  }
}

TEST_P(Channel, WakesEpollByLevelAndByEdge) {
  for (const std::uint32_t mode : {0U, unsigned{EPOLLET}}) {
    const int poller = ::epoll_create1(0);
    epoll_event event{.events = EPOLLIN | mode};
    must(::epoll_ctl(poller, EPOLL_CTL_ADD, channel->fd, &event));
    for (int round = 0; round < 3; ++round) {
      EXPECT_EQ(::epoll_wait(poller, &event, 1, 0), 0);
      arm();
      deliver();
      EXPECT_EQ(::epoll_wait(poller, &event, 1, patience.count()), 1);
      EXPECT_EQ(event.events, EPOLLIN);
      EXPECT_EQ(::epoll_wait(poller, &event, 1, 0), mode == 0 ? 1 : 0);
      EXPECT_EQ(take_event(), receive_cq());
    }
    ::close(poller);
  }
}

TEST_P(Channel, WorksThroughACopyOfItsDescriptor) {
  const std::array<int (*)(int), 3> ways{
      ::dup, [](int descriptor) { return ::fcntl(descriptor, F_DUPFD_CLOEXEC, 300); },
      [](int descriptor) { return ::dup2(descriptor, 400); }};
  for (const auto copy : ways) {
    arm();
    must(::close(std::exchange(channel->fd, copy(channel->fd))));
    deliver();
    EXPECT_EQ(take_event(), receive_cq());
  }
}

TEST_P(Channel, LosesTheUnreadEventsOfADestroyedCqAndKeepsTheOthers) {
  const auto leave_an_event = [&] {
    QueuePair doomed(*device, {.channel = channel.get()});
    must(doomed.modify(doomed.to_init()));
    must(ibv_req_notify_cq(doomed->recv_cq, 0));
    doomed.receive({});
    doomed.move_to(IBV_QPS_ERR);
    doomed.received();
    EXPECT_TRUE(readable(channel->fd));
  };
  leave_an_event();
  EXPECT_FALSE(notified());
  leave_an_event();
  arm();
  deliver();
  leave_an_event();
  EXPECT_EQ(take_event(), receive_cq());
  EXPECT_FALSE(notified());
}

TEST_P(Channel, InUseCannotBeDestroyed) {
  EXPECT_EQ(ibv_destroy_comp_channel(channel.get()), EBUSY);
}

TEST(ManyCqs, OnTwoChannelsAreNamedInTheOrderOfTheirEvents) {
  constexpr std::size_t count = 300;
  const Device device;
  const std::array channels{own(ibv_create_comp_channel(device.context())),
                            own(ibv_create_comp_channel(device.context()))};
  std::deque<QueuePair> qps;
  while (qps.size() < count) {
    QueuePair& qp = qps.emplace_back(device, QpShape{.channel = channels[qps.size() % 2].get()});
    qp.connect(qp.address());
    qp.move_to(IBV_QPS_ERR);
  }
  std::size_t step = 0;
  for (const std::size_t burst : {1, 3, 1, 40, 2, 299, 5, 100, 100, 100, 1}) {
    std::vector<std::size_t> order;
    while (order.size() < burst) {
      const QueuePair& qp = qps[order.emplace_back(++step * 7 % count)];
      must(ibv_req_notify_cq(qp->recv_cq, 0));
      qp.receive({});
      EXPECT_EQ(qp.received().status, IBV_WC_WR_FLUSH_ERR);
    }
    for (const std::size_t index : order) {
      ibv_cq* cq = nullptr;
      void* context = nullptr;
      ASSERT_TRUE(readable(channels[index % 2]->fd));
      must(ibv_get_cq_event(channels[index % 2].get(), &cq, &context));
      ibv_ack_cq_events(cq, 1);
      ASSERT_EQ(cq, qps[index]->recv_cq);
    }
  }
  for (const auto& channel : channels) EXPECT_FALSE(readable(channel->fd, 0ms));
}

TEST(BlockedReader, WakesForEveryMessageOfAPingPongBetweenProcesses) {
  const auto play = [](const Pipe& other, bool serves) {
    const Device device;
    const auto channel = own(ibv_create_comp_channel(device.context()));
    QueuePair qp(device, {.channel = channel.get()});
    other.send(qp.address());
    qp.connect(other.receive<QpAddress>());
    qp.receive({});
    must(ibv_req_notify_cq(qp->recv_cq, 0));
    other.notify();
    other.await();
    for (std::uint32_t round = 0; round < 1000; ++round) {
      const Request ball{.opcode = IBV_WR_SEND_WITH_IMM, .immediate = round};
      if (serves) qp.execute(ball);
      ibv_cq* cq = nullptr;
      void* cq_context = nullptr;
      must(ibv_get_cq_event(channel.get(), &cq, &cq_context));
      ibv_ack_cq_events(cq, 1);
      ASSERT_EQ(qp.received().imm_data, round);
      must(ibv_req_notify_cq(cq, 0));
      qp.receive({});
      if (!serves) qp.execute(ball);
    }
  };
  // In children, where a lost wake-up ends at the deadline.
  in_child([&] {
    const Child other([&](const Pipe& parent) { play(parent, false); });
    play(other, true);
  });
}

TEST(BlockedReader, IsInterruptedByASignal) {
  in_child([] {
    const Device device;
    const auto channel = own(ibv_create_comp_channel(device.context()));
    struct sigaction action {};
    action.sa_handler = [](int) {};
    must(::sigaction(SIGALRM, &action, nullptr));
    const itimerval every_millisecond{{0, 1000}, {0, 1000}};
    must(::setitimer(ITIMER_REAL, &every_millisecond, nullptr));
    ibv_cq* cq = nullptr;
    void* cq_context = nullptr;
    EXPECT_EQ(ibv_get_cq_event(channel.get(), &cq, &cq_context), -1);
    EXPECT_EQ(errno, EINTR);
    ibv_async_event event{};
    EXPECT_EQ(ibv_get_async_event(device.context(), &event), -1);
    EXPECT_EQ(errno, EINTR);
    // Commands are not.
    for (int round = 0; round < 100; ++round) QueuePair(device).query();
  });
}

/// Gives `b` an access error.
void provoke_event(const Pair& pair) {
  EXPECT_EQ(pair.a.qp.execute({IBV_WR_RDMA_READ, {pair.a.buffer.segment(0, 1)}}),
            IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(pair.b.device.has_event(patience));
}

TEST(AsyncEvents, ThatDoNotBlockSayTryAgainAndReachOnlyTheirOwnContext) {
  const Pair pair;
  set_non_blocking(pair.b.device.context()->async_fd);
  provoke_event(pair);
  EXPECT_EQ(pair.b.device.next_event().event_type, IBV_EVENT_QP_ACCESS_ERR);
  ibv_async_event event{};
  EXPECT_EQ(ibv_get_async_event(pair.b.device.context(), &event), -1);
  EXPECT_EQ(errno, EAGAIN);
  EXPECT_FALSE(pair.a.device.has_event());
}

TEST(AsyncEvents, ThatAreUnreadGoWithTheirQp) {
  Pair pair;
  provoke_event(pair);
  pair.b.qp.destroy();
  EXPECT_FALSE(pair.b.device.has_event());
}

TEST(Descriptors, OfADeviceIsTheCharacterDeviceThatSysfsNames) {
  const Device device;
  struct stat status {};
  must(::fstat(device.context()->cmd_fd, &status));
  EXPECT_TRUE(S_ISCHR(status.st_mode));
  std::string number;
  std::ifstream(std::string(device.context()->device->dev_path) + "/dev") >> number;
  EXPECT_EQ(number,
            std::to_string(major(status.st_rdev)) + ":" + std::to_string(minor(status.st_rdev)));
}

TEST(Descriptors, ThatAreCopiedKeepTheContextAlive) {
  const Pair pair;
  for (const Side* side : {&pair.a, &pair.b}) {
    ibv_context& context = *side->device.context();
    must(::close(std::exchange(context.cmd_fd, ::dup(context.cmd_fd))));
    must(::close(std::exchange(context.async_fd, ::dup(context.async_fd))));
  }
  EXPECT_EQ(pair.a.qp.state(), IBV_QPS_RTS);
  provoke_event(pair);
  EXPECT_EQ(pair.b.device.next_event().element.qp, pair.b.qp.get());
}

TEST(Descriptors, WhoseNumbersAreReusedAreOrdinaryFilesAgain) {
  const std::array<void (*)(int), 4> ways_to_close{
      [](int number) { ::close(number); }, [](int number) { ::close_range(number, number, 0); },
      [](int number) { ::syscall(SYS_close, number); }, [](int) { /* dup2 does it. */ }};
  for (const auto close : ways_to_close) {
    in_child([&] {
      ibv_context* const context = open_device(any_port().device).release();
      const int channel = own(ibv_create_comp_channel(context)).release()->fd;
      for (const int number : {channel, context->async_fd, context->cmd_fd}) {
        const int file = ::memfd_create("ordinary", 0);
        close(number);
        ASSERT_EQ(::dup2(file, number), number);
        std::array<std::uint8_t, 64> bytes{};
        fill(bytes, 1);
        EXPECT_EQ(::write(number, bytes.data(), bytes.size()), 64);
        bytes = {};
        ::lseek(number, 0, SEEK_SET);
        EXPECT_EQ(::read(number, bytes.data(), bytes.size()), 64);
        EXPECT_TRUE(holds(bytes, 1));
        struct stat status {};
        must(::fstat(number, &status));
        EXPECT_TRUE(S_ISREG(status.st_mode));
      }
    });
  }
}

TEST(Descriptors, CanAllBeClosedAsADaemonDoesAndADeviceOpenedAfterwards) {
  in_child([] {
    EXPECT_EQ(Pair().a.qp.execute({IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
    must(::close_range(3, ~0U, 0));
    std::vector<int> files(30);
    for (int& file : files) file = ::memfd_create("ordinary", 0);
    {
      const Pair pair;
      fill(pair.a.buffer.bytes(), 1);
      EXPECT_EQ(pair.a.qp.execute(
                    {IBV_WR_RDMA_WRITE, {pair.a.buffer.segment(0, 9000)}, pair.b.buffer.remote()}),
                IBV_WC_SUCCESS);
      EXPECT_TRUE(pair.b.buffer.holds_only(0, 9000, 1));
    }
    for (const int file : files) EXPECT_EQ(::lseek(file, 0, SEEK_END), 0);
  });
}

}  // namespace
}  // namespace programs::notification_test
