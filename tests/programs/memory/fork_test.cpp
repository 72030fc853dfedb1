// Children, fork handlers, and programs that close descriptors which are not theirs.
#include <sys/syscall.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <mutex>
#include <thread>

#include "programs/support/features.hpp"
#include "programs/support/target.hpp"

namespace programs::fork_test {
namespace {

int status_of(pid_t child) {
  int status = -1;
  EXPECT_TRUE(eventually([&] { return ::waitpid(child, &status, WNOHANG) == child; }));
  return status;
}

const std::array<pid_t (*)(), 3> forks{
    ::fork, ::_Fork, [] { return static_cast<pid_t>(::syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)); }};

TEST_IN_CHILD(AChild, HoweverItIsMadeCannotWriteToItsParentsQueues) {
  Target target;
  const Side& side = target.side;
  fill(side.buffer.bytes(), 1);
  for (const auto make : forks) {
    const Request write{IBV_WR_RDMA_WRITE, {side.buffer.segment(0, 100)}, target.peer.remote(page)};
    side.qp.post({IBV_WR_RDMA_WRITE,
                  {side.buffer.segment(0, 1)},
                  target.peer.remote(),
                  IBV_SEND_SIGNALED,
                  7});
    const pid_t child = make();
    if (child == 0) {
      ibv_wc taken{};
      std::ignore = side.qp.try_post(write);
      std::ignore = side.qp.try_receive({side.buffer.segment(0, 1)}, 99);
      ibv_poll_cq(side.qp->send_cq, 1, &taken);
      ::_exit(0);
    }
    EXPECT_EQ(status_of(child), 0);
    expect_completion(side.qp->send_cq, 7);
    side.qp.receive({side.buffer.segment(page, 10)}, 8);
    target.peer.run([](Side& far) { EXPECT_EQ(far.qp.execute({}), IBV_WC_SUCCESS); });
    expect_completion(side.qp->recv_cq, 8);
    EXPECT_TRUE(stays_empty(side.qp->send_cq));
    EXPECT_TRUE(target.peer.holds_only(0, 1, 1));
  }
}

TEST_IN_CHILD(AChild, HasNoSharedMappingOfItsParentsQueuesBeforeItsFirstVerb) {
  const Pair pair;
  const auto count_own_queues = [] {
    std::ifstream maps("/proc/self/maps");
    std::size_t count = 0;
    for (std::string line; std::getline(maps, line);) {
      const std::size_t size =
          std::stoul(line.substr(line.find('-') + 1), nullptr, 16) - std::stoul(line, nullptr, 16);
      // The others are the adapter's windows on other processes, which no provider knows of.
      count += line.find("rw-s") != std::string::npos && size < 256 * MiB &&
               line.find("softhca-memory") != std::string::npos;
    }
    return count;
  };
  EXPECT_GT(count_own_queues(), 0U);
  for (const auto make : forks) {
    const pid_t child = make();
    if (child == 0) ::_exit(count_own_queues() == 0 ? 0 : 1);
    EXPECT_EQ(status_of(child), 0);
  }
}

TEST_IN_CHILD(AChild, CanDestroyAllThatItHasInheritedAndItsParentKeepsIt) {
  std::optional<Pair> pair(std::in_place);
  auto channel = own(ibv_create_comp_channel(pair->a.device.context()));
  std::optional<QueuePair> armed(std::in_place, pair->a.device, QpShape{.channel = channel.get()});
  armed->connect(armed->address());
  must(ibv_req_notify_cq((*armed)->send_cq, 0));
  EXPECT_EQ(armed->execute({IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  must(ibv_get_cq_event(channel.get(), &cq, &context));
  ibv_ack_cq_events(cq, 1);
  const auto destroy_all = [&] {
    armed.reset();
    channel.reset();
    pair.reset();
  };
  in_child([&] {
    in_child(destroy_all);
    destroy_all();
  });
  expect_delivery(pair->a, pair->b, 1);
  EXPECT_EQ(armed->execute({IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
}

TEST(AForkHandler, MayCallVerbsOrTakeALockUnderWhichAnotherThreadDoes) {
  // Its handlers have to be older than the adapter's, and so its process new.
  if (!in_own_fabric()) return;
  static std::optional<Device> device;
  static std::mutex lock;
  static const Mapping memory(page);
  const auto verbs_and_unlock = [] {
    Device().register_memory(memory.bytes());
    lock.unlock();
  };
  must(::pthread_atfork(
      [] {
        lock.lock();
        device->register_memory(memory.bytes());
      },
      verbs_and_unlock, verbs_and_unlock));
  device.emplace();
  const std::jthread user([](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::yield()) {
      const std::lock_guard held(lock);
      device->create_cq();
    }
  });
  const std::jthread other([](const std::stop_token& stop) {
    while (!stop.stop_requested()) device->register_memory(memory.bytes());
  });
  for (int round = 0; round < 20; ++round) {
    const pid_t child = ::fork();
    if (child == 0) ::_exit(Pair().a.qp.execute({IBV_WR_RDMA_WRITE}));
    ASSERT_EQ(status_of(child), 0);
  }
}

/// Not through libc, so that no hook can see it.
void close_unseen(long first) {
#ifdef __x86_64__
  long result = SYS_close_range;
  asm volatile("syscall" : "+a"(result) : "D"(first), "S"(~0U), "d"(0) : "rcx", "r11", "memory");
#else
  const long result = ::syscall(SYS_close_range, first, ~0U, 0);
#endif
  ASSERT_EQ(result, 0);
}

TEST(ClosingOtherPeoplesDescriptors, IsNotTakenForTheEndOfTheProcess) {
  enum class Next { verb, post, discard };
  for (const Next next : {Next::verb, Next::post, Next::discard}) {
    in_child([=] {
      Target target;
      const Mapping memory(4 * page);
      const auto region = target.expose(memory.bytes());
      target.exercise(*region, memory.bytes());
      must(static_cast<int>(::syscall(SYS_close_range, 100, ~0U, 0)));
      target.exercise(memory.bytes());
      for (int round = 0; round < 2; ++round) {
        close_unseen(100);
        // For the daemon to see it.
        target.peer.state();
        ASSERT_EQ(target.peer_writes(remote_of(*region), page, round), IBV_WC_SUCCESS);
        EXPECT_TRUE(holds(memory.bytes(0, page), round));
        if (next == Next::verb) target.side.device.create_cq();
        if (next == Next::discard) must(::madvise(memory.data() + 3 * page, page, MADV_DONTNEED));
        target.exercise(*region, memory.bytes(0, 3 * page));
      }
    });
  }
}

TEST(ClosingOtherPeoplesDescriptors, StillLetsTheDaemonSeeTheProcessEnd) {
  Side side;
  Peer peer;
  peer.connect(side.qp, impatient);
  peer.run([](Side&) { close_unseen(100); });
  EXPECT_EQ(side.qp.execute({IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  const std::string pid = "\"pid\": " + std::to_string(peer.process().pid()) + ",";
  EXPECT_NE(softhca({"status", "--json"}).find(pid), std::string::npos);
  peer.process().kill();
  EXPECT_EQ(side.qp.execute({IBV_WR_RDMA_WRITE}), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(softhca({"status", "--json"}).find(pid), std::string::npos);
}

TEST_IN_CHILD(WhatOnlyTheDaemonWrites, IsReadOnlyInPrograms) {
  const Device device;
  std::ifstream maps("/proc/self/maps");
  std::string line;
  while (std::getline(maps, line) && line.find("softhca-fabric") == std::string::npos) {
  }
  EXPECT_NE(line.find(" r--s 00000000 "), std::string::npos) << line;
}

}  // namespace
}  // namespace programs::fork_test
