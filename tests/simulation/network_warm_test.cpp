// A connection between machines that has carried traffic is checked as strictly as a new one.
#include <gmock/gmock.h>

#include "simulation/two_machines.hpp"

namespace softhca::testbed::network_warm_test {
namespace {

using wire::Operation;

class WarmNetwork : public testing::Test, public TwoMachines {
 protected:
  WarmNetwork() {
    for (int round = 0; round < 3; ++round) EXPECT_EQ(write(), Status::success);
    a.write(0, "new text");
  }

  Status write(const RemotePlace& to) {
    must(both.a.post_send({.opcode = Opcode::write, .segments = a.at(0, 8), .remote = to}));
    return await(a).at(0).status;
  }
  Status write() { return write(b.memory.remote()); }
  [[nodiscard]] bool landed() const { return b.read(0, 8) == "new text"; }

  [[nodiscard]] wire::Packet next_write(std::uint32_t length) const {
    return {.operation = Operation::write_only,
            .wants_ack = true,
            .pkey = default_pkey,
            .destination_qp = both.b.number(),
            .psn = both.b.query().receive_psn,
            .address = b.memory.remote().address,
            .rkey = b.memory.remote().key,
            .length = length};
  }

  Pair both = pair();
};

TEST_F(WarmNetwork, HeedsTheEndOfTheTargetsRegion) {
  EXPECT_EQ(write(b.memory.remote(Node::memory_size - 7)), Status::remote_access_error);
}

TEST_F(WarmNetwork, ForgetsAKeyThatIsDeregistered) {
  const RemotePlace former = b.memory.remote();
  b.memory = {};
  EXPECT_EQ(write(former), Status::remote_access_error);
}

TEST_F(WarmNetwork, ForgetsASourceThatIsDeregistered) {
  const std::vector<Segment> former = a.at(0, 8);
  a.memory = {};
  must(
      both.a.post_send({.opcode = Opcode::write, .segments = former, .remote = b.memory.remote()}));
  EXPECT_EQ(await(a).at(0).status, Status::local_protection_error);
}

TEST_F(WarmNetwork, StopsWritingOnceTheQpForbidsIt) {
  must(both.b.modify({.state = QpState::rts, .access = Access::none}));
  EXPECT_EQ(write(), Status::remote_invalid_request);
  EXPECT_FALSE(landed());
}

TEST_F(WarmNetwork, TakesNothingThroughAPortThatIsDown) {
  b.port(1).set_up(false);
  EXPECT_EQ(write(), Status::retries_exceeded);
  EXPECT_FALSE(landed());
  EXPECT_GT(counter(b, "net_rx_wrong_address"), 0);
}

TEST_F(WarmNetwork, TakesNothingFromAStranger) {
  const fabric::IpPath stranger{ipv4_host(3), ipv4_host(2)};
  inject(forge(next_write(8), "new text", stranger), stranger);
  EXPECT_FALSE(landed());
  inject(forge(next_write(8), "new text"));
  EXPECT_TRUE(landed());
}

TEST_F(WarmNetwork, RefusesAWriteThatAnnouncesAnotherLength) {
  inject(forge(next_write(4), "new text"));
  EXPECT_FALSE(landed());
  EXPECT_EQ(counter(b, "rq_num_rire"), 1);
}

TEST_F(WarmNetwork, LeavesASendWithoutAReceiveToWait) {
  must(both.a.post_send({.segments = a.at(0, 8)}));
  ASSERT_TRUE(run_until([&] { return counter(a, "sq_num_rnr") != 0; }));
  b.receive(both.b, 0);
  EXPECT_EQ(await(a).at(0).status, Status::success);
  EXPECT_TRUE(landed());
}

TEST_F(WarmNetwork, AnUnreliableMessageWaitsForRoomInItsOwnSocket) {
  const Pair unreliable = pair(QpType::uc);
  b.receive(unreliable.b, 0, 2);
  full_sockets = 2;
  must(unreliable.a.post_send({.segments = a.at(0, 8)}));
  EXPECT_EQ(a.ids(), Ids{});
  run_until_idle();
  EXPECT_EQ(a.statuses(), Statuses{Status::success});
  EXPECT_EQ(b.ids(), Ids{0});
  EXPECT_TRUE(landed());
}

TEST_F(WarmNetwork, ALinkThatHasLostNothingIsProbedLaterUntilItDoes) {
  const auto time_to_recover = [&] {
    lose = [first = true](const Crossing&) mutable { return std::exchange(first, false); };
    const Instant start = now();
    EXPECT_EQ(write(), Status::success);
    return now() - start - 2 * latency;
  };
  for (int round = 0; round < 2048; ++round) write();
  EXPECT_EQ(time_to_recover(), 8ms);
  write();
  EXPECT_EQ(time_to_recover(), 1ms);
}

}  // namespace
}  // namespace softhca::testbed::network_warm_test
