// Shared receive queues: many QPs that take their receives from one list.
#include <deque>
#include <map>

#include "programs/support/pair.hpp"

namespace programs::shared_receive_test {
namespace {

/// Three QPs on one SRQ and one CQ, each with a peer.
class SharedReceiveTest : public ScenarioTest {
 protected:
  static constexpr std::size_t slot = 256, size = 100;

  void SetUp() override {
    ScenarioTest::SetUp();
    if (IsSkipped()) return;
    for (int count = 0; count < 3; ++count) {
      peers.emplace_back(port, QpShape{.type = type()}, GetParam().where);
    }
    device.emplace(port);
    if (device->limits.max_srq == 0) GTEST_SKIP() << "the device has no SRQs";
    buffer.emplace(*device, 16 * slot);
    cq = device->create_cq();
    srq = device->create_srq(15, 2);
    for (Peer& peer : peers) {
      peer.connect(qps.emplace_back(
          *device, QpShape{.type = type(), .receive_cq = cq.get(), .srq = srq.get()}));
    }
  }

  void post_slot(std::size_t index) {
    qps[0].receive({buffer->segment(index * slot, 50), buffer->segment(index * slot + 50, 200)},
                   index);
  }

  void start_send(std::size_t from, unsigned seed) {
    peers[from].run([=](Side& side) {
      fill(side.buffer.bytes(0, size), seed);
      side.qp.post({.local = {side.buffer.segment(0, size)}});
    });
  }

  /// Gives the slot that it took.
  std::size_t expect_arrival(std::size_t from, unsigned seed) {
    const ibv_wc received = next_completion(cq.get());
    EXPECT_EQ(received.status, IBV_WC_SUCCESS);
    EXPECT_EQ(received.qp_num, qps[from].number());
    EXPECT_EQ(received.byte_len, qps[from].headroom() + size);
    EXPECT_TRUE(holds(buffer->bytes(received.wr_id * slot + qps[from].headroom(), size), seed));
    EXPECT_EQ(peers[from].run([](Side& side) { return side.qp.sent().status; }), IBV_WC_SUCCESS);
    return received.wr_id;
  }

  std::deque<Peer> peers;
  std::optional<Device> device;
  std::optional<Buffer> buffer;
  Owned<ibv_cq> cq;
  Owned<ibv_srq> srq;
  std::deque<QueuePair> qps;
};

SCENARIO_SUITE(SharedReceives, SharedReceiveTest, .types = all_types, .places = both_places);

TEST_P(SharedReceives, AreTakenInTheOrderOfPostingOverManyLaps) {
  for (std::size_t index = 0; index < 15; ++index) post_slot(index);
  for (unsigned message = 0; message < 100; ++message) {
    start_send(message % 3, message);
    ASSERT_EQ(expect_arrival(message % 3, message), message % 15);
    post_slot(message % 15);
  }
}

TEST_P(SharedReceives, OutliveAQpThatFailsOrIsDestroyed) {
  post_slot(4);
  qps[1].move_to(IBV_QPS_ERR);
  const ibv_async_event event = device->next_event();
  EXPECT_EQ(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
  EXPECT_EQ(event.element.qp, qps[1].get());
  qps[2].destroy();
  EXPECT_TRUE(stays_empty(cq.get()));
  EXPECT_EQ(ibv_destroy_srq(srq.get()), EBUSY);
  start_send(0, 1);
  EXPECT_EQ(expect_arrival(0, 1), 4U);
}

TEST_P(SharedReceives, ThatAreTooShortFailOnlyTheQpThatTookThem) {
  qps[0].receive({buffer->segment(0, size - 1)}, 7);
  post_slot(1);
  start_send(2, 1);
  const ibv_wc failed = next_completion(cq.get());
  EXPECT_EQ(failed.status, IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(failed.wr_id, 7U);
  EXPECT_EQ(failed.qp_num, qps[2].number());
  start_send(1, 2);
  EXPECT_EQ(expect_arrival(1, 2), 1U);
}

SCENARIO_SUITE(ReliableSharedReceives, SharedReceiveTest, .places = both_places);

TEST_P(ReliableSharedReceives, ThatHaveRunOutMakeTheSenderWait) {
  start_send(1, 1);
  EXPECT_TRUE(stays_empty(cq.get()));
  post_slot(3);
  EXPECT_EQ(expect_arrival(1, 1), 3U);
}

TEST_P(ReliableSharedReceives, AreEachTakenOnceWhenAllPeersSendAtOnce) {
  constexpr std::uint32_t each = 60;
  for (std::size_t index = 0; index < 15; ++index) post_slot(index);
  for (Peer& peer : peers) {
    peer.run([](Side& side) {
      for (std::uint32_t message = 0; message < each; ++message) {
        fill(side.buffer.bytes(message * slot, size), message);
        side.qp.post({.local = {side.buffer.segment(message * slot, size)}});
      }
    });
  }
  std::map<std::uint32_t, std::uint32_t> seen;
  for (std::size_t message = 0; message < each * peers.size(); ++message) {
    const ibv_wc received = next_completion(cq.get());
    ASSERT_EQ(received.status, IBV_WC_SUCCESS);
    ASSERT_TRUE(holds(buffer->bytes(received.wr_id * slot, size), seen[received.qp_num]++));
    post_slot(received.wr_id);
  }
  EXPECT_TRUE(stays_empty(cq.get()));
}

}  // namespace
}  // namespace programs::shared_receive_test
