// Destroying an rdma_cm id while another thread, which reads its channel, has an event to come.
#include <future>
#include <semaphore>
#include <thread>

#include "programs/support/rdma_cm.hpp"

namespace cm::rdma_cm_reader_test {
namespace {

/// A reader that has taken the id's first event, and then does what the test says.
class EventReader : public testing::Test {
 protected:
  template <class Then>
  void start_reader(Then then) {
    reader = std::async(std::launch::async, [this, then] {
      channel.resolve_address(id, Address("127.0.0.1", 1));
      ready.release();
      then();
    });
    ready.acquire();
  }

  void cause_event_and_destroy() {
    require(rdma_resolve_route(id.get(), 2000) == 0, "rdma_resolve_route");
    require(channel.readable(Channel::patience_ms), "the event");
    id.reset();
  }

  Channel channel;
  Id id = channel.create();
  std::binary_semaphore ready{0};
  std::future<void> reader;
};

// As in rping: had the event gone, the read would block for ever.
TEST_F(EventReader, ThatHasSeenTheChannelReadableGetsItsEventBeforeTheIdGoes) {
  std::atomic<bool> destroying = false;
  start_reader([&] {
    while (!destroying) std::this_thread::yield();
    // Far longer than the command takes, as if it had lost its processor.
    for (const std::clock_t began = std::clock(); std::clock() - began < CLOCKS_PER_SEC / 2000;) {
    }
    rdma_cm_event* event = nullptr;
    require(channel.readable() && rdma_get_cm_event(channel.get(), &event) == 0, "the event");
    rdma_ack_cm_event(event);
  });
  require(rdma_resolve_route(id.get(), 2000) == 0, "rdma_resolve_route");
  require(channel.readable(Channel::patience_ms), "the event");
  destroying = true;
  id.reset();
  reader.get();
}

TEST_F(EventReader, ThatSleepsElsewhereLosesTheEvent) {
  std::promise<void> destroyed;
  start_reader([done = destroyed.get_future().share()] { done.wait(); });
  cause_event_and_destroy();
  EXPECT_FALSE(channel.readable());
  destroyed.set_value();
}

TEST_F(EventReader, ThatComputesLosesTheEvent) {
  std::atomic<bool> destroyed = false;
  start_reader([&] {
    while (!destroyed) {
    }
  });
  cause_event_and_destroy();
  EXPECT_FALSE(channel.readable());
  destroyed = true;
  reader.get();
}

TEST_F(EventReader, ThatHasEndedLosesTheEvent) {
  start_reader([] {});
  reader.get();
  cause_event_and_destroy();
  EXPECT_FALSE(channel.readable());
}

}  // namespace
}  // namespace cm::rdma_cm_reader_test
