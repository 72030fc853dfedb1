// Packets that are lost, repeated, reordered, corrupted or held up, on the virtual clock.
#include <numeric>

#include "base/chance.hpp"
#include "simulation/testbed.hpp"

namespace softhca::testbed::packet_faults_test {
namespace {

FabricOptions seeded(std::uint64_t seed) {
  FabricOptions options = two_adapters();
  options.seed = seed;
  return options;
}

Ids count_to(std::uint64_t last) {
  Ids ids(last);
  std::iota(ids.begin(), ids.end(), 1);
  return ids;
}

/// Sends, writes, reads and atomics in both directions at once, with every byte checked.
class MixedTraffic {
 public:
  static constexpr std::uint32_t requests = 12;
  static constexpr std::uint32_t slot = 2048;

  MixedTraffic(const Node& from, const QueuePair& qp, const Node& to, const QueuePair& peer,
               Chance chance)
      : from_(from), to_(to) {
    for (std::uint64_t id = 1; id <= requests; ++id) {
      constexpr std::array opcodes{Opcode::send, Opcode::write, Opcode::write_with_immediate,
                                   Opcode::read, Opcode::fetch_and_add};
      const Opcode opcode = opcodes[chance.below(opcodes.size())];
      const auto length = static_cast<std::uint32_t>(1 + chance.below(1200));
      const Step& step = steps_.emplace_back(
          Step{id, opcode, pattern(length, static_cast<unsigned>(chance.next()))});
      SendRequest request{id, opcode, from.at(near(id), length), to.memory.remote(far(id))};
      if (opcode == Opcode::fetch_and_add) {
        request = {id, opcode, from.at(near(id), 8), to.memory.remote(0)};
        request.swap_or_add = id;
      } else if (opcode == Opcode::read) {
        to.write(far(id), step.data);
      } else {
        from.write(near(id), step.data);
      }
      if (consumes_receive(opcode)) must(peer.post_receive({id, to.at(far(id), slot)}));
      must(qp.post_send(request));
    }
    // A message that arrived twice would take this one.
    must(peer.post_receive({0, to.at(far(0), slot)}));
  }

  void check(const std::vector<Completion>& at_sender,
             const std::vector<Completion>& at_receiver) const {
    Ids receives;
    std::uint64_t sum = 0;
    for (const auto& [id, opcode, data] : steps_) {
      if (consumes_receive(opcode)) receives.push_back(id);
      if (opcode == Opcode::fetch_and_add) {
        ASSERT_EQ(load<std::uint64_t>(&from_.memory.bytes()[near(id)]),
                  std::exchange(sum, sum + id));
      } else {
        ASSERT_TRUE(from_.read(near(id), data.size()) == data) << id;
        ASSERT_TRUE(to_.read(far(id), data.size() + 1) == data + '\0') << id;
      }
    }
    EXPECT_EQ(load<std::uint64_t>(to_.memory.bytes().data()), sum);
    EXPECT_EQ(successes(at_sender, false), count_to(requests));
    EXPECT_EQ(successes(at_receiver, true), receives);
  }

 private:
  struct Step {
    std::uint64_t id;
    Opcode opcode;
    std::string data;
  };

  static std::size_t near(std::uint64_t id) { return (1 + id) * slot; }
  static std::size_t far(std::uint64_t id) { return (100 + id) * slot; }
  static bool consumes_receive(Opcode opcode) { return transport::traits(opcode).consumes_receive; }
  static Ids successes(const std::vector<Completion>& completions, bool receives) {
    Ids ids;
    for (const Completion& completion : completions) {
      EXPECT_EQ(completion.status, Status::success) << describe(completion.reason);
      if (completion.is_receive == receives) ids.push_back(completion.id);
    }
    return ids;
  }

  const Node& from_;
  const Node& to_;
  std::vector<Step> steps_;
};

/// Returns how often each fault has struck.
std::vector<std::uint64_t> run_mixed(std::uint64_t seed, const std::vector<std::string>& faults) {
  SCOPED_TRACE("seed " + std::to_string(seed));
  const Testbed bed(seeded(seed));
  for (const std::string& fault : faults) bed.fabric.add_fault(fault).value();
  const Psn near_the_wrap(0xfffff0);
  const Pair pair =
      bed.pair(QpType::rc, {.address = {.port = seed % 2 == 0 ? infiniband : ethernet},
                            .mtu = Mtu::bytes_256,
                            .send_psn = near_the_wrap,
                            .receive_psn = near_the_wrap});
  const MixedTraffic forth(bed.a, pair.a, bed.b, pair.b, Chance(seed).about(1));
  const MixedTraffic back(bed.b, pair.b, bed.a, pair.a, Chance(seed).about(2));
  EXPECT_TRUE(bed.fabric.run_until_idle());
  const std::vector<Completion> at_a = bed.a.completions();
  const std::vector<Completion> at_b = bed.b.completions();
  forth.check(at_a, at_b);
  back.check(at_b, at_a);
  std::vector<std::uint64_t> struck;
  for (const Fault& fault : bed.fabric.faults()) struck.push_back(fault.struck);
  return struck;
}

TEST(LossyLink, RcDeliversEveryByteOnceAndInOrderAndAtomicsSumExactlyOverAThousandSeeds) {
  std::array<std::uint64_t, 3> struck{};
  for (std::uint64_t seed = 1; seed <= 1000 && !HasFailure(); ++seed) {
    const auto counts = run_mixed(seed, {"drop=5%", "duplicate=5%", "reorder=5%"});
    std::ranges::transform(struck, counts, struck.begin(), std::plus());
  }
  for (const std::uint64_t count : struck) EXPECT_GT(count, 3000);
}

TEST(LossyLink, SoDoesItOnASlowLinkThatAlsoCorrupts) {
  for (std::uint64_t seed = 1; seed <= 50 && !HasFailure(); ++seed) {
    run_mixed(seed,
              {"drop=2%", "duplicate=5%", "corrupt=2%", "delay=1ms,jitter=5us", "rate=100Mbit"});
  }
}

class PacketFaults : public Simulation {
 protected:
  using Simulation::Simulation;

  FaultId add(const std::string& spec) const { return fabric.add_fault(spec).value(); }
  std::uint64_t struck() const { return fabric.faults().at(0).struck; }
};

/// The numbers of the datagrams that arrive, in their order.
Ids datagrams_through(const Testbed& bed, std::uint32_t count, QueuePair sender = {}) {
  if (!sender) sender = bed.a.ready_qp({.type = QpType::ud});
  const QueuePair receiver = bed.b.ready_qp({.type = QpType::ud, .capacity = {1, 512, 1, 1}});
  bed.b.receive(receiver, 1, 512);
  for (std::uint32_t n = 1; n <= count; ++n) {
    must(sender.post_send(
        {.opcode = Opcode::send_with_immediate, .to = bed.to(receiver), .immediate = n}));
    EXPECT_EQ(bed.a.next().status, Status::success);
  }
  sender = {};
  bed.fabric.run_until_idle();
  Ids arrived;
  for (const Completion& completion : bed.b.completions()) arrived.push_back(*completion.immediate);
  return arrived;
}

TEST(Seeds, TheSameSeedLosesTheSamePacketsAndAnotherLosesOthers) {
  const auto survivors = [](std::uint64_t seed) {
    const Testbed bed(seeded(seed));
    bed.fabric.add_fault("drop=25%").value();
    return datagrams_through(bed, 400);
  };
  const Ids first = survivors(7);
  EXPECT_NEAR(static_cast<double>(first.size()), 300, 30);
  EXPECT_EQ(survivors(7), first);
  EXPECT_NE(survivors(8), first);
}

TEST_F(PacketFaults, NthAndCountPickThePackets) {
  add("drop,nth=2,count=2");
  add("duplicate,nth=5");
  EXPECT_EQ(datagrams_through(*this, 5), (Ids{1, 4, 5, 5}));
  EXPECT_EQ(fabric.faults()[0].matched, 5);
  EXPECT_EQ(struck(), 2);
}

TEST_F(PacketFaults, AFilterThatDoesNotMatchLetsAllPass) {
  for (const char* filter : {"device=mlx4_1", "port=2", "qp=7", "type=rc+mad", "opcode=write",
                             "peer=mlx4_0", "peer=network", "after=1s"}) {
    add(std::string("drop,") + filter);
  }
  const QueuePair sender = a.ready_qp({.type = QpType::ud});
  add("drop,nth=2,device=mlx4_0,port=1,type=ud,opcode=send,peer=mlx4_1:1,qp=" +
      std::to_string(raw(sender.number())));
  EXPECT_EQ(datagrams_through(*this, 3, sender), (Ids{1, 3}));
  EXPECT_TRUE(sender.diagnose().last_drop.is<reasons::Injected>());
}

TEST_F(PacketFaults, AReorderedDatagramIsOvertakenAndOutlivesItsSender) {
  add("reorder,nth=2");
  EXPECT_EQ(datagrams_through(*this, 4), (Ids{1, 3, 4, 2}));
}

TEST_F(PacketFaults, ACorruptedPacketIsCountedAndDiscardedByThePortThatGetsIt) {
  add("corrupt,nth=1");
  EXPECT_EQ(datagrams_through(*this, 2), Ids{2});
  EXPECT_EQ(b.port().counters().at("port_rcv_errors"), 1);
}

TEST_F(PacketFaults, ADelayAppliesEachWayAndPacketsOverlap) {
  add("delay=3ms");
  const Pair both = pair();
  for (int i = 0; i < 10; ++i)
    must(both.a.post_send({1, Opcode::write, a.at(0, 4000), b.memory.remote(0)}));
  for (int i = 0; i < 10; ++i) EXPECT_EQ(a.next().status, Status::success);
  EXPECT_EQ(fabric.now(), Instant(6ms));
}

TEST_F(PacketFaults, ARateLimitHoldsForWritesAndForReadsWithoutARetry) {
  add("rate=100Mbit");
  const Pair both = pair();
  for (const Opcode opcode : {Opcode::write, Opcode::read}) {
    const Node& source = opcode == Opcode::write ? a : b;
    source.write(0, pattern(Node::memory_size, raw(opcode)));
    const Instant start = fabric.now();
    for (int i = 0; i < 2; ++i)
      must(both.a.post_send({1, opcode, a.at(0, Node::memory_size), b.memory.remote(0)}));
    for (int i = 0; i < 2; ++i) EXPECT_EQ(a.next().status, Status::success);
    // 2,048 packets of 1,048 bytes take 171.7 ms.
    EXPECT_GT(fabric.now() - start, 171ms);
    EXPECT_LT(fabric.now() - start, 180ms);
    EXPECT_TRUE(a.read(0, Node::memory_size) == b.read(0, Node::memory_size));
  }
  EXPECT_EQ(a.port().counters().at("sq_num_to"), 0);
}

TEST_F(PacketFaults, ALongReadSurvivesLoss) {
  add("drop=1%");
  b.write(0, pattern(Node::memory_size));
  const Pair both = pair();
  must(both.a.post_send({1, Opcode::read, a.at(0, Node::memory_size), b.memory.remote(0)}));
  EXPECT_EQ(a.next().status, Status::success);
  EXPECT_TRUE(a.read(0, Node::memory_size) == pattern(Node::memory_size));
}

TEST_F(PacketFaults, AFaultReachesAPairThatHasGoneExpressAndLeavesItWhenCleared) {
  const Pair both = pair();
  const auto write = [&] {
    must(both.a.post_send({1, Opcode::write, a.at(0, 8), b.memory.remote(0)}));
    return a.next().status;
  };
  for (int i = 0; i < 3; ++i) EXPECT_EQ(write(), Status::success);
  const FaultId fault = add("drop,opcode=ack,nth=2");
  for (int i = 0; i < 3; ++i) EXPECT_EQ(write(), Status::success);
  EXPECT_EQ(a.port().counters().at("sq_num_to"), 1);
  EXPECT_EQ(b.port().counters().at("rq_num_dup"), 1);
  EXPECT_TRUE(fabric.clear_fault(fault));
  EXPECT_FALSE(fabric.clear_fault(fault));
  EXPECT_EQ(write(), Status::success);
  EXPECT_NE(record_of(both.a).sending.route.pairing, 0U);
}

TEST_F(PacketFaults, APartitionCutsBothWaysWithThePortsUpAndHealsOnTime) {
  add("partition,device=mlx4_1,peer=mlx4_0:1,for=100ms");
  const Pair both = pair();
  must(both.a.post_send({1, Opcode::write, a.at(0, 8), b.memory.remote(0)}));
  must(both.b.post_send({2, Opcode::write, b.at(0, 8), a.memory.remote(0)}));
  fabric.advance(99ms);
  EXPECT_EQ(a.ids(), Ids{});
  EXPECT_EQ(b.ids(), Ids{});
  EXPECT_EQ(a.events(), Events{});
  EXPECT_EQ(a.next().status, Status::success);
  EXPECT_EQ(b.next().status, Status::success);

  add("partition");
  must(both.a.post_send({3, Opcode::write, a.at(0, 8), b.memory.remote(0)}));
  EXPECT_EQ(a.next().status, Status::retries_exceeded);
  EXPECT_EQ(describe(both.a.diagnose().last_drop),
            "injected by fault 2 (partition); see 'softhca fault list'");
}

TEST_F(PacketFaults, APartitionKeepsMulticastFromTheOtherSideOnly) {
  add("partition,device=mlx4_0,peer=mlx4_1");
  const Gid group{{0xff, 0x12, 1}};
  const QueuePair near = a.ready_qp({.type = QpType::ud});
  const QueuePair far = b.ready_qp({.type = QpType::ud});
  must(near.attach(group));
  must(far.attach(group));
  a.receive(near, 5);
  b.receive(far, 6);
  const Address address{
      .port = infiniband, .lid = first_multicast_lid, .global = GlobalRoute{group}};
  must(near.post_send({.to = {address, multicast_qpn}, .signaled = false}));
  EXPECT_EQ(a.ids(), Ids{5});
  EXPECT_EQ(b.ids(), Ids{});
}

}  // namespace
}  // namespace softhca::testbed::packet_faults_test
