// The daemon is killed under programs that poll, sleep and go on posting.
#include <rdma/rsocket.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>

#include "programs/support/features.hpp"
#include "programs/support/rdma_cm.hpp"

namespace programs::daemon_death_test {
namespace {

void kill_daemon() { must(::kill(daemon_pid(), SIGKILL)); }

/// Dead objects cannot be destroyed, so a test makes them in a child and leaves them as they are.
template <class Object, class... Arguments>
Object& for_ever(Arguments&&... arguments) {
  return *new Object(std::forward<Arguments>(arguments)...);
}

void expect_flushes_after(void (*ending)()) {
  auto& [side, other] = for_ever<Pair>();
  expect_delivery(side, other, 1);
  side.qp.receive({side.buffer.segment(0, 8)}, 1);
  // It waits for a receive, and so for the daemon's timer.
  side.qp.post({.id = 2});
  ending();
  expect_completion(side.qp->recv_cq, 1, IBV_WC_WR_FLUSH_ERR);
  expect_completion(side.qp->send_cq, 2, IBV_WC_WR_FLUSH_ERR);

  side.qp.post({.id = 3});
  side.qp.receive({side.buffer.segment(0, 8)}, 4);
  expect_completion(side.qp->send_cq, 3, IBV_WC_WR_FLUSH_ERR);
  expect_completion(side.qp->recv_cq, 4, IBV_WC_WR_FLUSH_ERR);
  EXPECT_TRUE(stays_empty(side.qp->send_cq));
  EXPECT_EQ(side.device.next_event().event_type, IBV_EVENT_DEVICE_FATAL);
  EXPECT_EQ(error_of(ibv_alloc_pd(side.device.context())), EIO);
}

TEST(ADaemonThatIsKilled, FlushesTheWorkOfAProgramThatOnlyPolls) {
  for (const char* model : {"mlx4", "rxe"}) {
    if (in_own_fabric({"--adapter", model}))
      return in_child([] { expect_flushes_after(kill_daemon); });
  }
}

TEST(ADaemonThatIsEnded, FlushesWhatIsPostedAfterwardsToo) {
  if (!in_own_fabric()) return;
  in_child([] { expect_flushes_after([] { softhca({"down"}); }); });
}

void expect_sleeper_wakes_after(void (*ending)()) {
  in_child([ending] {
    auto& peer = for_ever<Peer>();
    const auto& device = for_ever<Device>();
    ibv_comp_channel* channel = ibv_create_comp_channel(device.context());
    auto& qp = for_ever<QueuePair>(device, QpShape{.channel = channel});
    peer.connect(qp);
    const auto take_event = [channel] {
      ibv_cq* cq = nullptr;
      void* context = nullptr;
      return ibv_get_cq_event(channel, &cq, &context) == 0 ? 0 : errno;
    };
    for (const std::uint64_t id : {1, 2}) qp.receive({}, id);
    must(ibv_req_notify_cq(qp->recv_cq, 0));
    must(peer.run([](Side& side) { return side.qp.execute({}); }));
    must(take_event());
    expect_completion(qp->recv_cq, 1);
    must(ibv_req_notify_cq(qp->recv_cq, 0));

    auto sleeper = std::async(std::launch::async, take_event);
    EXPECT_EQ(sleeper.wait_for(moment), std::future_status::timeout);
    ending();
    EXPECT_EQ(sleeper.get(), 0);
    expect_completion(qp->recv_cq, 2, IBV_WC_WR_FLUSH_ERR);
    EXPECT_TRUE(readable(channel->fd));
    EXPECT_EQ(take_event(), EIO);
    peer.process().kill();
  });
}

TEST(ADaemonThatIsKilled, WakesThoseWhoSleepOnAChannelThatAnIdlePeerHasSentTo) {
  if (in_own_fabric()) expect_sleeper_wakes_after(kill_daemon);
}

/// The daemon's one child, or 0.
pid_t watcher_of(pid_t daemon) {
  for (const auto& process : std::filesystem::directory_iterator("/proc")) {
    pid_t pid = 0, parent = 0;
    std::string name, state;
    std::ifstream(process.path() / "stat") >> pid >> name >> state >> parent;
    if (parent == daemon && name == "(softhca-watch)") return pid;
  }
  return 0;
}

TEST(ADaemonThatIsKilled, WakesThemAlsoIfItsWatcherWasKilledBefore) {
  if (!in_own_fabric()) return;
  expect_sleeper_wakes_after([] {
    const pid_t daemon = daemon_pid(), first = watcher_of(daemon);
    ASSERT_NE(first, 0);
    must(::kill(first, SIGKILL));
    EXPECT_TRUE(eventually([&] {
      const pid_t now = watcher_of(daemon);
      return now != 0 && now != first;
    }));
    kill_daemon();
  });
}

TEST(ADaemonThatIsKilled, FailsAnRsocketThatSpins) {
  if (!in_own_fabric()) return;
  in_child([] {
    cm::Address address("127.0.0.1", 7471);
    const int listener = rsocket(AF_INET, SOCK_STREAM, 0);
    must(rbind(listener, address.get(), sizeof(sockaddr_in)));
    must(rlisten(listener, 1));
    auto accepted = std::async(std::launch::async, raccept, listener, nullptr, nullptr);
    const int socket = rsocket(AF_INET, SOCK_STREAM, 0);
    must(rconnect(socket, address.get(), sizeof(sockaddr_in)));
    ASSERT_GE(accepted.get(), 0);
    kill_daemon();
    char byte = 0;
    const auto give_up = std::chrono::steady_clock::now() + patience;
    ssize_t received = 0;
    while ((received = rrecv(socket, &byte, 1, MSG_DONTWAIT)) < 0 && errno == EAGAIN) {
      ASSERT_LT(std::chrono::steady_clock::now(), give_up);
    }
    EXPECT_LE(received, 0);
  });
}

TEST(ADaemonThatIsKilled, FailsTheWaitForAConnection) {
  if (!in_own_fabric()) return;
  in_child([] {
    const auto& channel = for_ever<cm::Channel>();
    static_cast<void>(channel.listen().release());
    kill_daemon();
    rdma_cm_event* event = nullptr;
    EXPECT_EQ(cm::error_of(rdma_get_cm_event(channel.get(), &event)), EIO);
  });
}

}  // namespace
}  // namespace programs::daemon_death_test
