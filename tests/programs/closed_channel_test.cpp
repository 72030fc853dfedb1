// Closing an event descriptor under a thread that waits on it, as librdmacm's own programs do.
#include <gtest/gtest.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <string>

namespace closed_channel_test {
namespace {

struct Waiter {
  rdma_event_channel channel;
  std::atomic<pid_t> thread_id{0};
  std::atomic<bool> returned{false};
};

void* wait_for_event(void* argument) {
  Waiter& waiter = *static_cast<Waiter*>(argument);
  waiter.thread_id = gettid();
  rdma_cm_event* event = nullptr;
  rdma_get_cm_event(&waiter.channel, &event);
  waiter.returned = true;
  return nullptr;
}

/// Whether it fell asleep instead of returning.
bool settles_asleep(const Waiter& waiter) {
  for (int looks_asleep = 0; looks_asleep < 20 && !waiter.returned; usleep(1000)) {
    std::string status;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(waiter.thread_id) + "/stat"),
                 status);
    looks_asleep = status.find(") S ") != std::string::npos ? looks_asleep + 1 : 0;
  }
  return !waiter.returned;
}

TEST(ClosedChannel, LeavesItsWaiterWaitingAsLinuxDoes) {
  rdma_event_channel* channel = rdma_create_event_channel();
  ASSERT_NE(channel, nullptr);
  Waiter waiter{*channel};
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, nullptr, wait_for_event, &waiter), 0);
  EXPECT_TRUE(settles_asleep(waiter));
  rdma_destroy_event_channel(channel);
  EXPECT_TRUE(settles_asleep(waiter));
  pthread_cancel(thread);
  pthread_join(thread, nullptr);
}

}  // namespace
}  // namespace closed_channel_test
