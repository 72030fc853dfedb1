// Programs that stall or hang: what they are told after a while, and what `status` says of them.
#include <algorithm>
#include <thread>

#include "programs/support/rdma_cm.hpp"
#include "programs/support/transcript.hpp"

namespace programs {
namespace {

/// Waits until `status` has each of these.
void await_status(const std::vector<std::string>& facts) {
  std::string status;
  const auto is_there = [&](const std::string& fact) {
    return status.find(fact) != std::string::npos;
  };
  EXPECT_TRUE(eventually([&] {
    status = softhca({"status"});
    return std::ranges::all_of(facts, is_there);
  })) << status;
}

void take_event(ibv_comp_channel* channel) {
  ibv_cq* cq = nullptr;
  void* unused = nullptr;
  must(ibv_get_cq_event(channel, &cq, &unused));
}

MISTAKE(Hang, OneLongWaitForAReceiveIsToldBeforeItIsOver) {
  const Pair pair(any_port(), {}, {.rnr_timer = 0});
  if (!wrong) pair.b.qp.receive({});
  pair.a.qp.post({});
  if (!wrong) return static_cast<void>(pair.a.qp.sent());
  await_told(
      {"is stalled for ", name_of(pair.a.qp), "each retry waits 655 ms", "0 posted, 0 consumed"});
}

MISTAKE(Hang, EndlessRetriesForAReceive) {
  const Pair pair(any_port(), {}, {.rnr_timer = 12});
  pair.a.qp.post({});
  if (wrong) {
    await_told({"receiver is not ready (RNR)", name_of(pair.b.qp), "which means for ever"});
    await_status({"waiting: send on " + name_of(pair.a.qp) + " has waited", "for a receive (RNR)"});
  }
  pair.b.qp.receive({});
  EXPECT_EQ(pair.a.qp.sent().status, IBV_WC_SUCCESS);
  EXPECT_EQ(times_told(), wrong);
}

MISTAKE(Hang, NoTimeoutAndAPeerThatIsNotReady) {
  Side a, b;
  a.qp.connect(b.qp.address(), {.timeout = 0});
  if (!wrong) b.qp.connect(a.qp.address());
  a.qp.post({IBV_WR_RDMA_WRITE, {a.buffer.segment(0, 8)}, b.buffer.remote()});
  if (wrong) await_told({"without an answer", name_of(b.qp), "is in RESET", "wait for ever"});
}

MISTAKE(Hang, AnErrorThatIsNeverPolled) {
  const Pair pair;
  Request request{IBV_WR_RDMA_WRITE, {pair.a.buffer.segment(0, 8)}, pair.b.buffer.remote()};
  if (wrong) request.local[0].lkey = 0;
  pair.a.qp.post(request);
  if (!wrong) return;
  await_told({"RDMA write on " + name_of(pair.a.qp) + " completed with IBV_WC_LOC_PROT_ERR"});
  await_status({"last error: RDMA write completed with IBV_WC_LOC_PROT_ERR: lkey 0x0"});
}

MISTAKE(Hang, NoPollAfterArming) {
  const Device device;
  const Buffer buffer(device, page);
  const auto channel = own(ibv_create_comp_channel(device.context()));
  QueuePair qp(device, {.channel = channel.get()});
  qp.connect(qp.address());
  const Request request{IBV_WR_RDMA_WRITE, {buffer.segment(0, 8)}, buffer.remote(8)};
  must(ibv_req_notify_cq(qp->send_cq, 0));
  qp.post(request);
  take_event(channel.get());
  must(ibv_req_notify_cq(qp->send_cq, 0));
  if (!wrong) qp.sent();

  std::thread waiter(take_event, channel.get());
  const std::string condition =
      wrong ? "holds 1 completion from before it was armed" : "is armed and empty";
  await_status({"waiting: a thread is blocked in ibv_get_cq_event", condition});
  if (wrong) await_told({"ibv_get_cq_event waits", condition, "poll until it is empty"});
  qp.post(request);
  waiter.join();
  ibv_ack_cq_events(qp->send_cq, 2);
}

MISTAKE(Hang, ACompletionEventThatIsNotAcknowledged) {
  const Device device;
  const auto channel = own(ibv_create_comp_channel(device.context()));
  auto cq = device.create_cq(16, channel.get());
  {
    QueuePair qp(device, {.send_cq = cq.get()});
    qp.connect(qp.address());
    must(ibv_req_notify_cq(cq.get(), 0));
    qp.post({IBV_WR_RDMA_WRITE});
    take_event(channel.get());
  }
  ibv_cq* const destroyed = cq.get();
  if (!wrong) return ibv_ack_cq_events(destroyed, 1);
  std::thread destroyer([&] { cq.reset(); });
  await_status({"waiting: ibv_destroy_cq(CQ 0x", "taken 1 event and acknowledged 0"});
  await_told({"waits for events to be acknowledged", "ibv_ack_cq_events"});
  ibv_ack_cq_events(destroyed, 1);
  destroyer.join();
}

MISTAKE(Hang, ACmEventThatIsNotAcknowledged) {
  const cm::Channel channel;
  cm::Id id = channel.create();
  must(rdma_resolve_addr(id.get(), nullptr, cm::Address("127.0.0.1").get(), 2000));
  rdma_cm_event* event = nullptr;
  must(rdma_get_cm_event(channel.get(), &event));
  if (!wrong) return must(rdma_ack_cm_event(event));
  std::thread destroyer([&] { id.reset(); });
  await_status({"waiting: rdma_destroy_id waits", "call rdma_ack_cm_event"});
  await_told({"rdma_destroy_id waits for events to be acknowledged"});
  must(rdma_ack_cm_event(event));
  destroyer.join();
}

TEST_IN_CHILD(Hang, StatusSaysWhoHasToAnswerAConnectRequest) {
  const cm::Channel server, client;
  const cm::Id listener = server.listen();
  const cm::Id id = client.dial(cm::loopback(listener));
  std::thread waiter([&] {
    rdma_cm_event* event = nullptr;
    must(rdma_get_cm_event(client.get(), &event));
    must(rdma_ack_cm_event(event));
  });
  await_status({"a thread is blocked in rdma_get_cm_event",
                "waits for " + process_name(::getpid()) + " to call rdma_get_cm_event"});
  const cm::Id accepted = server.take_request();
  must(cm::accept(accepted));
  waiter.join();
}

MISTAKE_IF(Device().offers(IBV_QPT_UD), Hang, AReceiverThatStopsPostingButNotOneThatIsSlow) {
  const Pair pair(any_port(), {.type = IBV_QPT_UD});
  const Request request{.local = {pair.a.buffer.segment(0, 8)}};
  for (int left = 40; left != 0; --left) pair.b.qp.receive({pair.b.buffer.segment(0, 64)});
  for (int left = 41; left != 0; --left) ASSERT_EQ(pair.a.qp.execute(request), IBV_WC_SUCCESS);
  if (!wrong) return pair.b.qp.receive({pair.b.buffer.segment(0, 64)});
  await_told({"was dropped", "40 posted, 40 consumed", "yet to poll 40 completions"});
}

}  // namespace
}  // namespace programs
