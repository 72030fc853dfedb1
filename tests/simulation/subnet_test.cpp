// Cables, switches and the built-in subnet manager, as the data path meets them.
#include "simulation/testbed.hpp"

namespace softhca::testbed::subnet_test {
namespace {

FabricOptions cabled(Topology topology, std::size_t adapters = 2) {
  return {.adapters = {adapters, {"mlx4", {LinkLayer::infiniband}}},
          .topology = std::move(topology)};
}

/// An adapter on each of two leaves, which two spines join.
Topology diamond() {
  return {.switches = {{"left", 4}, {"right", 4}, {"spine0", 2}, {"spine1", 2}},
          .cables = {{{"mlx4_0"}, {"left", 1}},
                     {{"mlx4_1"}, {"right", 1}},
                     {{"left", 3}, {"spine0", 1}},
                     {{"left", 4}, {"spine1", 1}},
                     {{"right", 3}, {"spine0", 2}},
                     {{"right", 4}, {"spine1", 2}}}};
}

fabric::Subnet& subnet_of(const Testbed& bed) { return bed.fabric.state().core().subnet(); }

std::uint64_t counter(const Testbed& bed, const CableEnd& end, std::string_view name) {
  subnet_of(bed).update_switch_counters();
  return subnet_of(bed).find(end.node, end.port)->counts[name];
}

Status send_over(const Testbed& bed, const Pair& qps, const std::string& text) {
  bed.a.write(0, text);
  bed.b.receive(qps.b);
  must(qps.a.post_send({.segments = bed.a.at(0, static_cast<std::uint32_t>(text.size()))}));
  const Status status = bed.a.next().status;
  if (status == Status::success) {
    EXPECT_EQ(bed.b.read(256, bed.b.next().length), text);
  }
  return status;
}

TEST(Subnet, AConnectionGoesOnOverAnotherSpineAndEndsWhenNoWayIsLeft) {
  const Testbed bed(cabled(diamond()));
  const Pair qps = bed.pair();
  EXPECT_EQ(send_over(bed, qps, "first"), Status::success);
  must(bed.fabric.set_cable({"spine0", 1}, false));
  EXPECT_EQ(send_over(bed, qps, "second"), Status::success);
  EXPECT_EQ(counter(bed, {"spine0", 2}, "port_xmit_packets"), 1U);
  EXPECT_EQ(counter(bed, {"spine1", 2}, "port_xmit_packets"), 1U);
  EXPECT_EQ(counter(bed, {"left", 3}, "link_downed"), 1U);
  EXPECT_EQ(bed.a.events(), Events{});

  must(bed.fabric.set_cable({"right", 4}, false));
  EXPECT_EQ(send_over(bed, qps, "third"), Status::retries_exceeded);
  EXPECT_EQ(as<reasons::RouteBroken>(qps.a.diagnose().last_drop).lid, bed.b.port().lid());
  EXPECT_EQ(counter(bed, {"left", 1}, "port_rcv_switch_relay_errors"), 8U);
}

TEST(Subnet, ASwitchCountsWhatTheAdaptersAtItsPortsDo) {
  const Testbed bed(cabled(diamond()));
  EXPECT_EQ(send_over(bed, bed.pair(), "by a QP that has gone"), Status::success);
  const Pair datagrams{bed.a.ready_qp({.type = QpType::ud}), bed.b.ready_qp({.type = QpType::ud})};
  bed.b.receive(datagrams.b);
  must(datagrams.a.post_send({.segments = bed.a.at(0, 100), .to = bed.to(datagrams.b)}));
  auto counts = bed.a.port().counters();
  EXPECT_EQ(counts["port_xmit_packets"], 2U);
  EXPECT_EQ(counter(bed, {"left", 1}, "port_rcv_data"), counts["port_xmit_data"]);
  EXPECT_EQ(counter(bed, {"right", 1}, "port_xmit_data"), counts["port_xmit_data"]);
  EXPECT_EQ(counter(bed, {"left", 1}, "port_xmit_data"), counts["port_rcv_data"]);
}

TEST(Subnet, TheDataPathObeysATableThatLeadsInCircles) {
  const Testbed bed(cabled(diamond()));
  const Pair qps = bed.pair();
  EXPECT_EQ(send_over(bed, qps, "first"), Status::success);
  subnet_of(bed).reroute([&] {
    auto& switches = subnet_of(bed).shared().state().switches;
    switches[1].set_row(bed.b.port().lid(), 4);
    switches[3].set_row(bed.b.port().lid(), 1);
  });
  EXPECT_EQ(send_over(bed, qps, "second"), Status::retries_exceeded);
}

TEST(Subnet, PullingACableAtEitherEndTakesTheAdaptersPortDownAndItKeepsItsLid) {
  const Testbed bed(cabled({}));
  const Lid lid = bed.b.port().lid();
  must(bed.fabric.set_cable({"switch0", 2}, false));
  EXPECT_EQ(bed.b.events(), (Events{{.type = EventType::port_error, .port = 1}}));
  bed.b.port().set_up(true);
  EXPECT_EQ(bed.b.events(), (Events{{.type = EventType::port_active, .port = 1}}));
  EXPECT_EQ(bed.b.port().lid(), lid);
  EXPECT_EQ(errno_of(bed.fabric.set_cable({"switch0", 0}, false)), EINVAL);
  EXPECT_EQ(errno_of(bed.fabric.set_cable({"switch0", 37}, false)), EINVAL);
}

TEST(Subnet, TwoAdaptersNeedNoSwitchAndAThirdWithoutACableStaysDown) {
  const Testbed bed(cabled({.cables = {{{"mlx4_0"}, {"mlx4_1"}}}}, 3));
  EXPECT_EQ(send_over(bed, bed.pair(), "back to back"), Status::success);
  const Port alone = must(bed.fabric.adapters()[2].port(1));
  EXPECT_FALSE(alone.up());
  EXPECT_EQ(alone.lid(), Lid{});
}

TEST(Subnet, WithoutAManagerOnlyQp0ReachesItsNeighbourByThePermissiveLid) {
  const Testbed bed(
      cabled({.cables = {{{"mlx4_0"}, {"mlx4_1"}}}, .subnet_manager = SubnetManager::none}));
  EXPECT_FALSE(bed.a.port().up());
  const Address next_port{.port = 1, .lid = permissive_lid};
  const Pair qp0{bed.a.ready_qp({.type = QpType::smi, .port = 1}),
                 bed.b.ready_qp({.type = QpType::smi, .port = 1})};
  bed.b.receive(qp0.b);
  must(qp0.a.post_send({.to = {next_port, Qpn{0}}}));
  EXPECT_EQ(bed.b.next().sender.lid, permissive_lid);

  const QueuePair gsi = bed.a.ready_qp({.type = QpType::gsi, .port = 1});
  must(gsi.post_send({.to = {next_port, Qpn{1}}}));
  EXPECT_TRUE(gsi.diagnose().last_drop.is<reasons::PortDown>());
}

TEST(Subnet, MorePortsThanASwitchHasAllReachEachOther) {
  const Fabric fabric = must(Fabric::create(
      {.adapters = {256, {"mlx4", {LinkLayer::infiniband, LinkLayer::infiniband}}}}));
  fabric::Subnet& subnet = fabric.state().core().subnet();
  const auto& ports = subnet.end_ports();
  for (const fabric::SubnetPort* port : ports) {
    EXPECT_TRUE(subnet.path(*ports.front(), port->info.lid));
    EXPECT_TRUE(subnet.path(*port, ports[511]->info.lid));
  }
}

TEST(Subnet, AMistakenTopologyIsRefused) {
  const std::vector<Topology> mistakes{
      {.switches = {{"twice"}, {"twice"}}},
      {.switches = {{"mlx4_0"}}},
      {.switches = {{"empty", 0}}},
      {.switches = {{"wide", 255}}},
      {.cables = {{{"mlx4_0"}, {"nobody"}}}},
      {.cables = {{{"mlx4_0"}, {"mlx4_0"}}}},
      {.cables = {{{"mlx4_0", 2}, {"mlx4_1"}}}},
      {.switches = {{"s"}}, .cables = {{{"mlx4_0"}, {"s"}}, {{"mlx4_1"}, {"s"}}}}};
  for (const Topology& mistake : mistakes) {
    EXPECT_EQ(errno_of(Fabric::create(cabled(mistake))), EINVAL);
  }
}

}  // namespace
}  // namespace softhca::testbed::subnet_test
