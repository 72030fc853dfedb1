// A short send to a process that polls waits in a slot. Nobody may be able to tell.
#include <atomic>
#include <fstream>

#include "programs/support/features.hpp"
#include "programs/support/target.hpp"

namespace programs::slots_test {
namespace {

constexpr std::size_t size = 100;

/// This process receives. It has been polling, and its peer has just sent a message.
class WaitingMessage : public testing::Test {
 protected:
  explicit WaitingMessage(ibv_qp_type type = IBV_QPT_RC) : peer(any_port(), {.type = type}) {
    qp.emplace(device, QpShape{.type = type, .channel = channel.get()});
    peer.connect(*qp);
    for (unsigned seed = 10; seed < 30; ++seed) {
      send(size, seed);
      EXPECT_EQ(qp->received().status, IBV_WC_SUCCESS);
    }
    send(size, 1);
  }

  void send(std::size_t length, std::size_t seed) {
    qp->receive({buffer.segment(0, qp->headroom() + length)}, seed);
    ibv_wc none{};
    for (int polls = 0; polls < 20'000; ++polls) ASSERT_EQ(ibv_poll_cq(cq(), 1, &none), 0);
    peer.run([=](Side& far) {
      fill(far.buffer.bytes(0, length), seed);
      EXPECT_EQ(far.qp.execute({.local = {far.buffer.segment(0, length)}}), IBV_WC_SUCCESS);
    });
  }
  ibv_cq* cq() const { return (*qp)->recv_cq; }
  testing::AssertionResult has_landed() const {
    return holds(buffer.bytes(qp->headroom(), size), 1);
  }

  std::size_t peers_writes() {
    std::ifstream counts("/proc/" + std::to_string(peer.process().pid()) + "/io");
    std::string name;
    std::size_t count = 0;
    while (counts >> name >> count && name != "syscw:") {
    }
    return count;
  }
  void expect_all_sizes_to_arrive(std::size_t longest) {
    expect_completion(cq(), 1);
    const std::size_t before = peers_writes();
    constexpr std::size_t messages = 100;
    for (std::size_t seed = 2; seed < 2 + messages; ++seed) {
      const std::size_t length = seed % 2 == 0 ? seed : 1 + seed * 7919 % longest;
      send(length, seed);
      EXPECT_EQ(expect_completion(cq(), seed).byte_len, qp->headroom() + length);
      ASSERT_TRUE(holds(buffer.bytes(qp->headroom(), length), seed));
    }
    if (fast_path_is_on()) {
      EXPECT_LT(peers_writes() - before, messages / 4);
    }
  }

  Peer peer;
  Device device;
  /// From before any CQ, so the provider's own.
  const decltype(ibv_context_ops::poll_cq) unhooked_poll = device.context()->ops.poll_cq;
  Buffer buffer{device, Side::buffer_size};
  Owned<ibv_comp_channel> channel = own(ibv_create_comp_channel(device.context()));
  std::optional<QueuePair> qp;
};

TEST_F(WaitingMessage, OfAnySizeArrivesWithoutASystemCall) { expect_all_sizes_to_arrive(16 * KiB); }

struct WaitingDatagram : WaitingMessage {
  WaitingDatagram() : WaitingMessage(Device().offers(IBV_QPT_UD) ? IBV_QPT_UD : IBV_QPT_RC) {}
};
TEST_F(WaitingDatagram, OfAnySizeArrivesWithoutASystemCall) {
  expect_all_sizes_to_arrive(device.mtu_bytes());
}

TEST_F(WaitingMessage, IsInPlaceForAReadThroughAnotherQpAndKey) {
  Target other;
  const auto region = other.expose(buffer.bytes());
  expect_completion(cq(), 1);
  send(size, 2);
  EXPECT_TRUE(other.peer_reads(remote_of(*region), size, 2));
}

TEST_F(WaitingMessage, LandsBeforeAWriteThatFollowsIt) {
  peer.run([to = buffer.remote(size / 2)](Side& far) {
    fill(far.buffer.bytes(0, size), 2);
    EXPECT_EQ(far.qp.execute({IBV_WR_RDMA_WRITE, {far.buffer.segment(0, size)}, to}),
              IBV_WC_SUCCESS);
  });
  EXPECT_TRUE(holds(buffer.bytes(0, size / 2), 1));
  expect_completion(cq(), 1);
  EXPECT_TRUE(holds(buffer.bytes(size / 2, size), 2));
}

TEST_F(WaitingMessage, IsInPlaceForASendFromItsBuffer) {
  ASSERT_EQ(qp->execute({IBV_WR_RDMA_WRITE, {buffer.segment(0, size)}, peer.remote(page)}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(peer.holds(page, size, 1));
}

TEST_F(WaitingMessage, CompletesBeforeAnEmptyMessageThatFollowsIt) {
  qp->receive({}, 2);
  peer.run([](Side& far) { EXPECT_EQ(far.qp.execute({}), IBV_WC_SUCCESS); });
  expect_completion(cq(), 1);
  expect_completion(cq(), 2);
  EXPECT_TRUE(has_landed());
}

TEST_F(WaitingMessage, CompletesBeforeTheFlush) {
  qp->receive({}, 2);
  qp->move_to(IBV_QPS_ERR);
  expect_completion(cq(), 1);
  expect_completion(cq(), 2, IBV_WC_WR_FLUSH_ERR);
  EXPECT_TRUE(has_landed());
}

TEST_F(WaitingMessage, IsInPlaceOnceItsRegionIsDeregistered) {
  buffer.region.reset();
  EXPECT_TRUE(has_landed());
  expect_completion(cq(), 1);
}

TEST_F(WaitingMessage, DoesNotCompleteAfterAReset) {
  qp->move_to(IBV_QPS_RESET);
  EXPECT_TRUE(has_landed());
  // Not every provider removes the completions that a reset finds.
  ibv_wc earlier{};
  unhooked_poll(cq(), 1, &earlier);
  EXPECT_TRUE(stays_empty(cq()));
}

TEST_F(WaitingMessage, GoesToTheOldPagesIfTheyAreDiscarded) {
  must(::madvise(buffer.data(), page, MADV_DONTNEED));
  expect_completion(cq(), 1);
  EXPECT_TRUE(is_zero(buffer.bytes()));
}

TEST_F(WaitingMessage, CausesAnEventAsSoonAsItsCqIsArmed) {
  // Now and then the daemon sees the doorbell before the hook does, and is still at work.
  constexpr int rounds = 10;
  int at_once = 0;
  for (int round = 0; round < rounds; ++round) {
    must(ibv_req_notify_cq(cq(), 0));
    if (readable(channel->fd, 0ms)) ++at_once;
    ASSERT_TRUE(readable(channel->fd));
    EXPECT_TRUE(has_landed());
    ibv_cq* notified = nullptr;
    void* context = nullptr;
    must(ibv_get_cq_event(channel.get(), &notified, &context));
    ibv_ack_cq_events(notified, 1);
    expect_completion(cq(), 1);
    fill(buffer.bytes(0, size), 2);
    send(size, 1);
  }
  EXPECT_GT(at_once, rounds / 2);
}

TEST_F(WaitingMessage, OutlivesItsSender) {
  peer.process().kill();
  expect_completion(cq(), 1);
  EXPECT_TRUE(has_landed());
}

TEST_F(WaitingMessage, LandsIfItsProgramOnlyWatchesTheBuffer) {
  EXPECT_TRUE(eventually([&] { return static_cast<bool>(has_landed()); }));
  expect_completion(cq(), 1);
}

TEST_F(WaitingMessage, IsInPlaceWhenAPollThatNoHookSeesFindsItsCompletion) {
  ibv_wc found{};
  ASSERT_TRUE(eventually([&] { return unhooked_poll(cq(), 1, &found) == 1; }));
  EXPECT_EQ(found.wr_id, 1U);
  EXPECT_TRUE(has_landed());
}

}  // namespace
}  // namespace programs::slots_test
