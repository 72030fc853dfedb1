// Processes that stop, end or die, a fabric that ends, and doorbells that no hook hears.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <sstream>
#include <thread>

#include "programs/support/target.hpp"

namespace programs::lifetime_test {
namespace {

/// The lines of `softhca status` that count each adapter's objects and name the processes.
std::string census() {
  std::string lines;
  std::istringstream text(softhca({"status"}));
  for (std::string line; std::getline(text, line);) {
    const bool process = line.starts_with("  ") && std::isdigit(line[2]) != 0;
    if (process || line.find("GUID") != std::string::npos) lines += line + "\n";
  }
  return lines;
}

SCENARIO_SUITE(StoppedPeer, ConnectedTest, .places = {Where::other_process});

TEST_P(StoppedPeer, IsWrittenReadAddedToAndSentTo) {
  constexpr std::size_t size = 50'000;
  const Buffer& buffer = local->buffer;
  const Remote remote = peer->remote();
  peer->receive(2 * size, size);
  peer->process().stop();
  fill(buffer.bytes(0, size), 1);
  local->qp.post_chain({
      {IBV_WR_RDMA_WRITE, {buffer.segment(0, size)}, remote},
      {IBV_WR_RDMA_READ, {buffer.segment(size, size)}, remote},
      {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
       .local = {buffer.segment(2 * size, 8)},
       .remote = remote + size,
       .compare_or_add = 5},
      {IBV_WR_SEND, {buffer.segment(0, size)}},
  });
  for (int count = 0; count < 4; ++count) EXPECT_EQ(local->qp.sent().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(buffer.bytes(size, size), 1));
  peer->process().resume();
  EXPECT_EQ(peer->received().byte_len, size);
  EXPECT_TRUE(peer->holds(2 * size, size, 1));
  EXPECT_EQ(peer->run([](Side& side) { return side.buffer.word(size); }), 5U);
}

enum class End { exits, execs, is_killed, is_killed_but_has_a_child };

/// Makes one object of each kind, and ends without destroying any.
void live_and_end(const Pipe& parent, const QpAddress& other, End end) {
  Side side;
  side.qp.connect(other);
  const auto channel = own(ibv_create_comp_channel(side.device.context()));
  const auto cq = side.device.create_cq(1, channel.get());
  const auto srq = side.device.create_srq();
  const auto path = side.device.create_ah(side.device.path_to(other.port));
  parent.send(side.qp.address());
  parent.send(side.buffer.remote());
  parent.await();
  if (end == End::exits) ::_exit(0);
  if (end == End::execs) {
    ::dup2(parent.descriptor, STDIN_FILENO);
    ::dup2(parent.descriptor, STDOUT_FILENO);
    must(::execlp("sh", "sh", "-c", "printf .; read line; exit 0", nullptr));
  }
  if (end == End::is_killed_but_has_a_child && ::fork() == 0) {
    readable(parent.descriptor);
    ::_exit(0);
  }
  parent.notify();
  readable(parent.descriptor);
}

TEST(AProcessThatEnds, GivesEverythingBackAndItsPeerRunsOutOfRetries) {
  if (!in_own_fabric()) return;
  for (const End end : {End::exits, End::execs, End::is_killed, End::is_killed_but_has_a_child}) {
    SCOPED_TRACE(static_cast<int>(end));
    Side side;
    const std::string before = census();
    const QpAddress address = side.qp.address();
    Child child([&](const Pipe& parent) { live_and_end(parent, address, end); });
    side.qp.connect(child.receive<QpAddress>(), impatient);
    const Request write{IBV_WR_RDMA_WRITE, {side.buffer.segment(0, 9000)}, child.receive<Remote>()};
    ASSERT_EQ(side.qp.execute(write), IBV_WC_SUCCESS);
    EXPECT_NE(census(), before);

    child.notify();
    if (end == End::exits) {
      child.join();
    } else {
      child.await();
      if (end != End::execs) child.kill();
    }
    EXPECT_EQ(side.qp.execute(write), IBV_WC_RETRY_EXC_ERR);
    EXPECT_TRUE(eventually([&] { return census() == before; })) << census() << before;
    ::shutdown(child.descriptor, SHUT_RDWR);
  }
}

TEST(AProcessThatEnds, WhileASendWaitsForItsReceiveFailsThatSend) {
  Peer peer;
  Side side;
  peer.connect(side.qp, impatient);
  side.qp.post({});
  peer.process().kill();
  EXPECT_EQ(side.qp.sent().status, IBV_WC_RETRY_EXC_ERR);
}

TEST(AProcessThatIsKilled, UnderAStreamOfRequestsIsOnlyEverSeenAsSilence) {
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    for (int trial = 0; trial < 5; ++trial) {
      Peer peer;
      Side side;
      peer.connect(side.qp, impatient);
      const Request request{opcode, {side.buffer.segment(0, Side::buffer_size)}, peer.remote()};
      ASSERT_EQ(side.qp.execute(request), IBV_WC_SUCCESS);
      const Child killer([pid = peer.process().pid()](Pipe&) { ::kill(pid, SIGKILL); });
      ibv_wc_status status = IBV_WC_SUCCESS;
      eventually([&] { return (status = side.qp.execute(request)) != IBV_WC_SUCCESS; });
      EXPECT_EQ(status, IBV_WC_RETRY_EXC_ERR);
      peer.process().kill();
    }
  }
}

/// Sends numbered messages for ever. Its QP is connected to `qp` when this returns.
std::unique_ptr<Child> start_flood(QueuePair& qp, std::size_t size) {
  auto child = std::make_unique<Child>([size, address = qp.address()](const Pipe& parent) {
    Side side;
    side.qp.connect(address);
    parent.send(side.qp.address());
    parent.await();
    for (unsigned message = 0;; ++message) {
      fill(side.buffer.bytes(0, size), message);
      side.qp.execute({.local = {side.buffer.segment(0, size)}});
    }
  });
  qp.connect(child->receive<QpAddress>());
  return child;
}

TEST(AProcessThatIsKilled, InTheMiddleOfSendingLeavesWholeMessagesAndASharedQueueThatWorks) {
  constexpr std::size_t size = 2000, slots = 2047;
  const Device device;
  const Buffer buffer(device, slots * size);
  const auto cq = device.create_cq(slots);
  const auto srq = device.create_srq(slots);
  for (std::size_t trial = 0; trial < 20; ++trial) {
    QueuePair qp(device, {.receive_cq = cq.get(), .srq = srq.get()});
    const auto post = [&](std::size_t slot) {
      qp.receive({buffer.segment(slot * size, size)}, slot);
    };
    const auto sender = start_flood(qp, size);
    for (std::size_t slot = 0; trial == 0 && slot < slots; ++slot) post(slot);
    sender->notify();
    unsigned seen = 0;
    const auto take = [&](const ibv_wc& received) {
      if (received.status == IBV_WC_SUCCESS) {
        EXPECT_TRUE(holds(buffer.bytes(received.wr_id * size, size), seen++));
      } else {
        EXPECT_EQ(received.status, IBV_WC_WR_FLUSH_ERR);
      }
      post(received.wr_id);
    };
    while (seen <= trial * 5) take(next_completion(cq.get()));
    sender->kill();
    qp.move_to(IBV_QPS_ERR);
    ASSERT_EQ(device.next_event().event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
    for (ibv_wc received{}; ibv_poll_cq(cq.get(), 1, &received) == 1;) take(received);
  }
}

TEST(AProcessThatIsStopped, InTheMiddleOfSendingHoldsUpNobodyElseAndThenGoesOn) {
  constexpr std::size_t size = 2000, slots = 64;
  Side side;
  const auto sender = start_flood(side.qp, size);
  const auto post = [&](std::size_t slot) {
    side.qp.receive({side.buffer.segment(slot * size, size)}, slot);
  };
  for (std::size_t slot = 0; slot < slots; ++slot) post(slot);
  sender->notify();
  for (unsigned message = 0; message < 2000 && !HasFailure(); ++message) {
    const ibv_wc received = side.qp.received();
    EXPECT_TRUE(holds(side.buffer.bytes(received.wr_id * size, size), message));
    post(received.wr_id);
    if (message % 100 != 0) continue;
    sender->stop();
    EXPECT_EQ(Pair().a.qp.execute({IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
    sender->resume();
  }
  sender->kill();
}

TEST(AProcessThatLives, IsServedAfterItsMainThreadHasEnded) {
  Side side;
  const Child target([address = side.qp.address()](const Pipe& parent) {
    static Side far;
    far.qp.connect(address);
    parent.send(far.qp.address());
    parent.send(far.buffer.remote());
    std::thread([parent, main = ::pthread_self()] {
      ::pthread_join(main, nullptr);
      parent.notify();
      parent.await();
      const Pair pair;
      const bool works = pair.a.qp.execute({IBV_WR_RDMA_WRITE}) == IBV_WC_SUCCESS;
      ::_exit(works && far.buffer.holds_only(0, 9000, 1) ? 0 : 1);
    }).detach();
    // Not pthread_exit, which would unwind through the test.
    ::syscall(SYS_exit, 0);
  });
  side.qp.connect(target.receive<QpAddress>());
  const auto remote = target.receive<Remote>();
  target.await();
  fill(side.buffer.bytes(), 1);
  EXPECT_EQ(side.qp.execute({IBV_WR_RDMA_WRITE, {side.buffer.segment(0, 9000)}, remote}),
            IBV_WC_SUCCESS);
  target.notify();
}

TEST(AProcessThatLives, IsUnharmedByWhatAForkedChildDoesWithItsObjects) {
  Target target;
  const Side& side = target.side;
  fill(side.buffer.bytes(), 1);
  const Request write{IBV_WR_RDMA_WRITE, {side.buffer.segment(0, 100)}, target.peer.remote()};
  in_child([&] {
    std::ignore = side.qp.try_post(write);
    EXPECT_EQ(ibv_destroy_qp(side.qp.get()), 0);
    EXPECT_EQ(ibv_dereg_mr(side.buffer.region.get()), 0);
    ibv_close_device(side.device.context());
  });
  EXPECT_TRUE(stays_empty(side.qp->send_cq));
  EXPECT_TRUE(target.peer.is_untouched());
  target.exercise(*side.buffer.region, side.buffer.bytes());
}

TEST(AProcessThatLives, KeepsNoDescriptorOrMappingOfWhatItHasDestroyed) {
  const auto round = [] {
    Target target;
    target.exercise(Mapping(64 * KiB).bytes());
  };
  for (int count = 0; count < 5; ++count) round();
  const std::size_t descriptors = count_descriptors(), mappings = count_mappings();
  for (int count = 0; count < 50; ++count) round();
  EXPECT_LE(count_descriptors(), descriptors + 8);
  EXPECT_LE(count_mappings(), mappings + 32);
}

TEST(ADoorbellThatNoHookHears, OfACachedPostSendPointerIsStillServed) {
  Peer peer;
  const Device device;
  const auto post_send = device.context()->ops.post_send;
  const Buffer buffer(device, page);
  QueuePair qp(device);
  peer.connect(qp);
  for (unsigned round = 0; round < 2; ++round) {
    fill(buffer.bytes(), round);
    peer.receive(0, page);
    const Request send{.local = {buffer.segment(0, page)}};
    ibv_send_wr work = qp.work_request(send);
    ibv_send_wr* refused = nullptr;
    must(post_send(qp.get(), &work, &refused));
    // This process calls no verb until the message has arrived.
    EXPECT_EQ(peer.received().status, IBV_WC_SUCCESS);
    EXPECT_TRUE(peer.holds_only(0, page, round));
    EXPECT_EQ(qp.sent().status, IBV_WC_SUCCESS);
  }
}

TEST(AFabricThatEnds, UnderAProgramGivesItAFatalEventAndErrors) {
  if (!in_own_fabric()) return;
  // In a child, which leaves its dead objects as they are.
  in_child([] {
    static const Pair pair;
    const auto& [side, other] = pair;
    fill(side.buffer.bytes(), 1);
    softhca({"down"});
    EXPECT_EQ(side.device.next_event().event_type, IBV_EVENT_DEVICE_FATAL);
    EXPECT_EQ(other.device.next_event().event_type, IBV_EVENT_DEVICE_FATAL);
    EXPECT_EQ(error_of(ibv_alloc_pd(side.device.context())), EIO);
    EXPECT_EQ(side.qp.modify({{.qp_state = IBV_QPS_ERR}, IBV_QP_STATE}), EIO);
    EXPECT_TRUE(holds(side.buffer.bytes(), 1));
  });
}

}  // namespace
}  // namespace programs::lifetime_test
