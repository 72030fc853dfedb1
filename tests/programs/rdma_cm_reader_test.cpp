// Destroying an rdma_cm id or its channel while another thread, which reads that, is not done.
#include <pthread.h>
#include <sched.h>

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

/// Binds the calling thread, and those that it starts, to the processor that it is on.
class OneProcessor {
 public:
  OneProcessor() {
    ::sched_getaffinity(0, sizeof former_, &former_);
    cpu_set_t one{};
    CPU_SET(::sched_getcpu(), &one);
    require(::sched_setaffinity(0, sizeof one, &one) == 0, "sched_setaffinity");
  }
  OneProcessor(const OneProcessor&) = delete;
  ~OneProcessor() { ::sched_setaffinity(0, sizeof former_, &former_); }

 private:
  cpu_set_t former_{};
};

// As in rping, whose main thread is woken by the last acknowledgement and closes the channel.
TEST(ClosingAChannel, LetsAReaderThatHasLostItsProcessorGetBackToItsRead) {
  static std::atomic<bool> has_event, closing, has_failed;
  const OneProcessor shared;
  rdma_event_channel* channel = rdma_create_event_channel();
  rdma_cm_id* id = nullptr;
  require(rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP) == 0, "rdma_create_id");
  require(rdma_resolve_addr(id, nullptr, Address("127.0.0.1", 1).get(), 2000) == 0, "resolving");
  const auto read_events = [](void* argument) -> void* {
    rdma_event_channel own = *static_cast<rdma_event_channel*>(argument);
    for (rdma_cm_event* event = nullptr; rdma_get_cm_event(&own, &event) == 0;) {
      rdma_ack_cm_event(event);
      // It stays ready to run, but only when the closing thread leaves it the processor.
      for (has_event = true; !closing;) std::this_thread::yield();
    }
    has_failed = true;
    return nullptr;
  };
  has_event = closing = has_failed = false;
  pthread_t reader{};
  require(::pthread_create(&reader, nullptr, read_events, channel) == 0, "pthread_create");
  while (!has_event) std::this_thread::yield();
  rdma_destroy_id(id);
  closing = true;
  rdma_destroy_event_channel(channel);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  EXPECT_FALSE(has_failed);
  ::pthread_cancel(reader);
  ::pthread_join(reader, nullptr);
}

}  // namespace
}  // namespace cm::rdma_cm_reader_test
