// Lone small messages between machines take the express path, unless a fault or a capture watches.
// Nothing that a consumer or the network can see may tell the two ways apart.
#include <gmock/gmock.h>

#include "simulation/two_machines.hpp"

namespace softhca::testbed::network_express_test {
namespace {

using wire::Operation;

struct Seen {
  std::vector<std::tuple<std::uint64_t, Status, Opcode, std::uint32_t, std::optional<std::uint32_t>,
                         Qpn, Qpn>>
      completions;
  std::vector<wire::Packet> packets;
  std::string memory;
  std::array<decltype(std::declval<Port>().counters()), 2> counters;
};

Seen converse(const std::string& model, bool express) {
  TwoMachines net(model);
  for (const Fabric* fabric : {&net.fabric_a, &net.fabric_b}) {
    if (!express) fabric->add_fault("drop,opcode=read-response").value();
  }
  const Pair both = net.pair();
  Seen seen;
  std::uint32_t round = 0;
  for (const Opcode opcode :
       {Opcode::send, Opcode::send_with_immediate, Opcode::write, Opcode::write_with_immediate}) {
    for (const std::uint32_t length : {8, 1, 1024, 0, 1025, 7, 8, 8}) {
      net.a.write(0, pattern(length, ++round));
      if (opcode != Opcode::write) net.b.receive(both.b, round, 1, 2048);
      must(both.a.post_send({.id = round,
                             .opcode = opcode,
                             .segments = net.a.at(0, length),
                             .remote = net.b.memory.remote(round * 2048),
                             .immediate = round,
                             .signaled = length != 7,
                             .solicited = round % 2 == 0}));
      net.run_until_idle();
      for (const Node* node : {&net.a, &net.b}) {
        for (const Completion& one : node->completions()) {
          seen.completions.emplace_back(one.id, one.status, one.opcode, one.length, one.immediate,
                                        one.qp, one.sender.qp);
        }
      }
    }
  }
  EXPECT_EQ(record_of(both.a).sending.route.pairing != 0, express);
  EXPECT_EQ(record_of(both.b).receiving.route.pairing != 0, express);
  for (const Crossing& one : net.sent) {
    // These differ from fabric to fabric.
    seen.packets.push_back(one.packet);
    seen.packets.back().rkey = {};
    seen.packets.back().address = {};
  }
  seen.memory = net.b.read(0, (round + 1) * 2048);
  seen.counters = {net.a.port(1).counters(), net.b.port(1).counters()};
  return seen;
}

TEST(NetworkExpressPath, LeavesTheSamePacketsBytesCompletionsAndCountersAsTheTransport) {
  for (const char* model : {"mlx4", "qedr", "rxe"}) {
    SCOPED_TRACE(model);
    const Seen express = converse(model, true), transport = converse(model, false);
    EXPECT_EQ(express.completions.size(), 52);
    EXPECT_EQ(express.completions, transport.completions);
    EXPECT_EQ(express.packets, transport.packets);
    EXPECT_TRUE(express.memory == transport.memory);
    EXPECT_EQ(express.counters, transport.counters);
  }
}

class NetworkExpress : public testing::Test, public TwoMachines {
 protected:
  NetworkExpress() {
    for (int round = 0; round < 3; ++round) EXPECT_EQ(write(), Status::success);
    EXPECT_NE(record_of(both.b).receiving.route.pairing, 0U);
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

TEST_F(NetworkExpress, HeedsTheEndOfTheTargetsRegion) {
  EXPECT_EQ(write(b.memory.remote(Node::memory_size - 7)), Status::remote_access_error);
}

TEST_F(NetworkExpress, ForgetsAKeyThatIsDeregistered) {
  const RemotePlace former = b.memory.remote();
  b.memory = {};
  EXPECT_EQ(write(former), Status::remote_access_error);
}

TEST_F(NetworkExpress, ForgetsASourceThatIsDeregistered) {
  const std::vector<Segment> former = a.at(0, 8);
  a.memory = {};
  must(
      both.a.post_send({.opcode = Opcode::write, .segments = former, .remote = b.memory.remote()}));
  EXPECT_EQ(await(a).at(0).status, Status::local_protection_error);
}

TEST_F(NetworkExpress, StopsWritingOnceTheQpForbidsIt) {
  must(both.b.modify({.state = QpState::rts, .access = Access::none}));
  EXPECT_EQ(write(), Status::remote_invalid_request);
  EXPECT_FALSE(landed());
}

TEST_F(NetworkExpress, TakesNothingThroughAPortThatIsDown) {
  b.port(1).set_up(false);
  EXPECT_EQ(write(), Status::retries_exceeded);
  EXPECT_FALSE(landed());
  EXPECT_GT(counter(b, "net_rx_wrong_address"), 0);
}

TEST_F(NetworkExpress, TakesNothingFromAStranger) {
  const fabric::IpPath stranger{ipv4_host(3), ipv4_host(2)};
  inject(forge(next_write(8), "new text", stranger), stranger);
  EXPECT_FALSE(landed());
  inject(forge(next_write(8), "new text"));
  EXPECT_TRUE(landed());
}

TEST_F(NetworkExpress, RefusesAWriteThatAnnouncesAnotherLength) {
  inject(forge(next_write(4), "new text"));
  EXPECT_FALSE(landed());
  EXPECT_EQ(counter(b, "rq_num_rire"), 1);
}

TEST_F(NetworkExpress, LeavesASendWithoutAReceiveToWait) {
  must(both.a.post_send({.segments = a.at(0, 8)}));
  ASSERT_TRUE(run_until([&] { return counter(a, "sq_num_rnr") != 0; }));
  b.receive(both.b, 0);
  EXPECT_EQ(await(a).at(0).status, Status::success);
  EXPECT_TRUE(landed());
}

TEST_F(NetworkExpress, ALinkThatHasLostNothingIsProbedLaterUntilItDoes) {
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
}  // namespace softhca::testbed::network_express_test
