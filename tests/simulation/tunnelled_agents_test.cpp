// The management agents of virtual functions, which share a LID and a real QP1.
#include <set>

#include "cm/rdma_cm/rdma_cm.hpp"
#include "embedded/runtime.hpp"
#include "simulation/testbed.hpp"
#include "subnet/subnet_services.hpp"

namespace softhca::cm::tunnelled_agents_test {
namespace {

using namespace testbed;
using namespace subnet;
using enum IdEventType;
using Types = std::vector<IdEventType>;

constexpr std::uint32_t physical = 0, first = 1, second = 2, peer = 3;

class TunnelledAgents : public testing::Test, private IdObserver {
 protected:
  TunnelledAgents() {
    mads->serve(wire::MadClass::connection_management,
                [this](const MadRoute& back, const wire::Mad& mad) { cm.receive(back, mad); });
  }

  void run() {
    for (int round = 0; round < 5; ++round) {
      fabric.advance(1ms);
      services.step(fabric.now());
    }
  }

  [[nodiscard]] const PortInfo& port_of(std::uint32_t adapter) const {
    return mads->port({adapter, infiniband});
  }
  [[nodiscard]] Endpoint at(std::uint32_t adapter, std::uint16_t port) const {
    return {.family = Family::infiniband,
            .address = port_of(adapter).gids[0].gid,
            .port = port,
            .service = service_id(PortSpace::ib, port),
            .service_mask = ~std::uint64_t{0}};
  }

  /// The client's id and the server's. A path with a hop limit of 0 has no GRH.
  std::pair<Id*, Id*> connect(std::uint32_t from, std::uint32_t to, std::uint8_t hop_limit) {
    Id& listener = *must(cm.create(PortSpace::ib, QpType::rc));
    must(cm.bind(listener, at(to, ++last_port)));
    must(cm.listen(listener, 0));
    Id& client = *must(cm.create(PortSpace::ib, QpType::rc));
    const Endpoint server = at(to, last_port);
    must(cm.resolve_address(client, at(from, ++last_port), server));
    must(cm.set_path(client, {.destination = server.address,
                              .source = port_of(from).gids[0].gid,
                              .destination_lid = port_of(to).lid,
                              .source_lid = port_of(from).lid,
                              .hop_limit = hop_limit,
                              .pkey = default_pkey,
                              .mtu = Mtu::bytes_1024}));
    must(cm.connect(client, {.qp = Qpn{last_port}}));
    run();
    Id& request = *requests.at(requests.size() - 1);
    must(cm.accept(request, {.qp = Qpn{last_port}}));
    run();
    must(cm.confirm(client));
    run();
    EXPECT_EQ(take(client), (Types{address_resolved, route_resolved, connect_response}));
    EXPECT_EQ(take(request), Types{established});
    return {&client, &request};
  }

  Types take(const Id& id) { return std::exchange(events[id.handle], {}); }

  /// Whether the built-in administrator's answer arrives.
  bool asks_administrator(std::uint32_t adapter) {
    std::vector<Delivery> heard;
    const ClientId client =
        must(services.clients().add({.port = PortAddress::of_adapter(adapter, infiniband)},
                                    [&](Delivery news) { heard.push_back(std::move(news)); }));
    wire::Mad mad{};
    wire::set_header(mad, {.management_class = wire::MadClass::administration,
                           .class_version = wire::administration_version,
                           .method = wire::MadMethod::get,
                           .attribute = raw(wire::RecordKind::class_info)});
    must(services.clients().send(
        client, {.address = {.lid = port_of(adapter).manager_lid}, .qp = wire::gsi_qpn},
        to_bytes(mad), {2ms}, fabric.now()));
    run();
    services.clients().remove(client);
    EXPECT_EQ(heard.size(), 1U);
    return !heard.at(0).timed_out;
  }

  Fabric fabric = must(Fabric::create(
      {.adapters = {{"mlx4", {LinkLayer::infiniband}, 2}, {"mlx4", {LinkLayer::infiniband}}}}));
  std::unique_ptr<MadLayer> mads = must(MadLayer::open(fabric));
  SubnetServices services{fabric.state().core(), *mads};
  HostTables host{1};
  RdmaCm cm{*mads, host, *this, 1};

 private:
  void on_event(Id& id, const IdEvent& event) override { events[id.handle].push_back(event.type); }
  void on_request(Id& /*listener*/, Id& request, const IdEvent& /*event*/) override {
    requests.push_back(&request);
  }

  std::map<IdHandle, Types> events;
  std::vector<Id*> requests;
  std::uint16_t last_port = 7000;
};

TEST_F(TunnelledAgents, ConnectionsFindTheirFunctionWithAGrhAndWithout) {
  std::set<wire::CommId> ids;
  for (const std::uint8_t hop_limit : {std::uint8_t{0}, std::uint8_t{2}}) {
    for (const auto& [from, to] : {std::pair(peer, second), {first, peer}, {first, second}}) {
      const auto [client, server] = connect(from, to, hop_limit);
      EXPECT_EQ(server->attachment.value().port.adapter, to);
      EXPECT_TRUE(ids.insert(client->connection->local_id).second);
      EXPECT_TRUE(ids.insert(server->connection->local_id).second);
    }
  }
}

TEST_F(TunnelledAgents, AMessageForOneFunctionDoesNotTouchTheConnectionOfAnother) {
  const auto [client, server] = connect(peer, first, 2);
  Gid& addressee = client->connection->route.address.global.value().destination;
  addressee = port_of(second).gids[0].gid;
  must(cm.disconnect(*client));
  run();
  EXPECT_EQ(take(*server), Types{});
  EXPECT_EQ(server->connection->state, CmState::established);
}

TEST_F(TunnelledAgents, RemovalEndsOnlyThatFunctionsIdsAndTheirPeersHearOfIt) {
  const auto [client, server] = connect(peer, first, 2);
  const auto [other_client, other_server] = connect(peer, second, 2);
  cm.remove_adapter(first);
  run();
  EXPECT_EQ(take(*server), Types{device_removal});
  EXPECT_EQ(take(*client), Types{disconnected});
  EXPECT_EQ(take(*other_server), Types{});
  EXPECT_EQ(take(*other_client), Types{});
  cm.destroy(*server);
}

TEST_F(TunnelledAgents, TheWayToASwitchNeedsThePhysicalQp1Too) {
  EXPECT_TRUE(asks_administrator(first));
  const Port port = must(fabric.adapters()[physical].port(infiniband));
  EXPECT_EQ(port.counters().at("port_xmit_packets"), 1U);
  adapter::Adapter& hardware = fabric.state().core().adapters()[physical];
  hardware.qps.at(hardware.state().special_qp_index(QpType::gsi, infiniband))->fail();
  EXPECT_FALSE(asks_administrator(first));
  EXPECT_TRUE(asks_administrator(peer));
}

}  // namespace
}  // namespace softhca::cm::tunnelled_agents_test
