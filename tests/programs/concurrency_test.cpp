// Threads and processes that use the adapter at the same moment.
#include <atomic>
#include <cstring>
#include <deque>
#include <future>
#include <mutex>

#include "programs/support/pair.hpp"

namespace programs::concurrency_test {
namespace {

constexpr unsigned workers = 4;

void on_threads(const std::function<void(unsigned worker)>& work) {
  std::vector<std::future<void>> threads;
  for (unsigned worker = 0; worker < workers; ++worker) {
    threads.push_back(std::async(std::launch::async, work, worker));
  }
  for (auto& thread : threads) thread.get();
}

Request add_one(const Buffer& result, Remote counter, std::size_t offset = 0) {
  return {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
          .local = {result.segment(offset, 8)},
          .remote = counter,
          .compare_or_add = 1};
}

TEST_IN_CHILD(Threads, MakeUseAndDestroyObjectsOfOneContext) {
  const Device device;
  on_threads([&](unsigned worker) {
    for (unsigned round = 0; round < 25; ++round) {
      const Buffer from(device, 3 * page), to(device, 3 * page);
      QueuePair sender(device), receiver(device);
      connect(sender, receiver);
      fill(from.bytes(), worker * 100 + round);
      receiver.receive({to.segment(0, to.size())});
      ASSERT_EQ(sender.execute({.local = {from.segment(0, from.size())}}), IBV_WC_SUCCESS);
      ASSERT_EQ(receiver.received().status, IBV_WC_SUCCESS);
      ASSERT_TRUE(holds(to.bytes(), worker * 100 + round));
    }
  });
}

TEST_IN_CHILD(Threads, ShareOneQpAndEachRequestRunsOnce) {
  constexpr unsigned rounds = 3000;
  const Pair pair;
  // libqedr does not lock a CQ.
  std::mutex polling;
  on_threads([&](unsigned worker) {
    for (unsigned round = 0; round < rounds; ++round) {
      pair.a.qp.post(add_one(pair.a.buffer, pair.b.buffer.remote(), 8 * worker));
      const std::lock_guard lock(polling);
      ASSERT_EQ(pair.a.qp.sent().status, IBV_WC_SUCCESS);
    }
  });
  EXPECT_EQ(pair.b.buffer.word(), workers * rounds);
  EXPECT_TRUE(stays_empty(pair.a.qp->send_cq));
}

TEST_IN_CHILD(Threads, CompleteIntoOneCqAndEachQpStaysInOrder) {
  constexpr unsigned rounds = 1000;
  const Device device;
  const auto cq = device.create_cq(workers * rounds);
  std::deque<QueuePair> senders, receivers;
  for (unsigned worker = 0; worker < workers; ++worker) {
    const QpShape deep{.capacity = {1, rounds, 1, 1, 0}, .receive_cq = cq.get()};
    connect(senders.emplace_back(device), receivers.emplace_back(device, deep));
  }
  on_threads([&](unsigned worker) {
    for (unsigned round = 0; round < rounds; ++round) {
      receivers[worker].receive({}, worker);
      senders[worker].execute({.opcode = IBV_WR_SEND_WITH_IMM, .immediate = round});
    }
  });
  std::array<unsigned, workers> seen{};
  for (unsigned count = 0; count < workers * rounds; ++count) {
    const ibv_wc received = next_completion(cq.get());
    ASSERT_EQ(received.status, IBV_WC_SUCCESS);
    ASSERT_EQ(received.imm_data, seen.at(received.wr_id)++);
  }
}

TEST_IN_CHILD(Threads, ThatComeAndGoInTheirHundredsAreAllServed) {
  const Pair pair;
  for (unsigned round = 0; round < 150; ++round) {
    on_threads([&](unsigned) { pair.a.qp.post(add_one(pair.a.buffer, pair.b.buffer.remote())); });
    // On this thread, since libqedr does not lock a CQ.
    for (unsigned worker = 0; worker < workers; ++worker) pair.a.qp.sent();
  }
  EXPECT_EQ(pair.b.buffer.word(), 150 * workers);
}

TEST(Processes, AddToOneWordAndNoAdditionIsLostOrSeenTwice) {
  constexpr std::uint64_t rounds = 5000, total = workers * rounds;
  const Device device;
  const Buffer counter(device, page);
  // The same word through a region that covers only part of its page.
  const auto partial = device.register_memory(counter.bytes(0, 8));
  std::deque<QueuePair> qps;
  std::deque<Child> adders;
  for (unsigned worker = 0; worker < workers; ++worker) {
    const Remote word = worker % 2 == 0 ? counter.remote() : remote_of(*partial);
    const QpAddress target = qps.emplace_back(device).address();
    const Child& adder = adders.emplace_back([&](const Pipe& parent) {
      Side side;
      side.qp.connect(target);
      parent.send(side.qp.address());
      parent.await();
      std::uint64_t sum = 0;
      for (std::uint64_t round = 0; round < rounds; ++round) {
        ASSERT_EQ(side.qp.execute(add_one(side.buffer, word)), IBV_WC_SUCCESS);
        sum += side.buffer.word();
      }
      parent.send(sum);
    });
    qps.back().connect(adder.receive<QpAddress>());
  }
  for (const Child& adder : adders) adder.notify();
  std::uint64_t sum = 0;
  for (const Child& adder : adders) sum += adder.receive<std::uint64_t>();
  EXPECT_EQ(counter.word(), total);
  EXPECT_EQ(sum, total * (total - 1) / 2);
}

TEST(Processes, NeverWriteOnceTheTargetHasWithdrawnItsRegionOrQp) {
  const std::array<void (*)(Side&), 3> withdrawals{
      [](Side& side) { side.buffer.region.reset(); }, [](Side& side) { side.qp.destroy(); },
      [](Side& side) { side.qp.move_to(IBV_QPS_RESET); }};
  for (std::size_t trial = 0; trial < 15; ++trial) {
    Side side;
    Child writer([address = side.qp.address(), remote = side.buffer.remote()](const Pipe& parent) {
      Side far;
      far.qp.connect(address, impatient);
      fill(far.buffer.bytes(), 1);
      parent.send(far.qp.address());
      parent.await();
      const Request write{IBV_WR_RDMA_WRITE, {far.buffer.segment(0, Side::buffer_size)}, remote};
      while (far.qp.execute(write) == IBV_WC_SUCCESS) continue;
    });
    side.qp.connect(writer.receive<QpAddress>());
    writer.notify();
    ASSERT_TRUE(eventually([&] { return std::atomic_ref(side.buffer.word()).load() != 0; }));
    withdrawals[trial % withdrawals.size()](side);
    std::memset(side.buffer.data(), 0, Side::buffer_size);
    writer.join();
    EXPECT_TRUE(is_zero(side.buffer.bytes())) << "in trial " << trial;
  }
}

/// Runs `play` in this process and in a child, with their sides connected.
void at_both_ends(const std::function<void(Side& side, Remote other, bool first)>& play) {
  const auto end = [&](const Pipe& other, bool first) {
    Side side;
    other.send(side.qp.address());
    side.qp.connect(other.receive<QpAddress>());
    other.send(side.buffer.remote());
    play(side, other.receive<Remote>(), first);
    other.notify();
    other.await();
  };
  const Child second([&](const Pipe& parent) { end(parent, false); });
  end(second, true);
}

TEST(Processes, SendToEachOtherAtOnceWithoutDeadlockOrLoss) {
  at_both_ends([](Side& side, Remote, bool) {
    constexpr std::size_t size = 5000;
    for (unsigned round = 0; round < 2000; ++round) {
      side.qp.receive({side.buffer.segment(size, size)});
      fill(side.buffer.bytes(0, size), round);
      ASSERT_EQ(side.qp.execute({.local = {side.buffer.segment(0, size)}}), IBV_WC_SUCCESS);
      ASSERT_EQ(side.qp.received().status, IBV_WC_SUCCESS);
      ASSERT_TRUE(holds(side.buffer.bytes(size, size), round));
    }
  });
}

TEST(Processes, ThatSpinOnTheLastByteOfAWriteThenSeeAllOfIt) {
  at_both_ends([](Side& side, Remote other, bool first) {
    constexpr std::size_t size = 100'003;
    const Bytes incoming = side.buffer.bytes(0, size);
    const std::atomic_ref last(incoming.back());
    for (unsigned round = 0; round < 300; ++round) {
      fill(side.buffer.bytes(size, size), round);
      const Request write{IBV_WR_RDMA_WRITE, {side.buffer.segment(size, size)}, other};
      if (first) side.qp.execute(write);
      ASSERT_TRUE(eventually([&] { return last.load() != 0; }));
      // The end first, before a copy that is still under way could catch up.
      ASSERT_TRUE(holds(incoming.last(256), round, size - 256));
      ASSERT_TRUE(holds(incoming, round));
      last.store(0);
      if (!first) side.qp.execute(write);
    }
  });
}

}  // namespace
}  // namespace programs::concurrency_test
