// A request completes before the reply to it, however quickly another thread replies.
#include <sched.h>

#include <future>

#include "programs/support/pair.hpp"

namespace programs::reply_order_test {
namespace {

constexpr std::uint64_t rounds = 500;

/// Both threads share a processor, so the event that wakes the peer can stop the sender at once.
unsigned replies_that_came_first(ibv_wr_opcode opcode) {
  cpu_set_t one{};
  CPU_SET(::sched_getcpu(), &one);
  must(::sched_setaffinity(0, sizeof one, &one));
  const Device device;
  const Owned<ibv_comp_channel> channel = own(ibv_create_comp_channel(device.context()));
  const Owned<ibv_cq> both = device.create_cq();
  const Buffer near(device, page), far(device, page);
  QueuePair client(device, {.send_cq = both.get(), .receive_cq = both.get()});
  QueuePair server(device, {.channel = channel.get()});
  connect(client, server);
  const auto expect_request = [&] {
    server.receive({far.segment(0, 8)});
    must(ibv_req_notify_cq(server->recv_cq, 0));
  };
  expect_request();
  auto replier = std::async(std::launch::async, [&] {
    for (std::uint64_t round = 1; round <= rounds; ++round) {
      ibv_cq* cq = nullptr;
      void* cq_context = nullptr;
      must(ibv_get_cq_event(channel.get(), &cq, &cq_context));
      ibv_ack_cq_events(cq, 1);
      EXPECT_EQ(server.received().status, IBV_WC_SUCCESS);
      expect_request();
      EXPECT_EQ(server.execute({}), IBV_WC_SUCCESS);
    }
  });
  unsigned early = 0;
  for (std::uint64_t round = 1; round <= rounds; ++round) {
    client.receive({});
    client.post({.opcode = opcode, .local = {near.segment(0, 8)}, .remote = far.remote()});
    early += next_completion(both.get()).opcode == IBV_WC_RECV ? 1 : 0;
    EXPECT_EQ(next_completion(both.get()).status, IBV_WC_SUCCESS);
  }
  replier.get();
  return early;
}

TEST_IN_CHILD(AReply, CompletesAfterTheSendThatCausedIt) {
  EXPECT_EQ(replies_that_came_first(IBV_WR_SEND), 0U);
}

TEST_IN_CHILD(AReply, CompletesAfterTheWriteThatCausedIt) {
  EXPECT_EQ(replies_that_came_first(IBV_WR_RDMA_WRITE_WITH_IMM), 0U);
}

}  // namespace
}  // namespace programs::reply_order_test
