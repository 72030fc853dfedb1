// XRC, raw packets, large sends, multicast, partitions, the RoCE tables and counters.
#include <fcntl.h>

#include "simulation/testbed.hpp"

namespace softhca::testbed::qp_features_test {
namespace {

class Xrc : public Simulation {
 protected:
  Xrc() { connect({initiator, target}); }

  const XrcDomain xrc = must(b.adapter.create_xrc_domain());
  QueuePair target = must(xrc.create_target());
  const QueuePair initiator = a.qp(QpType::xrc_initiator);
  SharedReceiveQueue srq = must(b.domain.create_srq({.xrc_domain = xrc, .cq = b.cq}));
};

TEST_F(Xrc, AnInitiatorHasNoReceiveQueueAndATargetHasBit23AndNoQueues) {
  EXPECT_EQ(initiator.capacity().receive_requests, 0U);
  EXPECT_EQ(errno_of(initiator.post_receive({})), EINVAL);
  EXPECT_EQ(raw(initiator.number()) >> 23, 0U);
  EXPECT_EQ(raw(target.number()) >> 23, 1U);
  EXPECT_EQ(errno_of(target.post_send({})), EINVAL);
  EXPECT_EQ(errno_of(target.post_receive({})), EINVAL);
  EXPECT_EQ(errno_of(b.try_qp({.srq = srq})), EINVAL);
}

TEST_F(Xrc, EachRequestNamesTheSrqThatReceivesItAndWhoseDomainCounts) {
  const Node other(b.adapter);
  const auto other_srq = must(other.domain.create_srq({.xrc_domain = xrc, .cq = other.cq}));
  a.write(0, "xrc");
  must(srq.post_receive({1, b.at(0, 3)}));
  must(other_srq.post_receive({2, other.at(0, 3)}));
  must(initiator.post_send({.segments = a.at(0, 3), .srq = other_srq.number()}));
  EXPECT_EQ(b.ids(), Ids{});
  EXPECT_EQ(other.next().qp, target.number());
  EXPECT_EQ(other.read(0, 3), "xrc");
  must(initiator.post_send({.segments = a.at(0, 3), .srq = srq.number()}));
  EXPECT_EQ(b.ids(), Ids{1});

  SendRequest write{0, Opcode::write, a.at(0, 3), b.memory.remote(8), {}, srq.number()};
  must(initiator.post_send(write));
  write.srq = other_srq.number();
  must(initiator.post_send(write));
  EXPECT_EQ(a.statuses(), (Statuses{Status::success, Status::success, Status::success,
                                    Status::remote_access_error}));
}

TEST_F(Xrc, AnSrqOfAnotherDomainIsAnInvalidRequest) {
  const auto foreign =
      must(b.domain.create_srq({.xrc_domain = must(b.adapter.create_xrc_domain()), .cq = b.cq}));
  must(foreign.post_receive({}));
  must(initiator.post_send({.srq = foreign.number()}));
  EXPECT_EQ(a.next().status, Status::remote_invalid_request);
  EXPECT_EQ(as<reasons::BadXrcSrq>(target.diagnose().receive_failure).srq, foreign.number());
}

TEST_F(Xrc, ATargetLivesUntilItsLastHolderGoesAndEachGetsItsEvents) {
  const Qpn number = target.number();
  EXPECT_EQ(errno_of(must(b.adapter.create_xrc_domain()).open_target(number)), EINVAL);
  EXPECT_EQ(errno_of(xrc.open_target(b.qp().number())), EINVAL);
  std::vector holders{must(xrc.open_target(number)), must(xrc.open_target(number))};
  target = {};
  must(srq.post_receive({.id = 3}));
  must(initiator.post_send({.srq = srq.number()}));
  must(holders[0].modify({.state = QpState::error}));
  EXPECT_EQ(b.events(), Events(2, {EventType::last_wqe_reached, number}));
  holders.clear();
  EXPECT_EQ(errno_of(xrc.open_target(number)), EINVAL);
  EXPECT_EQ(b.ids(), Ids{3}) << "the completion belongs to the SRQ";
}

TEST_F(Xrc, AnSrqTakesItsCompletionsWithIt) {
  must(srq.post_receive({}));
  must(initiator.post_send({.srq = srq.number()}));
  srq = {};
  must(b.cq.resize(1));
  EXPECT_EQ(b.ids(), Ids{});
}

TEST_F(Xrc, ThoseWhoNameTheSameFileShareADomain) {
  const UniqueFd file = must(make_shared_file("xrc", 0));
  EXPECT_TRUE(refusal(b.adapter.open_xrc_domain(file.get(), 0)).is<reasons::NoXrcDomain>());
  const QueuePair shared =
      must(must(b.adapter.open_xrc_domain(file.get(), O_CREAT)).create_target());
  EXPECT_EQ(errno_of(must(b.adapter.open_xrc_domain(file.get(), 0)).open_target(shared.number())),
            0);
  EXPECT_EQ(errno_of(b.adapter.open_xrc_domain(file.get(), O_CREAT | O_EXCL)), EINVAL);
  EXPECT_EQ(errno_of(b.adapter.open_xrc_domain(-1, O_CREAT)), EBADF);
}

class RawPackets : public Simulation {
 protected:
  static constexpr Mac all_bits{0xff, 0xff, 0xff, 0xff, 0xff, 0xff};

  /// Its receives have the id `name`.
  Flow listen(std::uint64_t name, FlowRule rule) {
    const QueuePair qp = b.ready_qp({.type = QpType::raw_packet}, ethernet);
    for (int i = 0; i < 8; ++i) must(qp.post_receive({name, b.at(0, 100)}));
    rule.port = ethernet;
    return must(qp.steer(rule));
  }

  /// Who gets an IPv4 UDP frame.
  Ids send(const Mac& destination, std::uint16_t udp_port = 0) {
    frame = pattern(60);
    std::ranges::copy(destination, frame.begin());
    frame.replace(12, 3, {0x08, 0x00, 0x45});
    // It is no fragment.
    frame[20] = frame[21] = 0;
    frame[23] = 17;
    frame.replace(36, 2, {static_cast<char>(udp_port >> 8), static_cast<char>(udp_port)});
    a.write(0, frame);
    must(sender.post_send({.segments = a.at(0, 60)}));
    EXPECT_EQ(a.next().status, Status::success);
    Ids names = b.ids();
    std::ranges::sort(names);
    return names;
  }

  const QueuePair sender = a.ready_qp({.type = QpType::raw_packet}, ethernet);
  const Mac mac = b.port(ethernet).mac();
  std::string frame;
};

TEST_F(RawPackets, AFrameReachesTheQpWhoseRuleMatchesForAsLongAsTheRuleLives) {
  Flow flow = listen(1, {.value = {.destination_mac = mac}, .mask = {.destination_mac = all_bits}});
  EXPECT_EQ(send(mac), Ids{1});
  EXPECT_EQ(b.read(0, 60), frame);
  EXPECT_EQ(send({2, 0, 0, 0, 0, 9}), Ids{});
  flow = {};
  EXPECT_EQ(send(mac), Ids{});
  EXPECT_EQ(b.adapter.usage().qps, 0U);
}

TEST_F(RawPackets, TheLowestPriorityWinsDefaultsTakeTheRestAndSniffersSeeAll) {
  const FlowFields whole_port{.destination_port = 0xffff};
  const FlowFields high_byte{.destination_port = 0xff00};
  const std::array flows{
      listen(1, {.priority = 1, .value = {.destination_port = 0x1234}, .mask = whole_port}),
      listen(2, {.priority = 2, .value = {.destination_port = 0x1200}, .mask = high_byte}),
      listen(3, {.kind = FlowKind::all_default}), listen(4, {.kind = FlowKind::multicast_default}),
      listen(5, {.kind = FlowKind::sniffer})};
  EXPECT_EQ(send(mac, 0x1234), (Ids{1, 5}));
  EXPECT_EQ(send(mac, 0x1299), (Ids{2, 5}));
  EXPECT_EQ(send(mac, 0x9999), (Ids{3, 5}));
  EXPECT_EQ(send(all_bits, 0x9999), (Ids{4, 5}));
}

TEST_F(RawPackets, TheyAreForEthernetPortsOnly) {
  EXPECT_TRUE(refusal(a.qp(QpType::raw_packet).make_ready({})).is<reasons::WrongLinkLayer>());
  EXPECT_TRUE(refusal(sender.steer({.port = infiniband})).is<reasons::WrongLinkLayer>());
  EXPECT_EQ(errno_of(a.qp().steer({.port = ethernet})), EINVAL);
}

using Datagrams = Simulation;

TEST_F(Datagrams, ANetworkInterfacesQpIsRegisteredOnInitAndRemovedOnResetAndDestroy) {
  QueuePair qp = must(a.try_qp({.type = QpType::ud, .network_interface = true}));
  const std::vector registered{qp.number()};
  const QpChange init{.state = QpState::init, .pkey_index = 0, .port = infiniband, .qkey = Qkey{}};
  EXPECT_TRUE(a.port().steered_qps().empty());
  must(qp.modify(init));
  EXPECT_EQ(a.port().steered_qps(), registered);
  must(qp.modify({.port = ethernet}));
  EXPECT_TRUE(a.port().steered_qps().empty());
  EXPECT_EQ(a.port(ethernet).steered_qps(), registered);
  must(qp.modify({.state = QpState::reset}));
  EXPECT_TRUE(a.port(ethernet).steered_qps().empty());
  must(qp.modify(init));
  qp = {};
  EXPECT_TRUE(a.port().steered_qps().empty());
}

TEST_F(Datagrams, TheIpPacketsForANetworkInterfacesQpGoToTheRuleThatMatches) {
  const QueuePair sender = a.ready_qp({.type = QpType::ud});
  const QueuePair interface = b.ready_qp({.type = QpType::ud, .network_interface = true});
  const QueuePair ordinary = b.ready_qp({.type = QpType::ud});
  const QueuePair taker = b.ready_qp({.type = QpType::ud});
  Flow rule = must(taker.steer({.port = infiniband,
                                .value = {.destination_port = 7},
                                .mask = {.destination_port = 0xffff}}));
  b.receive(interface, 10, 4);
  b.receive(ordinary, 20, 4);
  b.receive(taker, 30, 4);
  const auto id_for = [&](const QueuePair& addressee, char udp_port) {
    std::string packet(64, '\0');
    packet[0] = 0x08;
    packet[4] = 0x45;
    packet[4 + 9] = 17;
    packet[4 + 20 + 3] = udp_port;
    a.write(0, packet);
    must(sender.post_send({.segments = a.at(0, 64), .to = to(addressee)}));
    const std::uint64_t id = b.next().id;
    EXPECT_EQ(b.read(id * 256 + grh_bytes, 64), packet);
    return id;
  };
  EXPECT_EQ(id_for(interface, 7), 30U);
  EXPECT_EQ(id_for(interface, 8), 10U);
  EXPECT_EQ(id_for(ordinary, 7), 20U);
  rule = {};
  EXPECT_EQ(id_for(interface, 7), 11U);
}

TEST_F(Datagrams, TheSteeringRangeRunsOutByItself) {
  const QpOptions options{.type = QpType::ud, .capacity = {}, .network_interface = true};
  std::vector<QueuePair> qps;
  while (qps.size() < 512) qps.push_back(must(a.try_qp(options)));
  EXPECT_EQ(errno_of(a.try_qp(options)), ENOMEM);
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::ud})), 0);
}

TEST_F(Datagrams, ALargeSendBecomesManyDatagramsWithItsHeaderAndOneCompletion) {
  const Pair qps{a.ready_qp({.type = QpType::ud, .large_send = true}),
                 b.ready_qp({.type = QpType::ud})};
  const std::string data = pattern(10'000);
  const std::string header = pattern(100, 2);
  a.write(0, data);
  b.receive(qps.b, 1, 5, 4200);
  must(qps.a.post_send({.opcode = Opcode::large_send,
                        .segments = {a.memory.segment(0, 4000), a.memory.segment(4000, 6000)},
                        .to = to(qps.b),
                        .large_send = {bytes_of_text(header), 3000}}));
  EXPECT_EQ(a.next().opcode, Opcode::large_send);
  EXPECT_EQ(a.ids(), Ids{});
  const std::vector<Completion> received = b.completions();
  ASSERT_EQ(received.size(), 4U);
  for (std::size_t i = 0; i < received.size(); ++i) {
    EXPECT_TRUE(b.read((i + 1) * 4200 + grh_bytes, received[i].length - grh_bytes) ==
                header + data.substr(i * 3000, 3000));
  }
}

TEST_F(Datagrams, ALargeSendsPiecesMustFitTheMtuTheEntryAndThePsnCircle) {
  const QueuePair qp = a.ready_qp({.type = QpType::ud, .large_send = true});
  const auto post = [&](std::size_t header, std::uint16_t segment_size, std::uint32_t length) {
    return qp.post_send({.opcode = Opcode::large_send,
                         .segments = a.at(0, length),
                         .to = to(qp),
                         .large_send = {Bytes(header), segment_size}});
  };
  EXPECT_EQ(errno_of(post(0x10004, 100, 100)), EINVAL);
  for (const auto& [segment_size, length] : {std::pair{4093, 5000}, {0, 5000}, {1, 1 << 23}}) {
    must(post(4, static_cast<std::uint16_t>(segment_size), length));
    EXPECT_EQ(a.next().status, Status::local_length_error);
    must(qp.modify({.state = QpState::rts}));
  }
}

TEST_F(Datagrams, AWrongQkeyOrPkeyAndAMissingReceiveDropInSilenceButSayWhy) {
  const Pair qps = pair(QpType::ud, {.qkey = test_qkey});
  const auto drop = [&](Qkey qkey) {
    must(qps.a.post_send({.to = {a_to_b(), qps.b.number(), qkey}}));
    EXPECT_EQ(a.next().status, Status::success);
    EXPECT_EQ(b.ids(), Ids{});
    EXPECT_EQ(describe(qps.a.diagnose().last_drop), describe(qps.b.diagnose().last_refusal));
    return qps.a.diagnose().last_drop;
  };
  EXPECT_TRUE(drop(test_qkey).is<reasons::NoReceive>());
  b.receive(qps.b);
  EXPECT_EQ(as<reasons::QkeyMismatch>(drop(Qkey{5})).expected, test_qkey);
  must(a.port().set_pkey(0, Pkey{0x7fff}));
  must(b.port().set_pkey(0, Pkey{0x7fff}));
  EXPECT_TRUE(drop(test_qkey).is<reasons::PkeyMismatch>()) << "two limited members";
  EXPECT_EQ(b.port().counters()["rq_num_udsdprd"], 1U);
  EXPECT_EQ(b.port().counters()["port_rcv_constraint_errors"], 1U);
}

class Multicast : public Simulation {
 protected:
  static constexpr Gid group{{0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};

  /// Its receives have the id `name`.
  static QueuePair member(const Node& node, std::uint64_t name, bool block_own = false) {
    QueuePair qp = node.ready_qp({.type = QpType::ud, .block_own_multicast = block_own});
    must(qp.attach(group));
    for (int i = 0; i < 4; ++i) must(qp.post_receive({name, node.at(0, 100)}));
    return qp;
  }

  static void send(const QueuePair& from) {
    const Address address{from.query().path.address.port, first_multicast_lid, 0, 0, 0, {{group}}};
    must(from.post_send({.to = {address, multicast_qpn}, .signaled = false}));
  }
};

TEST_F(Multicast, EachMemberGetsOneCopyUntilItDetaches) {
  const std::array members{member(a, 1), member(b, 2), member(b, 3)};
  must(members[1].attach(group));
  send(members[0]);
  EXPECT_EQ(a.ids(), Ids{1});
  EXPECT_EQ(b.ids(), (Ids{2, 3}));
  must(members[1].detach(group));
  EXPECT_EQ(errno_of(members[1].detach(group)), EINVAL);
  send(members[0]);
  const Completion copy = b.next();
  EXPECT_EQ(copy.id, 3U);
  EXPECT_EQ(must(members[2].sender_of(copy, b.memory.bytes())).address.global->destination,
            a.port().gids()[0].gid);
}

TEST_F(Multicast, AQpCanBlockItsOwnAndStillGetsTheOthers) {
  const std::array members{member(a, 1, true), member(a, 2)};
  send(members[0]);
  EXPECT_EQ(a.ids(), Ids{2});
  send(members[1]);
  EXPECT_EQ(a.ids(), (Ids{1, 2}));
}

TEST_F(Multicast, AQpsGroupsFollowItWhenItsPortIsSetAndEndWithIt) {
  const QueuePair on_infiniband = a.ready_qp({.type = QpType::ud});
  const QueuePair on_ethernet = a.ready_qp({.type = QpType::ud}, ethernet);
  QueuePair qp = b.qp(QpType::ud);
  must(qp.attach(group));
  for (const PortNumber port : {ethernet, infiniband}) {
    must(qp.modify({.state = QpState::reset}));
    must(qp.make_ready({.address = {.port = port}, .qkey = test_qkey}));
    b.receive(qp, 1, 2);
    send(on_infiniband);
    send(on_ethernet);
    EXPECT_EQ(b.next().sender.qp, (port == ethernet ? on_ethernet : on_infiniband).number());
    EXPECT_EQ(b.ids(), Ids{});
  }
  EXPECT_EQ(b.adapter.usage().multicast_groups, 1U);
  qp = {};
  EXPECT_EQ(b.adapter.usage().multicast_groups, 0U);
}

TEST_F(Multicast, OnlyUdQpsJoinOnlyMulticastAddressesAndOnlyUpToTheLimit) {
  std::vector<QueuePair> members{member(a, 0)};
  EXPECT_EQ(errno_of(a.qp().attach(group)), EINVAL);
  EXPECT_EQ(errno_of(members[0].attach(a.port().gids()[0].gid)), EINVAL);
  EXPECT_EQ(errno_of(members[0].attach(group, Lid{5})), EINVAL);
  while (members.size() < a.adapter.limits().multicast_members) members.push_back(member(a, 0));
  EXPECT_EQ(errno_of(a.qp(QpType::ud).attach(group)), ENOMEM);
  send(members[0]);
  EXPECT_EQ(a.ids().size(), members.size());
}

/// Row 0 has the port's own MAC and no VLAN; each later row has a MAC and the VLAN of its index.
class RoceTables : public Simulation {
 protected:
  using Macs = std::map<Mac, std::uint32_t>;
  using Vlans = std::map<std::uint16_t, std::uint32_t>;

  static Mac mac(std::uint8_t row) { return {2, 0, 0, 0, 0, row}; }

  RoceTables() {
    std::vector<GidEntry> gids(128, port.gids()[0]);
    for (std::uint8_t row = 1; row < 128; ++row) {
      gids[row].vlan = row;
      gids[row].mac = mac(row);
    }
    must(port.set_gids(gids));
  }

  [[nodiscard]] QueuePair qp_on(std::uint8_t row) const {
    QueuePair qp = must(a.try_qp({.capacity = {}}));
    must(qp.make_ready({.address = a_to_b(ethernet, row)}));
    return qp;
  }

  const Port port = a.port(ethernet);
};

using AQpOnAnSrq = Simulation;

TEST_F(AQpOnAnSrq, MayNotAskForReceives) {
  const SharedReceiveQueue srq = must(a.domain.create_srq({}));
  EXPECT_EQ(errno_of(a.try_qp({.srq = srq, .capacity = {4, 4, 1, 1}})), EINVAL);
  EXPECT_EQ(errno_of(a.try_qp({.srq = srq, .capacity = {4, 0, 1, 1}})), 0);
  EXPECT_EQ(must(a.try_qp({.srq = srq})).capacity().receive_requests, 0U);
}

using GidRows = Simulation;

TEST_F(GidRows, OneThatAQpHoldsIsNotReusedAndTheQpStopsWithItsAddress) {
  const Port port = a.port(ethernet);
  std::vector<GidEntry> gids = port.gids();
  std::erase_if(gids, [](const GidEntry& row) { return row.gid.empty(); });
  const auto flap = [&] {
    must(port.set_gids(std::span(gids).subspan(1)));
    must(port.set_gids(gids));
    const std::vector<GidEntry> table = port.gids();
    return static_cast<std::size_t>(std::ranges::find(table, gids[0]) - table.begin());
  };
  EXPECT_EQ(flap(), 0U);

  const Pair qps{a.qp(), b.qp()};
  must(qps.a.make_ready({.address = a_to_b(ethernet, 0), .destination = qps.b.number()}));
  must(qps.b.make_ready(
      {.address = must(b.port(ethernet).address_of(port, 0)), .destination = qps.a.number()}));
  must(qps.a.post_send({.opcode = Opcode::write}));
  EXPECT_EQ(a.next().status, Status::success);
  EXPECT_EQ(flap(), gids.size());
  must(qps.a.post_send({.opcode = Opcode::write}));
  EXPECT_EQ(a.next().status, Status::retries_exceeded);

  must(qps.a.modify({.state = QpState::reset}));
  EXPECT_EQ(flap(), 0U);
}

TEST_F(RoceTables, EachPathHoldsItsMacAndVlanUntilResetOrDestroy) {
  std::array qps{qp_on(0), qp_on(5), qp_on(5)};
  const QueuePair ud = a.ready_qp({.type = QpType::ud}, ethernet);
  EXPECT_EQ(port.mac_references(), (Macs{{port.mac(), 2}, {mac(5), 2}}));
  EXPECT_EQ(port.vlan_references(), (Vlans{{5, 2}}));
  must(qps[1].modify({.state = QpState::error}));
  EXPECT_EQ(port.vlan_references(), (Vlans{{5, 2}}));
  must(qps[1].modify({.state = QpState::reset}));
  EXPECT_EQ(port.vlan_references(), (Vlans{{5, 1}}));
  qps = {};
  EXPECT_EQ(port.mac_references(), (Macs{{port.mac(), 1}}));
  EXPECT_EQ(port.vlan_references(), Vlans{});
}

TEST_F(RoceTables, AModifyCommitsItsCandidatesOnSuccessAndReleasesThemAtAnyFailure) {
  const QueuePair qp = qp_on(5);
  must(qp.modify({.state = QpState::sqd}));
  const QpAttributes before = qp.query();
  const auto expect_unchanged = [&] {
    EXPECT_EQ(port.mac_references(), (Macs{{mac(5), 1}}));
    EXPECT_EQ(port.vlan_references(), (Vlans{{5, 1}}));
    EXPECT_EQ(qp.query(), before);
  };
  const QpChange change{.address = a_to_b(ethernet, 6), .timeout = 3};
  for (const std::uint32_t step : {1, 2}) {
    a.adapter.fail_allocation(step);
    EXPECT_EQ(errno_of(qp.modify(change)), ENOMEM);
    expect_unchanged();
  }
  EXPECT_EQ(errno_of(qp.modify({.address = change.address, .responder_depth = 99})), EINVAL);
  expect_unchanged();

  a.adapter.fail_allocation(3);
  must(qp.modify(change));
  EXPECT_EQ(port.mac_references(), (Macs{{mac(6), 1}}));
  EXPECT_EQ(port.vlan_references(), (Vlans{{6, 1}}));
  must(qp.modify({.address = a_to_b()}));
  EXPECT_EQ(port.mac_references(), Macs{});
}

TEST_F(RoceTables, AFullVlanTableIsEnomemAndTheMacGoesBack) {
  std::vector<QueuePair> qps;
  for (std::uint8_t row = 1; row <= 126; ++row) qps.push_back(qp_on(row));
  const Result<> readied = a.qp().make_ready({.address = a_to_b(ethernet, 127)});
  EXPECT_EQ(as<reasons::Exhausted>(refusal(readied)).what, ObjectKind::vlan_entry);
  EXPECT_EQ(port.mac_references().size(), 126U);
}

using Counters = Simulation;

TEST_F(Counters, EachQpCountsIntoItsOwnPortAndTheCountsOutliveIt) {
  {
    const Pair qps = pair();
    must(qps.a.post_send({0, Opcode::write, a.at(0, 3000), b.memory.remote()}));
    must(qps.a.modify({.state = QpState::reset}));
  }
  // Three packets of LRH, BTH and ICRC with one RETH, and one acknowledgement, in words.
  auto sender = a.port().counters();
  auto receiver = b.port().counters();
  EXPECT_EQ(sender["port_xmit_packets"], 3U);
  EXPECT_EQ(sender["port_xmit_data"], (3 * 24 + 16 + 3000) / 4U);
  EXPECT_EQ(receiver["port_rcv_data"], sender["port_xmit_data"]);
  EXPECT_EQ(receiver["port_xmit_packets"], 1U);
  EXPECT_EQ(sender["port_rcv_data"], (24 + 4) / 4U);
  EXPECT_EQ(a.port(ethernet).counters()["port_xmit_packets"], 0U);
}

TEST_F(Counters, ErrorsAreCountedAtBothEnds) {
  const Pair qps = pair(QpType::rc, {.address = {.port = ethernet}, .rnr_retry_count = 2});
  must(qps.a.post_send({}));
  must(qps.a.post_send({}));
  EXPECT_EQ(as<reasons::RnrRetriesExceeded>(a.next().reason).retries, 2);
  auto sender = a.port(ethernet).counters();
  EXPECT_EQ(sender["sq_num_rnr"], 3U);
  EXPECT_EQ(sender["sq_num_rree"], 1U);
  EXPECT_EQ(sender["sq_num_wrfe"], 1U);
  EXPECT_EQ(b.port(ethernet).counters()["rq_num_rnr"], 3U);
  EXPECT_EQ(a.port().counters()["sq_num_rnr"], 0U);
}

}  // namespace
}  // namespace softhca::testbed::qp_features_test
