// What QPs and processes that run at the same time may do to each other's memory and progress.
#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <thread>

#include "programs/support/features.hpp"
#include "programs/support/target.hpp"
#include "programs/support/transcript.hpp"

namespace programs::neighbours_test {
namespace {

Request add(const Side& side, Remote word, std::uint64_t amount) {
  return {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
          .local = {side.buffer.segment(0, 8)},
          .remote = word,
          .compare_or_add = amount};
}

/// A child that repeats `request(side, count)` on a QP that is connected to `qp`.
std::unique_ptr<Child> start_repeating(QueuePair& qp,
                                       std::function<Request(const Side&, unsigned)> request) {
  auto child = std::make_unique<Child>([&, address = qp.address()](const Pipe& parent) {
    Side far;
    far.qp.connect(address);
    parent.send(far.qp.address());
    parent.await();
    for (unsigned count = 0;; ++count) {
      ASSERT_EQ(far.qp.execute(request(far, count)), IBV_WC_SUCCESS);
      if (count == 100) parent.notify();
    }
  });
  qp.connect(child->receive<QpAddress>());
  child->notify();
  child->await();
  return child;
}

/// The adder reaches the word by system call. The writer does too, or is in the word's process.
TEST(AnAtomic, LosesNoWriteOfAnotherQp) {
  for (const int flags : {MAP_PRIVATE, MAP_SHARED}) {
    for (const Where where : both_places) {
      Peer writer(any_port(), {}, where);
      Side side;
      QueuePair second(side.device);
      writer.connect(second);
      const Mapping memory(page, flags | MAP_ANONYMOUS);
      const auto region = side.device.register_memory(memory.bytes());
      const Remote word = remote_of(*region);
      const auto adder =
          start_repeating(side.qp, [=](const Side& far, unsigned) { return add(far, word, 1); });
      const unsigned lost = writer.run([=](Side& far) {
        unsigned missing = 0;
        for (std::uint64_t epoch = 1; epoch <= 5000; ++epoch) {
          far.buffer.word(8) = epoch << 32;
          EXPECT_EQ(far.qp.execute({IBV_WR_RDMA_WRITE, {far.buffer.segment(8, 8)}, word}),
                    IBV_WC_SUCCESS);
          EXPECT_EQ(far.qp.execute(add(far, word, 0)), IBV_WC_SUCCESS);
          missing += far.buffer.word() >> 32 != epoch;
        }
        return missing;
      });
      adder->kill();
      EXPECT_EQ(lost, 0U);
    }
  }
}

TEST(AnAtomic, OnSharedMemoryExcludesThoseThroughAnotherProcesssRegion) {
  constexpr std::uint64_t each = 10'000;
  const Mapping memory(page, MAP_SHARED | MAP_ANONYMOUS);
  const auto count_up = [&](const Pipe&) {
    Target target;
    const auto region = target.expose(memory.bytes());
    target.peer.run([word = remote_of(*region)](Side& far) {
      for (std::uint64_t count = 0; count < each; ++count) {
        ASSERT_EQ(far.qp.execute(add(far, word, 1)), IBV_WC_SUCCESS);
      }
    });
  };
  { const Child one(count_up), other(count_up); }
  EXPECT_EQ(memory.word(), 2 * each);
}

TEST(AStoppedProcess, HoldsUpNoAtomicOnAnotherWordOfTheSameRegion) {
  Target target;
  QueuePair second(target.side.device);
  const Remote word = target.side.buffer.remote();
  const auto adder =
      start_repeating(second, [=](const Side& far, unsigned) { return add(far, word, 1); });
  for (std::uint64_t round = 1; round <= 20; ++round) {
    adder->stop();
    EXPECT_EQ(target.peer.run([=](Side& far) { return far.qp.execute(add(far, word + 4096, 1)); }),
              IBV_WC_SUCCESS);
    EXPECT_EQ(target.side.buffer.word(4096), round);
    adder->resume();
    std::this_thread::sleep_for(1ms);
  }
  adder->kill();
}

TEST(AStoppedProcess, WithManyKeysInUseHoldsUpNoStrangersDeregistration) {
  Child busy([](const Pipe& parent) {
    const Pair pair(
        any_port(),
        {.capacity = {.max_send_wr = 64, .max_recv_wr = 1, .max_send_sge = 4, .max_recv_sge = 1}});
    std::vector<Owned<ibv_mr>> regions;
    std::vector<Request> chain(
        60, {.opcode = IBV_WR_RDMA_WRITE, .remote = pair.b.buffer.remote(), .flags = 0});
    for (Request& request : chain) {
      for (int count = 0; count < 4; ++count) {
        regions.push_back(pair.a.device.register_memory(pair.a.buffer.bytes()));
        request.local.push_back(segment_of(*regions.back(), 0, 2000));
      }
    }
    chain.back().flags = IBV_SEND_SIGNALED;
    for (parent.notify();; pair.a.qp.sent()) pair.a.qp.post_chain(chain);
  });
  busy.await();
  const Device device;
  const Mapping memory(page);
  for (int round = 0; round < 30; ++round) {
    busy.stop();
    in_child([&] { Device().register_memory(memory.bytes()); });
    busy.resume();
    std::this_thread::sleep_for(1ms);
  }
  busy.kill();
}

TEST_IN_CHILD(ManyPeers, TakeOnlyAFewOfAProgramsDescriptors) {
  std::deque<Peer> peers(20);
  const rlimit few{128, 128};
  must(::setrlimit(RLIMIT_NOFILE, &few));
  const Side side;
  fill(side.buffer.bytes(), 1);
  const std::size_t before = count_descriptors();
  for (Peer& peer : peers) {
    QueuePair qp(side.device);
    peer.connect(qp);
    ASSERT_EQ(qp.execute({IBV_WR_RDMA_WRITE, {side.buffer.segment(0, 8)}, peer.remote()}),
              IBV_WC_SUCCESS);
    EXPECT_TRUE(peer.holds_only(0, 8, 1));
  }
  EXPECT_LE(count_descriptors(), before + 6);
}

TEST_IN_CHILD(AWindow, TakesNoByteOnceItsInvalidationHasCompleted) {
  if (!advertises(Device(), IBV_DEVICE_MEM_WINDOW_TYPE_2B)) return;
  start_transcript();
  cpu_set_t one{};
  CPU_SET(::sched_getcpu(), &one);
  must(::sched_setaffinity(0, sizeof one, &one));
  constexpr std::size_t size = 8 * MiB;
  for (int round = 0; round < 8; ++round) {
    const Pair pair;
    // The writer's next request makes the window's own QP fail, which would flush the invalidation.
    QueuePair closer(pair.b.device);
    closer.connect(closer.address());
    const Buffer source(pair.a.device, size);
    const Buffer target(pair.b.device, size, full_access | IBV_ACCESS_MW_BIND);
    const auto window = own(ibv_alloc_mw(pair.b.device.pd(), IBV_MW_TYPE_2));
    const std::uint32_t key = ibv_inc_rkey(window->rkey);
    ibv_send_wr bind{.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED}, *bad = nullptr;
    bind.bind_mw = {window.get(),
                    key,
                    {target.region.get(), target.remote().address, size, IBV_ACCESS_REMOTE_WRITE}};
    must(ibv_post_send(pair.b.qp.get(), &bind, &bad));
    ASSERT_EQ(pair.b.qp.sent().status, IBV_WC_SUCCESS);
    fill(source.bytes(), 1);
    std::jthread writer([&] {
      const Request write{
          IBV_WR_RDMA_WRITE, {source.segment(0, size)}, {target.remote().address, key}};
      while (pair.a.qp.execute(write) == IBV_WC_SUCCESS) {
      }
    });
    std::this_thread::sleep_for(5ms);
    ASSERT_EQ(closer.execute({.opcode = IBV_WR_LOCAL_INV, .immediate = key}), IBV_WC_SUCCESS);
    std::ranges::fill(target.bytes(size - page), 0);
    writer.join();
    EXPECT_TRUE(is_zero(target.bytes(size - page)));
  }
}

}  // namespace
}  // namespace programs::neighbours_test
