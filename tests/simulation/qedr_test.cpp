// The FastLinQ for privileged consumers: its limits, its chains, its addresses and QP1.
#include "model/catalog.hpp"
#include "simulation/testbed.hpp"
#include "wire/headers.hpp"

namespace softhca::testbed::qedr_test {
namespace {

constexpr PortNumber only_port = 1;
constexpr ReadyOptions on_ethernet{.address = {.port = only_port}};
// The rows that an embedded port starts with.
constexpr std::uint8_t v1_row = 0, v2_ipv6_row = 1, v2_ipv4_row = 3;

using Limit = std::tuple<Quantity, std::uint64_t, std::uint64_t>;

template <class Value>
Limit limit_in(const Result<Value>& result) {
  const auto above = as<reasons::AboveLimit>(refusal(result));
  return {above.what, above.asked, above.limit};
}

class FastLinQ : public Simulation {
 protected:
  explicit FastLinQ(const char* other = "qedr", std::uint32_t packets_per_turn = 0)
      : Simulation({.adapters = {{"qedr"}, {other, {LinkLayer::ethernet}}},
                    .packets_per_turn = packets_per_turn}) {}

  [[nodiscard]] Pair pair_by(std::uint8_t row) const {
    Pair both{a.qp(), b.qp()};
    must(both.a.make_ready({.address = a_to_b(only_port, row), .destination = both.b.number()}));
    must(both.b.make_ready(
        {.address = must(b.port().address_of(a.port(), row)), .destination = both.a.number()}));
    return both;
  }

  /// The bytes that an empty write's one packet takes.
  [[nodiscard]] std::uint64_t packet_size(const Pair& qps) const {
    const auto sent = [&] { return 4 * a.port().counters()["port_xmit_data"]; };
    const std::uint64_t before = sent();
    // Two, since the counter is in words.
    for (int i = 0; i < 2; ++i) must(qps.a.post_send({.opcode = Opcode::write}));
    EXPECT_EQ(a.statuses(), Statuses(2, Status::success));
    return (sent() - before) / 2;
  }

  static void put_on_vlan(const Node& node, std::uint16_t vlan) {
    std::vector<GidEntry> rows = node.port().gids();
    rows.resize(4);
    for (GidEntry& row : rows) row.vlan = vlan;
    must(node.port().set_gids(rows));
  }

  void exchange_everything() {
    const Pair qps = pair(QpType::rc, on_ethernet);
    const std::string text = pattern(5000);
    a.write(0, text);
    b.receive(qps.b, 1, 2, 5000);
    must(qps.a.post_send({1, Opcode::send_with_immediate, a.at(0, 5000), {}, {}, {}, 77}));
    must(qps.a.post_send({2, Opcode::write_with_immediate, a.at(0, 5000), b.memory.remote(20000)}));
    must(qps.a.post_send({3, Opcode::read, a.at(8000, 5000), b.memory.remote(5000)}));
    must(qps.a.post_send({.id = 4,
                          .opcode = Opcode::compare_and_swap,
                          .segments = a.at(16000, 8),
                          .remote = b.memory.remote(),
                          .swap_or_add = 'x'}));
    must(qps.a.post_send({5, Opcode::fetch_and_add, a.at(16000, 8), b.memory.remote()}));
    fabric.run_until_idle();
    EXPECT_EQ(a.statuses(), Statuses(5, Status::success));
    const Completion sent = b.next();
    EXPECT_EQ(sent.immediate, 77U);
    EXPECT_EQ(sent.length, 5000U);
    EXPECT_EQ(b.next().opcode, Opcode::write_with_immediate);
    EXPECT_EQ(b.read(20000, 5000), text);
    EXPECT_EQ(a.read(8000, 5000), text);
    EXPECT_EQ(a.read(16000, 1), "x");

    a.receive(qps.a, 6, 1, 5000);
    must(qps.b.post_send({.segments = b.at(20000, 5000)}));
    EXPECT_EQ(a.next().id, 6U);
    EXPECT_EQ(a.read(30000, 5000), text);
  }
};

struct FastLinQAndConnectX : FastLinQ {
  FastLinQAndConnectX() : FastLinQ("mlx4") {}
};

struct SlowFastLinQ : FastLinQ {
  SlowFastLinQ() : FastLinQ("qedr", 1) {}
};

TEST_F(FastLinQ, IsRoceOnlyWithOnePortAndOnePkey) {
  EXPECT_EQ(a.adapter.name(), "qedr0");
  EXPECT_EQ(a.adapter.port_count(), 1);
  EXPECT_EQ(a.port().link_layer(), LinkLayer::ethernet);
  EXPECT_EQ(a.port().pkeys(), std::vector{default_pkey});
  EXPECT_TRUE(
      refusal(model::complete({"qedr", {LinkLayer::infiniband}})).is<reasons::WrongLinkLayer>());
  EXPECT_EQ(limit_in(a.qp().make_ready({.address = a_to_b(only_port), .pkey_index = 1})),
            Limit(Quantity::pkey_index, 1, 0));
}

TEST_F(FastLinQ, RefusesUdUcRawPacketAndQp0ByName) {
  for (const QpType type : {QpType::ud, QpType::uc, QpType::raw_packet, QpType::smi}) {
    const auto refused = a.try_qp({.type = type, .port = only_port});
    EXPECT_EQ(errno_of(refused), EOPNOTSUPP);
    EXPECT_EQ(as<reasons::Unsupported>(refusal(refused)).value, raw(type));
  }
}

TEST_F(FastLinQ, EveryRefusalSaysWhatWasAskedAndWhatTheLimitIs) {
  const auto ask = [&](QpCapacity capacity) { return a.try_qp({.capacity = capacity}); };
  must(ask({32767, 32767, 4, 4, 256}));
  EXPECT_EQ(limit_in(ask({32768, 1, 1, 1})), Limit(Quantity::send_requests, 32768, 32767));
  EXPECT_EQ(limit_in(ask({1, 32768, 1, 1})), Limit(Quantity::receive_requests, 32768, 32767));
  EXPECT_EQ(limit_in(ask({1, 1, 5, 1})), Limit(Quantity::send_segments, 5, 4));
  EXPECT_EQ(limit_in(ask({1, 1, 1, 5})), Limit(Quantity::receive_segments, 5, 4));
  EXPECT_EQ(limit_in(ask({1, 1, 1, 1, 257})), Limit(Quantity::inline_bytes, 257, 256));
  EXPECT_EQ(limit_in(a.domain.create_srq({.segments = 5})),
            Limit(Quantity::receive_segments, 5, 4));
  const Address way = a_to_b(only_port);
  EXPECT_EQ(limit_in(a.qp().make_ready({.address = way, .initiator_depth = 33})),
            Limit(Quantity::initiator_depth, 33, 32));
  EXPECT_EQ(limit_in(a.qp().make_ready({.address = way, .responder_depth = 33})),
            Limit(Quantity::responder_depth, 33, 32));
  const QueuePair qp = a.qp();
  EXPECT_NE(as<reasons::WrongAttributes>(refusal(qp.modify({.state = QpState::init}))).missing, 0U);
  EXPECT_EQ(qp.query().state, QpState::reset);
  EXPECT_EQ(errno_of(a.cq.resize(4000)), EOPNOTSUPP);
}

TEST_F(FastLinQ, CarriesEveryOperation) { exchange_everything(); }
TEST_F(SlowFastLinQ, CarriesEveryOperationPacketByPacket) { exchange_everything(); }
TEST_F(FastLinQAndConnectX, CarryEveryOperation) { exchange_everything(); }

TEST_F(FastLinQ, RequestsOfEverySizeGoRoundSeparateChainsAndAreFoundAgainForARetry) {
  const CompletionQueue sends = must(a.adapter.create_cq({.entries = 300}));
  const QpOptions options{.capacity = {40, 150, 4, 4}};
  QpOptions own = options;
  own.send_cq = sends;
  const Pair qps{must(a.try_qp(own)), must(b.try_qp(options))};
  connect(qps, on_ethernet);
  const adapter::QpRecord& record = record_of(qps.b);
  EXPECT_EQ(record.send_ring.count, 768U);
  EXPECT_EQ(record.receive_ring.count, 768U);
  EXPECT_FALSE(record.send_ring.entry_range().overlaps(record.receive_ring.entry_range()));
  EXPECT_EQ(sends.capacity(), 384U);

  const auto list = [](const Node& node, std::uint64_t id, std::uint64_t pieces) {
    std::vector<Segment> segments;
    for (std::uint64_t i = 0; i < pieces; ++i) {
      segments.push_back(
          node.memory.segment(id * 12 + i * 12 / pieces, static_cast<std::uint32_t>(12 / pieces)));
    }
    return segments;
  };
  constexpr std::uint64_t total = 1200, batch = 40;
  a.write(0, pattern(total * 12));
  for (std::uint64_t first = 0; first < total; first += batch) {
    // No receive is there yet, so all of them are sent again.
    for (std::uint64_t id = first; id < first + batch; ++id) {
      must(qps.a.post_send({.id = id, .segments = list(a, id, id % 4 + 1)}));
    }
    EXPECT_EQ(errno_of(qps.a.post_send({})), ENOMEM);
    for (std::uint64_t id = first; id < first + batch; ++id) {
      must(qps.b.post_receive({id, list(b, id, id % 3 + 2)}));
    }
    for (std::uint64_t id = first; id < first + batch; ++id) {
      ASSERT_EQ(sends.wait().value().id, id);
      ASSERT_EQ(b.next().id, id);
    }
  }
  EXPECT_EQ(b.read(0, total * 12), pattern(total * 12));
}

TEST_F(FastLinQ, AQueueOutlivesTheSixteenBitsOfItsDoorbell) {
  const Pair qps = pair(QpType::rc, on_ethernet);
  for (std::uint64_t id = 0; id < 0x10010; ++id) {
    must(qps.b.post_receive({id}));
    must(qps.a.post_send({.id = id}));
    if (a.next().id != id || b.next().id != id) FAIL() << id;
  }
}

TEST_F(SlowFastLinQ, ASharedReceiveThatIsHalfFilledSurvivesALapOfItsChain) {
  const SharedReceiveQueue srq = must(b.domain.create_srq({.requests = 2}));
  const Pair slow{a.qp(), must(b.try_qp({.srq = srq}))};
  const Pair fast{a.qp(), must(b.try_qp({.srq = srq}))};
  connect(slow, {.address = {.port = only_port}, .mtu = Mtu::bytes_256});
  connect(fast, on_ethernet);
  const std::string text = pattern(100000);
  a.write(0, text);
  must(srq.post_receive({9999, b.at(0, 100000)}));
  must(slow.a.post_send({.segments = a.at(0, 100000)}));
  for (std::uint64_t id = 0; id < 140; ++id) {
    must(srq.post_receive({id, b.at(200000, 8)}));
    must(fast.a.post_send({.segments = a.at(0, 8)}));
    ASSERT_EQ(a.next().status, Status::success);
    ASSERT_EQ(b.next().id, id);
  }
  EXPECT_EQ(b.next().id, 9999U);
  EXPECT_EQ(b.read(0, 100000), text);
}

TEST_F(FastLinQ, TheSourceGidSelectsRoceV1OrV2OverIpv4OrIpv6) {
  constexpr std::uint64_t common = 14 + 12 + 16 + 4;
  EXPECT_EQ(packet_size(pair_by(v1_row)), common + 40);
  EXPECT_EQ(packet_size(pair_by(v2_ipv6_row)), common + 40 + 8);
  EXPECT_EQ(packet_size(pair_by(v2_ipv4_row)), common + 20 + 8);
}

TEST_F(FastLinQ, TheSourceGidSelectsTheVlanWhichRoceV1CannotLeave) {
  const std::uint64_t untagged = packet_size(pair_by(v1_row));
  put_on_vlan(a, 5);
  put_on_vlan(b, 5);
  EXPECT_EQ(packet_size(pair_by(v1_row)), untagged + 4);
  // No QP holds a row of `b`, so the rows keep their places.
  put_on_vlan(b, 6);
  EXPECT_GT(packet_size(pair_by(v2_ipv4_row)), 0U);
  const Pair tagged = pair_by(v1_row);
  EXPECT_TRUE(a.port().vlan_references().contains(5));
  must(tagged.a.post_send({.opcode = Opcode::write}));
  EXPECT_EQ(a.next().status, Status::retries_exceeded);
}

TEST_F(FastLinQ, AnEmptyGidEntryIsRefused) {
  Address way = a_to_b(only_port);
  way.global->source_gid_index = 100;
  EXPECT_EQ(as<reasons::EmptyGidEntry>(refusal(a.qp().make_ready({.address = way}))).index, 100);
}

TEST_F(FastLinQ, TrafficClassFlowLabelAndHopLimitComeFromTheAddress) {
  Address way = a_to_b(only_port, v2_ipv6_row);
  way.global->traffic_class = 0x68;
  way.global->flow_label = 0x12345;
  way.global->hop_limit = 9;
  const QueuePair connected = a.qp();
  must(connected.make_ready({.address = way}));
  EXPECT_EQ(connected.query().path.address, way);

  const Pair qps{a.ready_qp({.type = QpType::gsi, .port = only_port}),
                 b.ready_qp({.type = QpType::gsi, .port = only_port})};
  b.receive(qps.b);
  must(qps.a.post_send({.to = {way, Qpn{1}}}));
  ASSERT_EQ(b.next().length, grh_bytes);
  const auto arrived =
      wire::parse_grh(load<wire::Grh>(b.memory.bytes().data() + 256), LinkLayer::ethernet);
  way.global->source_gid_index = 0;
  EXPECT_EQ(arrived.value().route, way.global);
}

TEST_F(FastLinQAndConnectX, AskAndAnswerThroughQp1InEveryRoceVersion) {
  const Pair qps{a.ready_qp({.type = QpType::gsi, .port = only_port}),
                 b.ready_qp({.type = QpType::gsi, .port = only_port})};
  for (const std::uint8_t row : {v1_row, v2_ipv6_row, v2_ipv4_row}) {
    b.write(0, pattern(200, row));
    a.receive(qps.a);
    b.receive(qps.b);
    const Destination way{must(b.port().address_of(a.port(), row)), Qpn{1}};
    must(qps.b.post_send({.segments = b.at(0, 200), .to = way, .signaled = false}));
    const Destination back = must(qps.a.sender_of(a.next(), a.memory.bytes().subspan(256)));
    EXPECT_EQ(back.address.global->source_gid_index, row);
    must(qps.a.post_send({.segments = a.at(256 + grh_bytes, 200), .to = back, .signaled = false}));
    EXPECT_EQ(b.next().sender.qp, Qpn{1});
    EXPECT_EQ(b.read(256 + grh_bytes, 200), pattern(200, row));
  }
}

TEST_F(FastLinQ, ThePathMtuIsClampedToWhatTheInterfaceCarries) {
  const auto granted = [&](std::uint32_t interface, Mtu asked) {
    a.port().set_interface_mtu(interface);
    return pair(QpType::rc, {.address = {.port = only_port}, .mtu = asked}).a.query().mtu;
  };
  EXPECT_EQ(granted(1500, Mtu::bytes_4096), Mtu::bytes_1024);
  EXPECT_EQ(a.port().mtu(), Mtu::bytes_1024);
  EXPECT_EQ(granted(1500, Mtu::bytes_512), Mtu::bytes_512);
  EXPECT_EQ(granted(4096 + 95, Mtu::bytes_4096), Mtu::bytes_2048);
  EXPECT_EQ(granted(4096 + 96, Mtu::bytes_4096), Mtu::bytes_4096);
}

TEST_F(FastLinQ, TheTimeoutIsExactEvenBelowAMillisecondAndZeroMeansNone) {
  const auto send_to_nobody = [&](std::uint8_t timeout) {
    QueuePair qp = a.qp();
    must(qp.make_ready({.address = a_to_b(only_port),
                        .destination = Qpn{999},
                        .timeout = timeout,
                        .retry_count = 0}));
    must(qp.post_send({}));
    return qp;
  };
  for (const std::uint8_t timeout : std::array<std::uint8_t, 3>{1, 7, 14}) {
    const Instant start = fabric.now();
    const QueuePair qp = send_to_nobody(timeout);
    EXPECT_EQ(a.next().status, Status::retries_exceeded);
    EXPECT_EQ(fabric.now() - start, 4096ns * (1 << timeout));
  }
  const QueuePair patient = send_to_nobody(0);
  fabric.advance(24h);
  EXPECT_EQ(a.ids(), Ids{});
}

TEST_F(FastLinQ, ReceivesPostedInInitCountOnceTheQpIsInRtr) {
  const Pair qps{a.qp(), b.qp()};
  must(qps.b.modify(
      {.state = QpState::init, .access = Access::none, .pkey_index = 0, .port = only_port}));
  b.receive(qps.b, 7);
  must(qps.a.make_ready({.address = a_to_b(only_port), .destination = qps.b.number()}));
  must(qps.a.post_send({}));
  EXPECT_EQ(b.ids(), Ids{});
  must(qps.b.modify({.state = QpState::rtr,
                     .address = must(b.port().address_of(a.port())),
                     .mtu = Mtu::bytes_1024,
                     .receive_psn = Psn{},
                     .min_rnr_timer = 1,
                     .responder_depth = 1,
                     .destination = qps.a.number()}));
  EXPECT_EQ(b.next().id, 7U);
}

TEST_F(FastLinQ, QueryAlwaysReportsLocalWriteAndTheMigratedState) {
  const Pair qps =
      pair(QpType::rc, {.address = {.port = only_port}, .access = Access::remote_read});
  EXPECT_EQ(qps.a.query().access, Access::remote_read | Access::local_write);
  EXPECT_EQ(qps.a.query().migration, MigrationState::migrated);
  EXPECT_EQ(a.qp().query().access, Access::local_write);
}

TEST_F(FastLinQ, DestroyPassesThroughErrAndLeavesOnlyOtherQpsCompletions) {
  const Pair stays = pair(QpType::rc, on_ethernet);
  const Usage before = b.adapter.usage();
  {
    const Pair goes = pair(QpType::rc, on_ethernet);
    b.receive(goes.b, 1, 5);
    b.receive(stays.b, 11, 2);
    for (const Pair* qps : {&stays, &goes, &stays, &goes}) must(qps->a.post_send({}));
  }
  EXPECT_EQ(b.port().counters()["rq_num_wrfe"], 3U);
  EXPECT_EQ(b.ids(), (Ids{11, 12}));
  EXPECT_EQ(b.events(), Events{});
  EXPECT_EQ(b.adapter.usage().allocated_bytes, before.allocated_bytes);
}

TEST_F(FastLinQ, AQpThatIsResetStartsItsChainsAfresh) {
  const Pair qps{a.qp(), b.qp()};
  for (const unsigned round : {1U, 2U}) {
    connect(qps, on_ethernet);
    a.write(0, pattern(100, round));
    b.receive(qps.b, round, 3);
    must(qps.a.post_send({.id = round, .segments = a.at(0, 100)}));
    EXPECT_EQ(a.ids(), Ids{round});
    EXPECT_EQ(b.ids(), Ids{round});
    EXPECT_EQ(b.read(round * std::size_t{256}, 100), pattern(100, round));
    must(qps.a.post_send({}));
    for (const QueuePair& qp : {qps.a, qps.b}) must(qp.modify({.state = QpState::reset}));
  }
}

TEST_F(FastLinQ, AChainFullOfNoiseOnlyFailsItsQp) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    const Pair qps = pair(QpType::rc, on_ethernet);
    const adapter::Ring& chain = record_of(qps.a).send_ring;
    const std::string noise = pattern(chain.entry_range().size(), seed);
    std::memcpy(pointer_to(chain.entries), noise.data(), noise.size());
    store(pointer_to(chain.record), std::uint32_t{500} << 16);
    ring_doorbell(qps.a);
    fabric.run_until_idle();
    EXPECT_EQ(qps.a.query().state, QpState::error);
  }
  exchange_everything();
}

}  // namespace
}  // namespace softhca::testbed::qedr_test
