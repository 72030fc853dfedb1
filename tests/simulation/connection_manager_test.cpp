// The connection manager and rdma_cm ids on the virtual clock.
#include <gmock/gmock.h>

#include <deque>

#include "simulation/lossy_network.hpp"

namespace softhca::cm::connection_manager_test {
namespace {

using namespace std::chrono_literals;
using enum IdEventType;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr std::uint16_t service_port = 7471;

template <class Message>
bool is(const wire::CmBody& body) {
  return std::holds_alternative<Message>(body);
}

/// Drops the first so many messages of a kind.
template <class Message>
auto first(int count) {
  return [count](const wire::CmBody& body) mutable { return is<Message>(body) && count-- > 0; };
}

Endpoint at(const Gid& address, std::uint16_t port = service_port) {
  Endpoint endpoint = ip_endpoint(address);
  endpoint.port = port;
  return endpoint;
}

/// A machine with a listener, which records every id's events.
class Host : public IdObserver {
 public:
  explicit Host(const std::vector<LinkLayer>& links = {LinkLayer::ethernet}, std::uint64_t seed = 1)
      : network(links, seed), cm(network, network.host, *this, seed) {
    network.random.seed(seed);
  }

  Id& create(PortSpace space = PortSpace::tcp, QpType type = QpType::rc) {
    return *cm.create(space, type).value();
  }
  Id& listen(std::uint32_t backlog = 0, PortSpace space = PortSpace::tcp) {
    Id& id = create(space);
    EXPECT_TRUE(cm.bind(id, at(wildcard_address(Family::ipv4))));
    EXPECT_TRUE(cm.listen(id, backlog));
    return id;
  }
  Id& connect(Id& id, const Endpoint& to, ConnectionOffer offer) {
    EXPECT_TRUE(cm.resolve_address(id, {}, to));
    EXPECT_TRUE(cm.resolve_route(id));
    EXPECT_THAT(take(id), ElementsAre(address_resolved, route_resolved));
    EXPECT_TRUE(cm.connect(id, std::move(offer)));
    return id;
  }
  Id& connect(PortSpace space = PortSpace::tcp) {
    return connect(create(space), at(ipv4(192, 0, 2, 1)), offer());
  }
  ConnectionOffer offer() { return {.qp = Qpn{++last_qp_}}; }
  void run(Duration time = 0s) { network.run(cm, time); }

  Id& next_request() {
    run();
    Id* id = requests.at(0);
    requests.pop_front();
    return *id;
  }
  /// Takes a client as far as its connect response, and returns the server's id.
  Id& answer(Id& client) {
    Id& server = next_request();
    EXPECT_TRUE(cm.accept(server, offer()));
    run();
    EXPECT_THAT(take(client), ElementsAre(connect_response));
    return server;
  }
  Id& establish(Id& client) {
    Id& server = answer(client);
    EXPECT_TRUE(cm.confirm(client));
    run();
    EXPECT_THAT(take(server), ElementsAre(established));
    return server;
  }
  /// The types of the id's events since the last call. `last` keeps the newest.
  std::vector<IdEventType> take(const Id& id) {
    std::vector<IdEventType> types;
    for (const IdEvent& event : std::exchange(events[id.handle], {})) {
      types.push_back(event.type);
      last = event;
    }
    return types;
  }

  void on_event(Id& id, const IdEvent& event) override { events[id.handle].push_back(event); }
  void on_request(Id& /*listener*/, Id& request, const IdEvent& event) override {
    requests.push_back(&request);
    last = event;
  }

  LossyNetwork network;
  RdmaCm cm;
  std::map<IdHandle, std::vector<IdEvent>> events;
  std::deque<Id*> requests;
  IdEvent last;

 private:
  std::uint32_t last_qp_ = 100;
};

class Cm : public testing::Test, public Host {};

TEST_F(Cm, ARequestWaitsAMomentForItsListenerAndIsThenRejected) {
  Id& unlucky = connect();
  run(RdmaCm::listener_grace - 1ms);
  EXPECT_THAT(take(unlucky), IsEmpty());
  Id& lucky = connect();
  run(1ms);
  EXPECT_THAT(take(unlucky), ElementsAre(rejected));
  EXPECT_EQ(last.status, 8);
  listen();
  establish(lucky);
  run(1min);
  EXPECT_THAT(take(lucky), IsEmpty());
  EXPECT_THAT(requests, IsEmpty());
}

TEST_F(Cm, ARequestWaitsLongerForAServerThatHasConnectionsOnThePort) {
  Id& listener = listen();
  Id& server = establish(connect());
  cm.destroy(listener);
  Id& datagram = connect(PortSpace::udp);
  Id& stream = connect();
  run(RdmaCm::server_grace - 1ms);
  listen(0, PortSpace::udp);
  Id& answering = next_request();
  EXPECT_THAT(take(datagram), IsEmpty());
  EXPECT_THAT(take(stream), IsEmpty());
  run(1ms);
  EXPECT_THAT(take(stream), ElementsAre(rejected));

  cm.destroy(server);
  cm.destroy(answering);
  Id& later = connect();
  run(RdmaCm::listener_grace);
  EXPECT_THAT(take(later), ElementsAre(rejected));
}

TEST_F(Cm, ARequestThatIsWithdrawnBeforeItsListenerComesLeavesNothing) {
  Id& client = connect();
  run();
  cm.destroy(client);
  run();
  listen();
  EXPECT_THAT(requests, IsEmpty());
  EXPECT_EQ(cm.connection_count(), 0);
  EXPECT_EQ(cm.next_deadline(), never);
}

TEST_F(Cm, BothEndsGetQpAttributesThatFitEachOther) {
  listen();
  Id& client = connect(create(), at(ipv4(192, 0, 2, 2)),
                       {.qp = Qpn{7},
                        .responder_resources = 2,
                        .initiator_depth = 4,
                        .retry_count = 10,
                        .rnr_retry_count = 3});
  Id& server = next_request();
  const QpChange server_rtr = cm.qp_change(server, QpState::rtr).value();
  const QpChange server_rts = cm.qp_change(server, QpState::rts).value();
  ASSERT_TRUE(cm.accept(server, {.qp = Qpn{8}, .responder_resources = 3, .rnr_retry_count = 5}));
  run();
  const QpChange client_rtr = cm.qp_change(client, QpState::rtr).value();
  const QpChange client_rts = cm.qp_change(client, QpState::rts).value();

  EXPECT_EQ(client_rtr.destination, Qpn{8});
  EXPECT_EQ(server_rtr.destination, Qpn{7});
  EXPECT_EQ(client_rts.send_psn, server_rtr.receive_psn);
  EXPECT_EQ(server_rts.send_psn, client_rtr.receive_psn);
  EXPECT_EQ(server_rtr.responder_depth, 4);
  EXPECT_EQ(client_rts.initiator_depth, 3);
  EXPECT_EQ(server_rts.retry_count, 7);
  EXPECT_EQ(server_rts.rnr_retry_count, 3);
  EXPECT_EQ(client_rts.rnr_retry_count, 5);
  EXPECT_EQ(client_rts.timeout, 17);
  EXPECT_EQ(client_rtr.address.value().global.value().source_gid_index, 7);  // RoCE v2
  EXPECT_EQ(cm.qp_change(client, QpState::init)->access, Access::remote_write);
}

TEST_F(Cm, AnUnansweredRequestIsSentSixteenTimesAndThenUnreachable) {
  network.loss = 1;
  Id& client = connect();
  run(75s);
  EXPECT_THAT(take(client), IsEmpty());
  run(5s);
  EXPECT_THAT(take(client), ElementsAre(unreachable));
  EXPECT_EQ(last.status, -ETIMEDOUT);
  EXPECT_EQ(network.count<wire::Req>(), 16);
}

TEST_F(Cm, ASlowServerGainsTimeWithAnMraAndSeesOneRequest) {
  listen();
  Id& client = connect();
  run(200s);
  EXPECT_EQ(requests.size(), 1);
  EXPECT_EQ(network.count<wire::Mra>(), 3);
  establish(client);
}

TEST_F(Cm, ASlowClientGainsTimeWithAnMra) {
  listen();
  Id& client = connect();
  Id& server = answer(client);
  run(200s);
  ASSERT_TRUE(cm.confirm(client));
  run();
  EXPECT_THAT(take(server), ElementsAre(established));
  EXPECT_THAT(take(client), IsEmpty());
}

TEST_F(Cm, ALostRtuIsSentAgainOrReplacedByNotify) {
  listen();
  for (const bool notify : {false, true}) {
    network.drop = first<wire::Rtu>(1);
    Id& client = connect();
    Id& server = answer(client);
    ASSERT_TRUE(cm.confirm(client));
    run(1s);
    EXPECT_THAT(take(server), IsEmpty());
    if (notify) {
      EXPECT_TRUE(cm.notify_established(server));
    }
    run(notify ? 0s : 5s);
    EXPECT_THAT(take(server), ElementsAre(established));
    EXPECT_EQ(cm.notify_established(server).error().error_number(), EISCONN);
  }
}

TEST_F(Cm, EndsThatDisconnectAtOnceEachHearOfItOnceAndThenLeaveTimeWait) {
  listen();
  Id& client = connect();
  Id& server = establish(client);
  ASSERT_TRUE(cm.disconnect(client));
  ASSERT_TRUE(cm.disconnect(server));
  run(500ms);
  for (const Id* id : {&client, &server}) EXPECT_THAT(take(*id), ElementsAre(disconnected));
  run(100ms);
  for (const Id* id : {&client, &server}) EXPECT_THAT(take(*id), ElementsAre(time_wait_exit));
  EXPECT_EQ(cm.step(network.now()), never);
}

TEST_F(Cm, ADisconnectThatThePeerNeverAnswersEndsWithATimeout) {
  listen();
  Id& client = connect();
  Id& server = establish(client);
  ASSERT_TRUE(cm.disconnect(client));
  run(100s);
  EXPECT_THAT(take(server), ElementsAre(disconnected));
  EXPECT_EQ(events[client.handle].at(0).status, -ETIMEDOUT);
  EXPECT_THAT(take(client), ElementsAre(disconnected, time_wait_exit));
}

TEST_F(Cm, ADestroyedIdsDisconnectSurvivesLoss) {
  listen();
  Id& client = connect();
  Id& server = establish(client);
  network.drop = first<wire::Dreq>(3);
  cm.destroy(client);
  run(20s);
  EXPECT_THAT(take(server), ElementsAre(disconnected));
  cm.destroy(server);
  run();
  EXPECT_EQ(cm.connection_count(), 0);
}

TEST_F(Cm, AQpThatIsOfferedAgainEndsItsStaleConnection) {
  listen();
  Id& client = connect(create(), at(ipv4(192, 0, 2, 1)), {.qp = Qpn{5}});
  establish(client);
  Id& second = connect(create(), at(ipv4(192, 0, 2, 1)), {.qp = Qpn{5}});
  run();
  EXPECT_THAT(take(second), ElementsAre(rejected));
  EXPECT_EQ(last.status, 10);
  EXPECT_THAT(take(client), ElementsAre(disconnected));
}

TEST_F(Cm, AClientAndAServerMayMakeUpTheSameQpNumber) {
  listen();
  Id& client = connect(create(), at(ipv4(192, 0, 2, 1)), {.qp = Qpn{5}});
  ASSERT_TRUE(cm.accept(next_request(), {.qp = Qpn{5}}));
  run();
  EXPECT_THAT(take(client), ElementsAre(connect_response));
}

TEST_F(Cm, RequestsBeyondTheBacklogWaitForRoomOrGoWithTheirPeer) {
  Id& listener = listen(1);
  connect();
  Id& impatient = connect();
  Id& third = connect();
  Id& late = connect();
  next_request();
  EXPECT_THAT(requests, IsEmpty());
  cm.destroy(impatient);
  run();
  cm.request_taken(listener);
  establish(third);
  cm.destroy(listener);
  run();
  EXPECT_THAT(take(late), ElementsAre(rejected));
  EXPECT_EQ(last.status, 8);
}

TEST_F(Cm, ARequestThatNeverFindsRoomTimesOutAtBothEnds) {
  listen(1);
  establish(connect());
  const std::size_t ids = cm.ids().size();
  Id& client = connect();
  run(80s);
  EXPECT_THAT(take(client), ElementsAre(unreachable));
  run(80s);
  EXPECT_EQ(cm.ids().size(), ids + 1);
}

TEST_F(Cm, ALostDatagramReplyIsRepeatedWithoutASecondRequest) {
  listen(0, PortSpace::udp);
  network.drop = first<wire::SidrRep>(2);
  Id& client = connect(PortSpace::udp);
  ASSERT_TRUE(cm.accept(next_request(), {.qp = Qpn{9}}));
  run(10s);
  EXPECT_THAT(requests, IsEmpty());
  EXPECT_THAT(take(client), ElementsAre(established));
  EXPECT_EQ(last.offer.qp, Qpn{9});
  EXPECT_EQ(last.offer.qkey, Qkey{0x01234567});
}

TEST_F(Cm, MessagesOfRandomBytesLeaveAConnectionAlone) {
  listen();
  Id& client = connect();
  Id& server = establish(client);
  network.loss = 1;
  for (int round = 0; round < 2000; ++round) {
    wire::Mad mad = encode(wire::CmMessage{});
    mad[17] = static_cast<std::byte>(0x10 + round % 12);
    for (std::byte& byte : std::span(mad).subspan(wire::mad_header_size)) {
      byte = static_cast<std::byte>(network.random());
    }
    cm.receive(client.connection->route, mad);
  }
  run(RdmaCm::server_grace);
  EXPECT_EQ(cm.connection_count(), 2);
  EXPECT_EQ(server.connection->state, CmState::established);
}

TEST_F(Cm, EphemeralPortsRunOutOnlyForOneDestination) {
  const Endpoint to = at(ipv4(192, 0, 2, 1));
  for (int port = PortTable::first_ephemeral; port <= PortTable::last_ephemeral; ++port) {
    ASSERT_TRUE(cm.resolve_address(create(), {}, to));
  }
  EXPECT_TRUE(cm.resolve_address(create(), {}, to).error().is<reasons::NoFreePort>());
  EXPECT_TRUE(cm.resolve_address(create(), {}, at(to.address, service_port + 1)));
}

TEST(CmAddresses, IpPrefersActiveEthernetAndFallsBackOnInfiniband) {
  Host host({LinkLayer::infiniband, LinkLayer::ethernet, LinkLayer::ethernet});
  host.listen();
  for (const std::uint32_t adapter : {1, 2, 0}) {
    Id& client = host.connect();
    EXPECT_EQ(client.attachment.value().port.adapter, adapter);
    EXPECT_EQ(host.establish(client).destination, client.source);
    host.network.all_ports[adapter].active = false;
  }
  Id& id = host.create();
  ASSERT_TRUE(host.cm.resolve_address(id, {}, at(ipv4(127, 0, 0, 1))));
  EXPECT_THAT(host.take(id), ElementsAre(address_error));
  EXPECT_TRUE(host.last.why.is<reasons::AddressUnreachable>());
}

TEST(CmAddresses, AnInfinibandAddressReachesAnotherAdapterWithXrc) {
  Host host({LinkLayer::infiniband, LinkLayer::infiniband});
  const Endpoint far{.family = Family::infiniband,
                     .address = host.network.all_ports[1].gids[0].gid,
                     .port = service_port,
                     .service = service_id(PortSpace::ib, service_port),
                     .service_mask = ~0ULL};
  Id& listener = host.create(PortSpace::ib, QpType::xrc_target);
  ASSERT_TRUE(host.cm.bind(listener, far));
  ASSERT_TRUE(host.cm.listen(listener, 0));
  Id& client = host.connect(host.create(PortSpace::ib, QpType::xrc_initiator), far, host.offer());
  Id& server = host.establish(client);
  const QpChange rtr = host.cm.qp_change(client, QpState::rtr).value();
  EXPECT_EQ(rtr.address.value().lid, Lid{2});
  EXPECT_EQ(rtr.destination, server.connection->local_qp);
  EXPECT_FALSE(rtr.responder_depth);
  EXPECT_EQ(host.cm.qp_change(server, QpState::rtr)->address.value().lid, Lid{1});
  EXPECT_FALSE(host.cm.qp_change(server, QpState::rts)->retry_count);
}

/// Plays both programs: each answers at once, and hangs up or vanishes at some time.
class Crowd : public Host {
 public:
  static constexpr int clients = 20;

  explicit Crowd(std::uint64_t seed) : Host({LinkLayer::ethernet}, seed), listener(listen()) {
    network.loss = 0.2;
    network.duplication = 0.2;
    network.max_delay = 300ms;
    for (int i = 0; i < clients; ++i) live.push_back(&connect());
  }

  void play(Duration time, double hang_up, double vanish) {
    for (Duration played{}; played < time; played += 1s) {
      run(1s);
      for (Id* request : std::exchange(requests, {})) {
        cm.request_taken(listener);
        live.push_back(request);
        (void)cm.accept(*request, offer());
      }
      std::erase_if(live, [&](Id* id) { return turn_ends(*id, hang_up, vanish); });
    }
  }

  Id& listener;
  std::vector<Id*> live;
  std::map<IdEventType, int> seen;

 private:
  bool turn_ends(Id& id, double hang_up, double vanish) {
    bool over = network.happens(vanish);
    const auto types = take(id);
    for (const IdEventType type : types) {
      ++seen[type];
      if (type == connect_response) (void)cm.confirm(id);
      if (type == disconnected) (void)cm.disconnect(id);
      over |= type == time_wait_exit || type == rejected || type == unreachable;
    }
    if (network.happens(hang_up)) (void)cm.disconnect(id);
    if (over) cm.destroy(id);
    return over;
  }
};

TEST(CmUnderLoss, EveryConnectionIsMadeOnceAndEndedOnce) {
  for (std::uint64_t seed = 1; seed <= 20; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Crowd crowd(seed);
    crowd.play(150s, 0, 0);
    EXPECT_EQ(crowd.seen[connect_response], Crowd::clients);
    EXPECT_EQ(crowd.seen[established], Crowd::clients);
    crowd.play(150s, 0.3, 0);
    EXPECT_EQ(crowd.seen[disconnected], 2 * Crowd::clients);
    EXPECT_EQ(crowd.seen[time_wait_exit], 2 * Crowd::clients);
    EXPECT_EQ(crowd.cm.connection_count(), 0);
  }
}

TEST(CmUnderLoss, NobodyIsLeftWaitingWhenPeersVanishAtAnyStep) {
  for (std::uint64_t seed = 1; seed <= 20; ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Crowd crowd(seed);
    crowd.play(10s, 0.05, 0.1);
    crowd.play(1200s, 0.3, 0);
    EXPECT_THAT(crowd.live, IsEmpty());
    EXPECT_EQ(crowd.cm.connection_count(), 0);
    EXPECT_EQ(crowd.cm.step(crowd.network.now()), never);
  }
}

}  // namespace
}  // namespace softhca::cm::connection_manager_test
