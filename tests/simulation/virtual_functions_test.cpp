// SR-IOV: functions that share an adapter's ports and its numbers.
#include <set>

#include "simulation/testbed.hpp"

namespace softhca::testbed::virtual_functions_test {
namespace {

/// `a` is the physical function, and `b` and `c` are its first two virtual ones.
class VirtualFunctions : public Simulation {
 protected:
  static constexpr std::uint8_t count = 31;
  VirtualFunctions() : Simulation({.adapters = {{.model = "mlx4", .virtual_functions = count}}}) {}

  static Pair join(const Node& from, const Node& to, PortNumber port = infiniband) {
    const Pair qps{from.qp(), to.qp()};
    must(qps.a.make_ready({.address = must(from.port(port).address_of(to.port(port))),
                           .destination = qps.b.number()}));
    must(qps.b.make_ready({.address = must(to.port(port).address_of(from.port(port))),
                           .destination = qps.a.number()}));
    return qps;
  }

  static std::string carried(const Node& from, const Node& to, PortNumber port = infiniband) {
    const Pair qps = join(from, to, port);
    from.write(0, "hello");
    to.receive(qps.b);
    must(qps.a.post_send({.segments = from.at(0, 5)}));
    return from.next().status == Status::success ? to.read(256, to.next().length) : "nothing";
  }

  Node c{fabric.adapters()[2]};
};

TEST_F(VirtualFunctions, EachIsADeviceWithItsOwnGidOnTheSamePort) {
  EXPECT_EQ(fabric.adapters().size(), count + 1U);
  EXPECT_EQ(c.adapter.name(), "mlx4_2");
  EXPECT_EQ(b.port().lid(), a.port().lid());
  EXPECT_EQ((std::set{a.port().gids()[0].gid.bytes, b.port().gids()[0].gid.bytes,
                      c.port().gids()[0].gid.bytes})
                .size(),
            3U);
  must(a.port().set_pkey(1, Pkey{0x8001}));
  EXPECT_EQ(b.port().pkeys()[1], Pkey{0x8001});
  EXPECT_EQ(b.events(), (Events{{.type = EventType::pkey_change, .port = infiniband}}));
}

TEST_F(VirtualFunctions, EachHasItsOwnViewOfThePkeys) {
  must(b.port().map_pkey(0, 5));
  must(b.port().map_pkey(5, std::nullopt));
  EXPECT_EQ(b.events(), (Events{{.type = EventType::pkey_change, .port = infiniband}}));
  EXPECT_EQ(c.events(), Events{});
  must(a.port().set_pkey(5, Pkey{0x8005}));
  EXPECT_EQ(b.port().pkeys()[0], Pkey{0x8005});
  EXPECT_EQ(b.port().pkeys()[5], Pkey{});
  EXPECT_EQ(c.port().pkeys()[0], default_pkey);
  EXPECT_EQ(carried(b, c), "nothing");
  must(c.port().map_pkey(0, 5));
  EXPECT_EQ(carried(b, c), "hello");
  EXPECT_EQ(errno_of(a.port().map_pkey(0, 5)), EINVAL);
  EXPECT_EQ(errno_of(b.port().map_pkey(0, 128)), EINVAL);
}

TEST_F(VirtualFunctions, TheyTalkToEachOtherAndToThePhysicalOne) {
  EXPECT_EQ(carried(b, c), "hello");
  EXPECT_EQ(carried(a, b), "hello");
  EXPECT_EQ(carried(c, a), "hello");
}

TEST_F(VirtualFunctions, ProxyAndTunnelNumbersAreReservedAndTheRestAreDividedUp) {
  EXPECT_EQ(raw(a.qp().number()) % adapter::qp_capacity, 64U + 8 + 2 * 8 * (count + 1));
  const QueuePair proxy = b.ready_qp({.type = QpType::gsi, .port = infiniband});
  EXPECT_EQ(record_of(proxy).identity % adapter::qp_capacity, 64U + 8 + 8 + 2);
  EXPECT_NE(raw(b.qp().number()) % adapter::qp_capacity,
            raw(c.qp().number()) % adapter::qp_capacity);
}

TEST_F(VirtualFunctions, OneThatExhaustsItsQuotaLeavesTheOthersTheirs) {
  const auto refused = b.adapter.reserve_qp_numbers(1U << 16);
  const auto quota = static_cast<std::uint32_t>(as<reasons::Exhausted>(refusal(refused)).limit);
  EXPECT_EQ(quota, ((1U << 17) - 768 - 584) / (count + 1));
  {
    const auto all = must(b.adapter.reserve_qp_numbers(quota));
    EXPECT_EQ(errno_of(b.try_qp({})), ENOMEM);
    EXPECT_TRUE(c.adapter.reserve_qp_numbers(quota));
    EXPECT_EQ(carried(a, c), "hello");
  }
  EXPECT_EQ(carried(b, c), "hello");
}

TEST_F(VirtualFunctions, OneCannotUseTheObjectsOrKeysOfAnother) {
  EXPECT_TRUE(refusal(b.try_qp({.send_cq = c.cq})).is<reasons::NoSuchObject>());
  const Pair qps = join(a, b);
  must(qps.a.post_send(
      {.opcode = Opcode::write, .segments = a.at(0, 8), .remote = c.memory.remote(0)}));
  EXPECT_EQ(a.next().status, Status::remote_access_error);
}

TEST_F(VirtualFunctions, AManagementDatagramReachesOneFunctionAlone) {
  const std::array nodes{&a, &b, &c};
  std::vector<QueuePair> qps;
  for (const Node* node : nodes) {
    qps.push_back(node->ready_qp({.type = QpType::gsi, .port = infiniband}));
    node->receive(qps.back(), 1, 2, 512);
  }
  const Address to_c = must(b.port().address_of(c.port(), 0));
  must(qps[1].post_send({.id = 9, .segments = b.at(0, 256), .to = {to_c, Qpn{1}, test_qkey}}));
  EXPECT_EQ(a.ids(), Ids{});
  EXPECT_EQ(b.ids(), Ids{9});
  const Completion arrival = c.next();
  const auto sender = must(qps[2].sender_of(arrival, c.memory.bytes().subspan(512, 512)));
  EXPECT_EQ(sender.qp, Qpn{1});
  EXPECT_EQ(sender.address.lid, a.port().lid());
  EXPECT_EQ(sender.address.global.value().destination, b.port().gids()[0].gid);
}

TEST_F(VirtualFunctions, OneHasNoQp0AndItsPortIsUpOnlyWhileThePhysicalQp0Is) {
  EXPECT_EQ(errno_of(b.try_qp({.type = QpType::smi, .port = infiniband})), EOPNOTSUPP);
  const QueuePair qp0 = a.ready_qp({.type = QpType::smi, .port = infiniband});
  EXPECT_TRUE(b.port().up());
  must(qp0.modify({.state = QpState::reset}));
  EXPECT_FALSE(b.port().up());
  must(qp0.make_ready({.qkey = test_qkey}));
  EXPECT_TRUE(b.port().up());
}

TEST_F(VirtualFunctions, OneThatHasFailedGivesEverythingBack) {
  const Adapter third = fabric.adapters()[3];
  const Usage before = third.usage();
  {
    const Node node(third);
    const Pair qps = join(node, a);
    third.fail();
    EXPECT_EQ(qps.a.query().state, QpState::error);
  }
  Usage after = third.usage();
  after.context_bytes = before.context_bytes;
  EXPECT_EQ(after, before);
}

TEST_F(VirtualFunctions, ALinkOrAFailureOfOneIsItsOwnAndThePhysicalOnesAreEverybodys) {
  b.port().set_up(false);
  EXPECT_EQ(carried(a, c), "hello");
  EXPECT_EQ(carried(a, b), "nothing");
  a.port(ethernet).set_up(false);
  EXPECT_FALSE(c.port(ethernet).up());

  b.adapter.fail();
  EXPECT_EQ(carried(a, c), "hello");
  a.adapter.fail();
  EXPECT_EQ(c.events().back().type, EventType::device_fatal);
}

TEST_F(VirtualFunctions, TheirNumberChangesOnlyByWayOfZeroAndUpToTheTotal) {
  EXPECT_EQ(errno_of(a.adapter.set_virtual_functions(count + 1)), ERANGE);
  EXPECT_EQ(errno_of(a.adapter.set_virtual_functions(2)), EBUSY);
  EXPECT_EQ(errno_of(b.adapter.set_virtual_functions(1)), ERANGE);
  must(a.adapter.set_virtual_functions(count));
  EXPECT_EQ(carried(b, c), "hello") << "none of these has changed anything";

  must(a.adapter.set_virtual_functions(0));
  EXPECT_EQ(fabric.adapters().size(), 1U);
  must(a.adapter.set_virtual_functions(1));
  EXPECT_EQ(a.adapter.virtual_functions(), 1U);
  EXPECT_TRUE(b.adapter.present());
  EXPECT_FALSE(c.adapter.present());

  a.adapter.fail();
  must(a.adapter.set_virtual_functions(0));
  EXPECT_EQ(errno_of(a.adapter.set_virtual_functions(1)), EIO);
}

TEST_F(VirtualFunctions, RemovalFlushesAndTakesTheAddressesAndGroupsBack) {
  const Pair qps = join(a, b);
  b.receive(qps.b, 1, 2);
  const QueuePair member = b.ready_qp({.type = QpType::ud});
  must(member.attach(Gid{{0xff, 0x12}}, first_multicast_lid));
  const Pair own = join(a, a);

  must(a.adapter.set_virtual_functions(0));
  EXPECT_EQ(b.events(), (Events{{.type = EventType::device_fatal}}));
  EXPECT_EQ(b.statuses(), Statuses(2, Status::flushed));
  EXPECT_EQ(errno_of(b.adapter.create_domain()), EIO);
  EXPECT_EQ(b.adapter.usage().multicast_groups, 0U);
  for (const PortNumber port : {infiniband, ethernet}) {
    EXPECT_FALSE(b.port(port).up());
    EXPECT_TRUE(b.port(port).gids()[0].gid.empty());
  }
  must(qps.a.post_send({.segments = a.at(0, 5)}));
  EXPECT_EQ(a.next().status, Status::retries_exceeded);

  EXPECT_EQ(a.events(), Events{});
  a.receive(own.b);
  must(own.a.post_send({.segments = a.at(0, 5)}));
  EXPECT_EQ(a.statuses(), Statuses(2, Status::success));
}

TEST_F(VirtualFunctions, OneThatIsMadeAgainIsAsNewAndItsOldObjectsStayDead) {
  const Gid gid = b.port().gids()[0].gid;
  const std::vector<GidEntry> addresses = b.port(ethernet).gids();
  const Pair old = join(b, a);
  EXPECT_EQ(carried(b, a), "hello");
  b.port().set_up(false);
  b.adapter.fail();
  must(a.adapter.set_virtual_functions(0));
  must(a.port().set_pkey(1, Pkey{0x8001}));
  static_cast<void>(b.events());
  static_cast<void>(a.completions());
  must(a.adapter.set_virtual_functions(2));

  const Node fresh(fabric.adapters()[1]);
  EXPECT_EQ(fresh.events(), Events{});
  EXPECT_EQ(fresh.port().gids()[0].gid, gid);
  EXPECT_EQ(fresh.port(ethernet).gids(), addresses);
  EXPECT_EQ(fresh.port().pkeys()[1], Pkey{0x8001});
  for (const auto& [name, value] : fresh.port().counters()) EXPECT_EQ(value, 0U) << name;
  EXPECT_EQ(carried(a, fresh), "hello");
  static_cast<void>(a.completions());
  EXPECT_EQ(carried(fresh, a, ethernet), "hello");

  EXPECT_EQ(errno_of(old.a.modify({.state = QpState::reset})), EIO);
  EXPECT_EQ(errno_of(b.try_qp({})), EIO);
  const Pair qps = join(a, fresh);
  must(qps.a.post_send(
      {.opcode = Opcode::write, .segments = a.at(0, 8), .remote = b.memory.remote(0)}));
  EXPECT_EQ(a.next().status, Status::remote_access_error);
}

TEST(SpareFunctions, AnAdapterMayStartWithFewerThanItHasRoomFor) {
  const Fabric fabric = must(
      Fabric::create({.adapters = {{.model = "mlx4", .total_virtual_functions = 3}, {"mlx4"}}}));
  ASSERT_EQ(fabric.adapters().size(), 2U);
  EXPECT_EQ(fabric.adapters()[1].name(), "mlx4_4");
  must(fabric.adapters()[0].set_virtual_functions(3));
  EXPECT_EQ(fabric.adapters()[3].name(), "mlx4_3");
  EXPECT_TRUE(must(fabric.adapters()[3].port(ethernet)).up());
  EXPECT_FALSE(must(fabric.adapters()[3].port(ethernet)).gids()[0].gid.empty());
  EXPECT_FALSE(Fabric::create(
      {.adapters = {{.model = "mlx4", .virtual_functions = 2, .total_virtual_functions = 1}}}));
}

}  // namespace
}  // namespace softhca::testbed::virtual_functions_test
