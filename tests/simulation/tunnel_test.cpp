// A virtual function's management datagrams, on their way through the physical function's QP1.
#include <cstdio>

#include "simulation/testbed.hpp"
#include "wire/mad.hpp"

namespace softhca::testbed::tunnel_test {
namespace {

using wire::MadMethod;
using Transactions = std::vector<std::uint64_t>;

constexpr std::uint64_t mark_of(std::uint64_t function) { return function << 56; }

/// A function with its QP1.
struct Agent : Node {
  static constexpr std::uint32_t slot = 512;

  explicit Agent(const Adapter& on) : Node(on) { open(); }

  void open() {
    qp1 = ready_qp({.type = QpType::gsi, .port = infiniband});
    receive(qp1, 1, 8, slot);
  }

  void send(const Address& to, MadMethod method, std::uint64_t transaction) const {
    wire::Mad mad{};
    wire::set_header(mad, {.management_class = wire::MadClass::performance,
                           .class_version = 1,
                           .method = method,
                           .transaction = transaction});
    std::ranges::copy(mad, memory.bytes().begin());
    must(qp1.post_send({.segments = at(0, wire::mad_size), .to = {to, Qpn{1}, test_qkey}}));
    EXPECT_EQ(next().status, Status::success);
    EXPECT_EQ(load<wire::Mad>(memory.bytes().data()), mad) << "the sender's buffer is its own";
  }

  /// Of the MADs that have arrived since the last call.
  Transactions heard() {
    Transactions all;
    for (const Completion& arrival : completions()) {
      if (arrival.status != Status::success) continue;
      const auto bytes = memory.bytes().subspan(arrival.id * slot, slot);
      sender = must(qp1.sender_of(arrival, bytes));
      all.push_back(wire::header_of(load<wire::Mad>(&bytes[grh_bytes])).transaction);
    }
    return all;
  }

  QueuePair qp1;
  Destination sender;
};

class Tunnel : public testing::Test {
 protected:
  ~Tunnel() override { std::remove(capture.c_str()); }

  static Address by_lid(const Agent& to) { return {.port = infiniband, .lid = to.port().lid()}; }
  static Address by_gid(const Agent& from, const Agent& to) {
    return must(from.port().address_of(to.port(), 0));
  }

  const std::string capture = testing::TempDir() + "softhca-tunnel-" + std::to_string(::getpid());
  Fabric fabric = must(Fabric::create(
      {.adapters = {{.model = "mlx4", .virtual_functions = 2}, {"mlx4"}}, .capture = capture}));
  Agent physical{fabric.adapters()[0]}, first{fabric.adapters()[1]}, second{fabric.adapters()[2]};
  Agent peer{fabric.adapters()[3]};
};

TEST_F(Tunnel, EqualTransactionIdsDifferOnTheLinkAndEachResponseReachesItsAskerAlone) {
  for (const Agent* asker : {&physical, &first, &second}) {
    asker->send(by_lid(peer), MadMethod::get, 7);
  }
  EXPECT_EQ(peer.heard(), (Transactions{7, mark_of(1) + 7, mark_of(2) + 7}));
  EXPECT_EQ(peer.sender.qp, Qpn{1});
  EXPECT_EQ(peer.sender.address.lid, physical.port().lid());

  const std::array agents{&physical, &first, &second};
  for (std::uint64_t function = 0; function < agents.size(); ++function) {
    peer.send(peer.sender.address, MadMethod::get_response, mark_of(function) + 7);
    for (Agent* agent : agents) {
      EXPECT_EQ(agent->heard(), agent == agents[function] ? Transactions{7} : Transactions{});
    }
  }
}

TEST_F(Tunnel, AGidNamesTheSenderAndTheAddressee) {
  second.send(by_gid(second, first), MadMethod::get, 7);
  EXPECT_EQ(first.heard(), Transactions{mark_of(2) + 7});
  EXPECT_EQ(first.sender.address.global.value().destination, second.port().gids()[0].gid);
  first.send(first.sender.address, MadMethod::get_response, mark_of(2) + 7);
  EXPECT_EQ(second.heard(), Transactions{7});
  EXPECT_EQ(physical.heard(), Transactions{});

  peer.send(by_lid(first), MadMethod::get, mark_of(1) + 8);
  EXPECT_EQ(physical.heard(), Transactions{mark_of(1) + 8}) << "a request without a GID";
  EXPECT_EQ(first.heard(), Transactions{});
}

TEST_F(Tunnel, OneFunctionCannotAskInTheNameOfAnother) {
  first.send(by_lid(peer), MadMethod::get, mark_of(2) + 7);
  physical.send(by_lid(peer), MadMethod::get, mark_of(2) + 7);
  EXPECT_EQ(peer.heard(), Transactions{});
  first.send(by_lid(peer), MadMethod::send, mark_of(2) + 7);
  EXPECT_EQ(peer.heard(), Transactions{mark_of(2) + 7}) << "a Send has no response to sort";
}

TEST_F(Tunnel, NothingPassesEitherWayUnlessThePhysicalQp1IsReady) {
  const auto passes = [&] {
    first.send(by_lid(peer), MadMethod::get, 7);
    const std::size_t out = peer.heard().size();
    peer.send(by_gid(peer, first), MadMethod::get, 8);
    return std::pair(out == 1, first.heard().size() == 1);
  };
  must(physical.qp1.modify({.state = QpState::error}));
  EXPECT_EQ(passes(), std::pair(false, false));
  physical.qp1 = {};
  EXPECT_EQ(passes(), std::pair(false, false));
  EXPECT_EQ(first.port().counters().at("port_xmit_discards"), 2U);
  physical.open();
  EXPECT_EQ(passes(), std::pair(true, true));
}

TEST_F(Tunnel, AResponseForAFunctionThatIsDownOrGoneReachesNobody) {
  first.port().set_up(false);
  peer.send(by_lid(physical), MadMethod::get_response, mark_of(1) + 7);
  must(physical.adapter.set_virtual_functions(0));
  peer.send(by_lid(physical), MadMethod::get_response, mark_of(2) + 7);
  for (Agent* agent : {&physical, &first, &second}) EXPECT_EQ(agent->heard(), Transactions{});
}

TEST_F(Tunnel, TheyAreThePhysicalFunctionsTrafficAlsoAfterTheProxyHasGone) {
  first.send(by_lid(peer), MadMethod::get, 7);
  peer.send(by_gid(peer, first), MadMethod::get, 8);
  for (int round = 0; round < 2; ++round, first.qp1 = {}) {
    for (const char* name : {"port_xmit_packets", "port_rcv_packets"}) {
      EXPECT_EQ(physical.port().counters().at(name), 1U);
      EXPECT_EQ(first.port().counters().at(name), 0U);
    }
  }
}

TEST_F(Tunnel, ACaptureShowsOneQp1WithOneSequenceOfPsns) {
  for (const Agent* asker : {&first, &physical, &second, &first}) {
    asker->send(by_lid(peer), MadMethod::get, 7);
  }
  fabric.run_until_idle();
  const std::string command = "tshark -r '" + capture +
                              "' -T fields -E separator=/s -e infiniband.deth.srcqp"
                              " -e infiniband.bth.psn -e infiniband.mad.transactionid 2>/dev/null";
  std::FILE* output = ::popen(command.c_str(), "r");
  std::string text(1000, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), output));
  EXPECT_EQ(::pclose(output), 0);
  EXPECT_EQ(text,
            "0x00000001 0 0x0100000000000007\n0x00000001 1 0x0000000000000007\n"
            "0x00000001 2 0x0200000000000007\n0x00000001 3 0x0100000000000007\n");
}

}  // namespace
}  // namespace softhca::testbed::tunnel_test
