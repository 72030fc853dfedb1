// On one CQ, a request completes before any reply to it.
#include <gmock/gmock.h>

#include "embedded/runtime.hpp"
#include "simulation/two_machines.hpp"

namespace softhca::testbed::reply_order_test {
namespace {

constexpr std::uint64_t request = 1, reply = 2;

class ReplyOrder : public Simulation {
 protected:
  [[nodiscard]] adapter::CqRecord& cq_of(const Node& node) const {
    return node.cq.state().get().record();
  }

  ProcessTable& processes = fabric.state().core().fabric().processes();
  Locker other{&processes, processes.add().value()};
};

TEST_F(ReplyOrder, AMessageOfAnyServiceWaitsForASenderThatHasYetToWriteItsCqe) {
  for (const QpType type : {QpType::rc, QpType::uc, QpType::ud}) {
    const Pair qps = type == QpType::ud ? Pair{a.ready_qp({type}), b.ready_qp({type})} : pair(type);
    // The second time, an RC pair is on the fast path.
    for (int round = 0; round < 2; ++round) {
      b.receive(qps.b, reply);
      {
        const Locked sender(cq_of(b).request_in_delivery, other);
        must(qps.a.post_send({.id = request, .segments = a.at(0, 8), .to = to(qps.b)}));
        fabric.advance(1s);
        EXPECT_EQ(b.ids(), Ids{});
      }
      EXPECT_EQ(b.next().id, reply);
      EXPECT_EQ(a.statuses(), Statuses{Status::success});
    }
  }
  EXPECT_EQ(a.port().counters().at("sq_num_to"), 0U);
}

TEST_F(ReplyOrder, ASenderThatHasDiedHoldsNobodyUp) {
  const Pair qps = pair();
  b.receive(qps.b, reply);
  const Locked sender(cq_of(b).request_in_delivery, other);
  processes.mark_dead(other.self);
  must(qps.a.post_send({.segments = a.at(0, 8)}));
  EXPECT_EQ(b.ids(), Ids{reply});
}

TEST_F(ReplyOrder, AReplyWaitsForACqeThatFoundTheCqBusy) {
  const Pair qps = pair();
  a.receive(qps.a, reply);
  b.receive(qps.b);
  {
    const Locked poller(cq_of(a).lock, other);
    must(qps.a.post_send({.id = request}));
  }
  must(qps.b.post_send({}));
  fabric.run_until_idle();
  EXPECT_EQ(a.ids(), (Ids{request, reply}));
}

constexpr std::array delays{"delay=1ms,jitter=900us", "delay=3ms,opcode=ack", "reorder=50%"};

/// `b` replies as soon as it has the request.
template <class RunUntil>
void expect_order(const Node& a, const Node& b, const Pair& qps, RunUntil run_until) {
  for (int round = 0; round < 50; ++round) {
    a.receive(qps.a, reply);
    b.receive(qps.b, request);
    must(qps.a.post_send({.id = request, .segments = a.at(0, 8)}));
    ASSERT_TRUE(run_until([&] { return b.cq.poll().has_value(); }));
    must(qps.b.post_send({.segments = b.at(0, 8), .signaled = false}));
    run_until([] { return false; });
    ASSERT_EQ(a.ids(), (Ids{request, reply})) << "round " << round;
  }
}

TEST(ReplyOrderUnderFaults, HoldsInsideAFabric) {
  for (const char* fault : delays) {
    SCOPED_TRACE(fault);
    const Testbed bed;
    ASSERT_TRUE(bed.fabric.add_fault(fault));
    expect_order(bed.a, bed.b, bed.pair(), [&](const auto& done) {
      for (int step = 0; step < 200; ++step, bed.fabric.advance(50us)) {
        if (done()) return true;
      }
      return false;
    });
  }
}

TEST(ReplyOrderUnderFaults, HoldsBetweenMachines) {
  for (const char* fault : delays) {
    for (const bool at_requester : {false, true}) {
      SCOPED_TRACE(testing::Message() << fault << (at_requester ? " at a" : " at b"));
      TwoMachines net;
      ASSERT_TRUE((at_requester ? net.fabric_a : net.fabric_b).add_fault(fault));
      expect_order(net.a, net.b, net.pair(), [&](const auto& done) { return net.run_until(done); });
    }
  }
}

TEST(ReplyOrderBetweenMachines, AReplyThatOvertakesTheReaderSendsTheAcknowledgementFirst) {
  TwoMachines net;
  const Pair qps = net.pair();
  // As it is while the reader has placed a message, and not yet acknowledged it.
  record_of(qps.b).udp.owes_acknowledgement = true;
  must(qps.b.post_send({.opcode = Opcode::write}));
  ASSERT_EQ(net.sent.size(), 2U);
  EXPECT_EQ(net.sent[0].packet.operation, wire::Operation::acknowledge);
  EXPECT_EQ(net.sent[1].packet.operation, wire::Operation::write_only);
}

}  // namespace
}  // namespace softhca::testbed::reply_order_test
