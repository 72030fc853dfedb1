// The InfiniHost's privileged queues, and the access layer's view of a queried QP.
#include <arpa/inet.h>

#include "simulation/testbed.hpp"
#include "softhca/access_layer.hpp"

namespace softhca::testbed::mthca_test {
namespace {

using access_layer::Rate;

/// `a` is an InfiniHost, and `b` the model that is given.
class InfiniHost : public Simulation {
 protected:
  explicit InfiniHost(const char* other = "mthca")
      : Simulation(
            {.adapters = {{"mthca"}, {other, {LinkLayer::infiniband, LinkLayer::infiniband}}}}) {}

  static constexpr ReadyOptions ready{.initiator_depth = 4, .responder_depth = 4};
};

class InfiniHostWith : public InfiniHost, public testing::WithParamInterface<const char*> {
 protected:
  InfiniHostWith() : InfiniHost(GetParam()) {}
};

INSTANTIATE_TEST_SUITE_P(, InfiniHostWith, testing::Values("mthca", "mlx4"),
                         [](const auto& test) { return test.param; });

TEST_P(InfiniHostWith, EveryOperationOfRcMovesItsBytesLapAfterLap) {
  const Pair qps{must(a.try_qp({.capacity = {2, 2, 2, 1}})), b.qp()};
  connect(qps, ready);
  const auto execute = [&](SendRequest request) {
    request.id = raw(request.opcode) + 100;
    must(qps.a.post_send(request));
    const Completion done = a.next();
    EXPECT_EQ(std::tuple(done.status, done.id, done.opcode),
              std::tuple(Status::success, request.id, request.opcode));
  };
  const std::string text = pattern(3000);
  a.write(0, text);
  execute({.opcode = Opcode::write,
           .segments = {a.memory.segment(0, 1), a.memory.segment(1, 2999)},
           .remote = b.memory.remote(8192)});
  execute({.opcode = Opcode::read, .segments = a.at(8192, 3000), .remote = b.memory.remote(8192)});
  EXPECT_EQ(a.read(8192, 3000), text);

  execute({.opcode = Opcode::fetch_and_add,
           .segments = a.at(0, 8),
           .remote = b.memory.remote(0),
           .swap_or_add = 5});
  execute({.opcode = Opcode::compare_and_swap,
           .segments = a.at(0, 8),
           .remote = b.memory.remote(0),
           .compare = 5,
           .swap_or_add = 9});
  EXPECT_EQ(load<std::uint64_t>(a.memory.bytes().data()), 5U);
  EXPECT_EQ(load<std::uint64_t>(b.memory.bytes().data()), 9U);

  for (const Opcode opcode :
       {Opcode::send_with_immediate, Opcode::write_with_immediate, Opcode::send}) {
    a.receive(qps.a, 3);
    must(qps.b.post_send({.opcode = opcode,
                          .segments = b.at(8192, 200),
                          .remote = a.memory.remote(768),
                          .immediate = 0x01020304}));
    const Completion got = a.next();
    EXPECT_EQ(std::tuple(got.id, got.opcode, got.length), std::tuple(3U, opcode, 200U));
    EXPECT_EQ(got.immediate, opcode == Opcode::send ? std::nullopt : std::optional(0x01020304U));
    EXPECT_EQ(a.read(768, 200), text.substr(0, 200));
    a.write(768, std::string(200, '\0'));
  }
}

TEST_P(InfiniHostWith, DatagramsOfUdAndOfBothSpecialQpsReachTheOtherEndAndComeBack) {
  for (const QpType type : {QpType::ud, QpType::gsi, QpType::smi}) {
    const QpOptions options{.type = type, .port = 2};
    const Pair qps{a.ready_qp(options, 2), b.ready_qp(options, 2)};
    const std::string text = pattern(200, raw(type));
    a.write(0, text);
    a.receive(qps.a);
    b.receive(qps.b);
    must(qps.a.post_send({.opcode = Opcode::send_with_immediate,
                          .segments = a.at(0, 200),
                          .to = {a_to_b(2, 0), qps.b.number(), test_qkey},
                          .immediate = 7,
                          .signaled = false}));
    const Completion question = b.next();
    EXPECT_EQ(question.immediate, 7U);
    const Destination back = must(qps.b.sender_of(question, b.memory.bytes().subspan(256)));
    must(qps.b.post_send({.segments = b.at(256 + grh_bytes, 200), .to = back, .signaled = false}));
    const Completion answer = a.next();
    EXPECT_EQ(std::tuple(answer.sender.qp, answer.sender.lid, answer.sender.global),
              std::tuple(qps.b.number(), b.port(2).lid(), true));
    EXPECT_EQ(a.read(256 + grh_bytes, answer.length - grh_bytes), text);
  }
}

TEST_F(InfiniHost, AMulticastReachesEachOfAGroupsAtMost56Members) {
  const Gid group{{0xff, 0x12, 1}};
  std::vector<QueuePair> members;
  for (std::uint64_t id = 1; id <= 56; ++id) {
    members.push_back(b.ready_qp({.type = QpType::ud}));
    must(members.back().attach(group));
    b.receive(members.back(), id);
  }
  EXPECT_EQ(errno_of(b.qp(QpType::ud).attach(group)), ENOMEM);
  a.write(0, "to all");
  const Address way{.port = 1, .lid = first_multicast_lid, .global = GlobalRoute{group}};
  must(a.ready_qp({.type = QpType::ud})
           .post_send({.segments = a.at(0, 6), .to = {way, multicast_qpn, test_qkey}}));
  EXPECT_EQ(b.statuses(), Statuses(56, Status::success));
  EXPECT_EQ(b.read(56 * 256 + grh_bytes, 6), "to all");
}

TEST_F(InfiniHost, ASignaledRequestFreesThePlacesOfThoseBeforeIt) {
  const Pair qps{must(a.try_qp({.type = QpType::uc, .capacity = {3, 0, 1, 0}})), b.qp(QpType::uc)};
  connect(qps);
  for (std::uint64_t id = 1; id <= 8; ++id) {
    must(qps.a.post_send({.id = id, .opcode = Opcode::write, .signaled = id % 4 == 0}));
    if (id % 4 != 0) continue;
    EXPECT_EQ(errno_of(qps.a.post_send({})), ENOMEM);
    EXPECT_EQ(a.ids(), Ids{id});
  }
}

TEST_F(InfiniHost, WhatItLacksIsRefusedAndChangesNothing) {
  const Usage before = a.adapter.usage();
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::xrc_initiator})), EOPNOTSUPP);
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::ud, .large_send = true})), EOPNOTSUPP);
  EXPECT_EQ(errno_of(a.try_qp({.capacity = {1, 1, 28, 1}})), EINVAL);
  EXPECT_EQ(errno_of(a.adapter.create_cq({.timestamps = true})), EOPNOTSUPP);
  EXPECT_EQ(errno_of(a.domain.create_window(WindowType::one)), EOPNOTSUPP);
  EXPECT_EQ(a.adapter.usage(), before);
  const Pair qps = pair(QpType::rc, ready);
  EXPECT_EQ(errno_of(qps.a.post_send({.opcode = Opcode::send_with_invalidate})), EINVAL);
  EXPECT_EQ(a.ids(), Ids{});
}

TEST_F(InfiniHost, AMalformedEntryFailsItsQpAndTheRestAreFlushed) {
  const Pair qps = pair(QpType::rc, ready);
  must(qps.a.modify({.state = QpState::sqd}));
  fabric.run_until_idle();
  a.receive(qps.a);
  for (const std::uint64_t id : {2, 3}) must(qps.a.post_send({.id = id}));
  // The entry before it says how long it is.
  view_of(record_of(qps.a).send_ring).entry(-1)[7] = std::byte{0x3f};
  must(qps.a.modify({.state = QpState::rts}));
  EXPECT_EQ(a.statuses(),
            (Statuses{Status::local_qp_operation_error, Status::flushed, Status::flushed}));
}

TEST_F(InfiniHost, ResizingKeepsUnreadCompletionsInOrderAcrossTheWrap) {
  const CompletionQueue cq = must(a.adapter.create_cq({.entries = 3}));
  const Pair qps{must(a.try_qp({.send_cq = cq})), b.qp()};
  connect(qps, ready);
  std::uint64_t posted = 0;
  std::uint64_t read = 0;
  for (const std::uint32_t entries : {15, 3, 7, 3}) {
    while (posted != read + 3) must(qps.a.post_send({.id = ++posted, .opcode = Opcode::write}));
    EXPECT_EQ(errno_of(cq.resize(1)), EINVAL);
    must(cq.resize(entries));
    EXPECT_EQ(cq.capacity(), entries);
    for (int i = 0; i < 2; ++i) EXPECT_EQ(cq.poll().value().id, ++read);
  }
}

TEST_F(InfiniHost, ACqInWhichEveryEntryLooksWrittenIsWalkedOnlyOnce) {
  const CompletionQueue cq = must(a.adapter.create_cq({.entries = 3}));
  const Pair qps{must(a.try_qp({.send_cq = cq})), b.qp()};
  connect(qps, ready);
  const adapter::Ring& ring = cq.state().get().record().ring;
  std::memset(view_of(ring).entries, 0, std::size_t{ring.count} << ring.log_stride);
  EXPECT_EQ(errno_of(qps.a.modify({.state = QpState::reset})), 0);
  EXPECT_EQ(errno_of(cq.resize(15)), 0);
}

TEST_F(InfiniHost, ResetRemovesAQpsCompletionsAndGivesItsSrqEntriesBack) {
  const SharedReceiveQueue srq = must(b.domain.create_srq({.requests = 3}));
  const Pair gone{a.qp(), must(b.try_qp({.srq = srq}))};
  const Pair kept{a.qp(), must(b.try_qp({.srq = srq}))};
  connect(gone, ready);
  connect(kept, ready);
  for (std::uint64_t id = 1; id <= 3; ++id) must(srq.post_receive({id}));
  EXPECT_EQ(errno_of(srq.post_receive({})), ENOMEM);
  for (const Pair* qps : {&gone, &kept, &gone}) must(qps->a.post_send({}));
  must(gone.b.modify({.state = QpState::reset}));
  for (std::uint64_t id = 4; id <= 5; ++id) {
    must(srq.post_receive({id}));
    must(kept.a.post_send({}));
  }
  EXPECT_EQ(b.ids(), (Ids{2, 4, 5}));
}

using AccessLayer = InfiniHost;

TEST_F(AccessLayer, NumbersKeysPsnsAndLidsAreInNetworkOrderAndUpToDate) {
  ReadyOptions options = ready;
  options.send_psn = Psn(0x010203);
  options.receive_psn = Psn(0x040506);
  const Pair qps = pair(QpType::rc, options);
  must(qps.a.post_send({.opcode = Opcode::write}));
  const access_layer::QpView view = must(access_layer::query(qps.a));
  EXPECT_EQ(view.state, QpState::rts);
  EXPECT_EQ(view.number.stored, htonl(raw(qps.a.number())));
  EXPECT_EQ(view.destination.stored, htonl(raw(qps.b.number())));
  EXPECT_EQ(view.send_psn.stored, htonl(0x010204));
  EXPECT_EQ(view.receive_psn.stored, htonl(0x040506));
  EXPECT_EQ(view.primary.lid.stored, htons(raw(b.port().lid())));
  EXPECT_EQ(view.access, remote_access);
  EXPECT_EQ(view.alternate, access_layer::PathView{});

  const QueuePair datagrams = a.qp(QpType::ud);
  must(datagrams.make_ready({.qkey = Qkey{0x01020304}}));
  EXPECT_EQ(must(access_layer::query(datagrams)).qkey.stored, htonl(0x01020304));
}

TEST_F(AccessLayer, EachPathHasItsOwnTimeoutRateAndGrhBesideTheMtuAndRetryCounts) {
  ReadyOptions options = ready;
  options.timeout = 12;
  options.retry_count = 3;
  options.rnr_retry_count = 5;
  const Pair qps = pair(QpType::rc, options);
  Address second = a_to_b(2, 0);
  second.service_level = 6;
  second.static_rate = raw(Rate::gbps_5);
  second.global->traffic_class = 0xab;
  second.global->flow_label = 0x12345;
  second.global->hop_limit = 9;
  must(qps.a.modify({.alternate_path = Path{second, 0, 20}, .migration = MigrationState::rearm}));

  const access_layer::QpView view = must(access_layer::query(qps.a));
  access_layer::PathView expected{.port = 1,
                                  .lid = {htons(raw(b.port().lid()))},
                                  .rate = Rate::gbps_20,
                                  .mtu = Mtu::bytes_1024,
                                  .timeout = 12,
                                  .retry_count = 3,
                                  .rnr_retry_count = 5};
  EXPECT_EQ(view.primary, expected);
  expected.port = 2;
  expected.lid = {htons(raw(b.port(2).lid()))};
  expected.service_level = 6;
  expected.rate = Rate::gbps_5;
  expected.grh = {{htonl(0x0ab12345)}, 9, a.port(2).gids()[0].gid, b.port(2).gids()[0].gid};
  expected.timeout = 20;
  EXPECT_EQ(view.alternate, expected);
  EXPECT_EQ(view.migration, MigrationState::rearm);
}

TEST(AccessLayerRates, AreThoseOfAPathRecordAndZeroForAnyOther) {
  const Testbed bed({.adapters = {{"mthca"}, {"mlx4"}}});
  const auto rate_on = [](const Node& node, std::uint8_t asked) {
    const QueuePair qp = node.qp(QpType::uc);
    must(qp.make_ready({.address = {.port = 1, .static_rate = asked}}));
    return must(access_layer::query(qp)).primary.rate;
  };
  constexpr std::uint8_t gbps_14 = 11;
  for (const Rate rate : {Rate::gbps_2_5, Rate::gbps_5, Rate::gbps_10, Rate::gbps_20}) {
    EXPECT_EQ(rate_on(bed.a, raw(rate)), rate);
  }
  EXPECT_EQ(rate_on(bed.a, raw(Rate::gbps_120)), Rate::gbps_20);
  EXPECT_EQ(rate_on(bed.a, gbps_14), Rate::gbps_10);
  EXPECT_EQ(rate_on(bed.b, raw(Rate::gbps_40)), Rate::gbps_40);
  EXPECT_EQ(rate_on(bed.b, gbps_14), Rate::unknown);
}

TEST_F(AccessLayer, InResetItHoldsWhatCreationFixed) {
  const CompletionQueue receives = must(a.adapter.create_cq());
  const SharedReceiveQueue srq = must(a.domain.create_srq());
  const QueuePair qp = must(a.try_qp({.receive_cq = receives, .srq = srq, .signal_all = true}));
  connect({qp, b.qp()}, ready);
  must(qp.modify({.state = QpState::reset}));

  const access_layer::QpView view = must(access_layer::query(qp));
  EXPECT_EQ(&view.domain.state(), &a.domain.state());
  EXPECT_EQ(view.send_cq.number(), a.cq.number());
  EXPECT_EQ(view.receive_cq.number(), receives.number());
  EXPECT_EQ(view.srq.number(), srq.number());
  EXPECT_EQ(std::tuple(view.type, view.state, view.signal_all),
            std::tuple(QpType::rc, QpState::reset, true));
  EXPECT_EQ(view.number.stored, htonl(raw(qp.number())));
  EXPECT_EQ(view.capacity, (QpCapacity{.send_requests = 64, .send_segments = 2}));
  EXPECT_EQ(view.destination.stored, 0U);
  EXPECT_EQ(view.primary, access_layer::PathView{});

  const auto special = must(access_layer::query(must(a.try_qp({.type = QpType::gsi, .port = 2}))));
  EXPECT_EQ(special.primary.port, 2);
  EXPECT_EQ(special.number.stored, htonl(1));
  EXPECT_FALSE(special.srq);
}

TEST(AccessLayerHandles, KeepTheirFabricAlive) {
  const auto view = must(access_layer::query(Testbed().a.qp()));
  EXPECT_FALSE(view.send_cq.poll());
  EXPECT_TRUE(view.domain.allocate(1));
}

}  // namespace
}  // namespace softhca::testbed::mthca_test
