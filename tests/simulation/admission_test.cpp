// Whom a QP hears, which adapter a QPN names, and what a completion says of the sender.
#include "simulation/two_machines.hpp"

namespace softhca::testbed::admission_test {
namespace {

FabricOptions adapters(std::size_t count, LinkLayer link_layer) {
  return {.adapters = std::vector(count, AdapterSpec{"mlx4", {link_layer}})};
}

void give_address(const Node& node, std::uint16_t vlan = no_vlan) {
  must(node.port(1).set_gids({}));
  must(node.port(1).set_gids(std::array{GidEntry{ipv4_host(2), GidType::roce_v2, vlan}}));
}

TEST(Admission, AQpOfAnotherAdapterIsNotTakenForThePeer) {
  for (const LinkLayer link_layer : {LinkLayer::infiniband, LinkLayer::ethernet}) {
    for (const QpType type : {QpType::rc, QpType::uc}) {
      const Testbed bed(adapters(3, link_layer));
      const Node stranger(bed.fabric.adapters()[2]);
      // As under `softhca run`, RoCE adapters have the same address.
      if (link_layer == LinkLayer::ethernet) {
        for (const Node* node : {&bed.a, &bed.b, &stranger}) give_address(*node);
      }
      const Pair qps = bed.pair(type);
      const QueuePair stale = stranger.qp(type);
      must(stale.make_ready({.address = must(stranger.port().address_of(bed.b.port())),
                             .destination = qps.b.number()}));
      const auto write = [&](const Node& from, const QueuePair& qp, std::string_view text) {
        from.write(0, text);
        must(qp.post_send(
            {.opcode = Opcode::write, .segments = from.at(0, 5), .remote = bed.b.memory.remote()}));
        return from.next().status;
      };
      EXPECT_EQ(write(stranger, stale, "stale"),
                type == QpType::rc ? Status::retries_exceeded : Status::success);
      EXPECT_EQ(bed.b.read(0, 5), std::string(5, '\0'));
      EXPECT_TRUE(qps.b.diagnose().last_refusal.is<reasons::WrongSender>());
      EXPECT_EQ(write(bed.a, qps.a, "fresh"), Status::success);
      EXPECT_EQ(bed.b.read(0, 5), "fresh");
    }
  }
}

TEST(Admission, EachOf256AdaptersWithOneAddressGetsItsOwnMessages) {
  TwoMachines net;
  const Fabric many = must(embedded::create(adapters(256, LinkLayer::ethernet), &net.plug_b));
  std::vector<Node> nodes;
  std::vector<QueuePair> qps;
  for (const Adapter& adapter : many.adapters()) {
    give_address(nodes.emplace_back(adapter));
    qps.push_back(nodes.back().ready_qp({QpType::ud}));
  }
  const CompletionQueue local_cq = must(nodes[0].adapter.create_cq());
  const QueuePair local = nodes[0].ready_qp({QpType::ud, local_cq});
  const QueuePair remote = net.a.ready_qp({QpType::ud});
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    nodes[index].receive(qps[index], 1, 2);
    const Destination to{TwoMachines::address_of(2), qps[index].number(), test_qkey};
    must(local.post_send({.to = to}));
    must(remote.post_send({.to = to}));
    ASSERT_TRUE(local_cq.poll() && net.a.cq.poll());
    net.plug_b.coming = {{net.now(), net.plug_b.coming.begin()->second}};
    many.state().core().step(many.now());
    const std::vector<Completion> got = nodes[index].completions();
    ASSERT_EQ(got.size(), 2U) << "adapter " << index;
    EXPECT_EQ(got[0].sender.qp, local.number());
    EXPECT_EQ(got[1].sender.qp, remote.number());
  }
}

TEST(ServiceLevel, ACompletionHasTheOneThatThePacketCarried) {
  const auto received = [](LinkLayer link_layer, std::uint16_t vlan, adapter::Allowances granted) {
    const Testbed bed(adapters(2, link_layer));
    if (link_layer == LinkLayer::ethernet) {
      for (const Node* node : {&bed.a, &bed.b}) give_address(*node, vlan);
    }
    const Pair qps{bed.a.ready_qp({QpType::ud}), bed.b.ready_qp({QpType::ud})};
    bed.b.receive(qps.b);
    if (granted.known) record_of(qps.b).allowances = granted;
    Destination to = bed.to(qps.b);
    to.address.service_level = 5;
    must(qps.a.post_send({.to = to}));
    return bed.b.next().sender.service_level;
  };
  EXPECT_EQ(received(LinkLayer::infiniband, no_vlan, {}), 5);
  EXPECT_EQ(received(LinkLayer::ethernet, no_vlan, {}), 0);
  EXPECT_EQ(received(LinkLayer::ethernet, 7, {}), 5);
  const adapter::Allowances ucx{true, raw(adapter::Allowance::header_type_in_sl)};
  EXPECT_EQ(received(LinkLayer::ethernet, no_vlan, ucx), 2);
  EXPECT_EQ(received(LinkLayer::infiniband, no_vlan, ucx), 5);
}

}  // namespace
}  // namespace softhca::testbed::admission_test
