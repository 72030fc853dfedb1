// QP0 and QP1: the headers that the driver builds, and what a management agent needs of them.
#include "model/mlx4/formats.hpp"
#include "simulation/testbed.hpp"

namespace softhca::testbed::special_qp_test {
namespace {

namespace mlx4 = model::mlx4;

/// A special QP's send entry, taken apart without the model's codec.
struct Entry {
  mlx4::ControlSegment control;
  std::vector<std::size_t> piece_ends;
  Bytes headers;
  std::vector<std::uint32_t> data_lengths;
  std::uint32_t last_word;

  [[nodiscard]] std::uint32_t field(std::size_t offset, std::size_t size) const {
    std::uint32_t value = 0;
    for (std::size_t i = 0; i < size; ++i) {
      value = value << 8 | std::to_integer<std::uint32_t>(headers.at(offset + i));
    }
    return value;
  }
};

Entry entry_of(const QueuePair& qp, std::uint32_t index) {
  const std::byte* start = view_of(record_of(qp).send_ring).entry(index);
  Entry entry{load<mlx4::ControlSegment>(start)};
  const std::size_t last = (entry.control.fence_and_size & 0x3fU) * 16 - 16;
  for (std::size_t at = 16; at < last;) {
    const std::uint32_t word = load<Be32>(start + at).get();
    if (word >> 31 == 0) {
      entry.data_lengths.push_back(word);
      at += 16;
      continue;
    }
    const std::size_t end = at + 4 + (word & 0xffff);
    entry.headers.insert(entry.headers.end(), start + at + 4, start + end);
    entry.piece_ends.push_back(end);
    at = (end + 15) / 16 * 16;
  }
  entry.last_word = load<Be32>(start + last).get();
  return entry;
}

class SpecialQps : public Simulation {
 protected:
  static QueuePair special(const Node& node, QpType type, PortNumber port = infiniband) {
    return node.ready_qp({.type = type, .port = port});
  }

  /// `a` asks, and `b` answers whoever asked. Returns the answer's way.
  Destination ask_and_answer(const Pair& qps, const Destination& way) {
    a.write(0, "question");
    b.write(0, "answer");
    a.receive(qps.a);
    b.receive(qps.b);
    must(qps.a.post_send({.segments = a.at(0, 8), .to = way, .signaled = false}));
    const Completion question = b.next();
    EXPECT_EQ(b.read(256 + grh_bytes, question.length - grh_bytes), "question");
    const Destination back = must(qps.b.sender_of(question, b.memory.bytes().subspan(256)));
    must(qps.b.post_send({.segments = b.at(0, 6), .to = back, .signaled = false}));
    EXPECT_EQ(a.read(256 + grh_bytes, a.next().length - grh_bytes), "answer");
    return back;
  }
};

TEST_F(SpecialQps, TheDriverPostsTheLrhBthAndDethInlineWithRoomForTheIcrc) {
  const QueuePair qp = special(a, QpType::gsi);
  Destination way{a_to_b(), Qpn{1}, Qkey{0x1234}};
  way.address.service_level = 5;
  must(qp.post_send({.segments = a.at(0, 255), .to = way, .solicited = true}));

  const Entry entry = entry_of(qp, 0);
  ASSERT_EQ(entry.headers.size(), 8U + 12 + 8);
  EXPECT_EQ(entry.field(0, 2), 0x0052U) << "lane 0, level 5, a BTH next";
  EXPECT_EQ(entry.field(2, 2), raw(b.port().lid()));
  EXPECT_EQ(entry.field(4, 2), (28U + 256 + 4) / 4);
  EXPECT_EQ(entry.field(6, 2), raw(a.port().lid()));
  EXPECT_EQ(entry.field(8, 4), 0x6490ffffU) << "UD send, solicited, one byte of padding, P_Key";
  EXPECT_EQ(entry.field(12, 4), 1U);
  EXPECT_EQ(entry.field(20, 4), 0x1234U);
  EXPECT_EQ(entry.field(24, 4), 1U);
  EXPECT_EQ(entry.data_lengths, std::vector{255U});
  EXPECT_EQ(entry.last_word, 0x80000004U);
}

TEST_F(SpecialQps, HeadersWithAGrhAndAnImmediateAreSplitAtTheCacheLine) {
  const Pair qps{special(a, QpType::gsi), special(b, QpType::gsi)};
  b.receive(qps.b);
  must(qps.a.post_send({.opcode = Opcode::send_with_immediate,
                        .segments = a.at(0, 16),
                        .to = {a_to_b(infiniband, 0), Qpn{1}},
                        .immediate = 0xfeedface}));
  const Entry entry = entry_of(qps.a, 0);
  EXPECT_EQ(entry.piece_ends, (std::vector<std::size_t>{64, 96}));
  EXPECT_EQ(entry.field(1, 1), 3U) << "a GRH next";
  EXPECT_EQ(load<Gid>(&entry.headers[8 + 8]), a.port().gids()[0].gid);
  EXPECT_EQ(load<Gid>(&entry.headers[8 + 24]), b.port().gids()[0].gid);
  EXPECT_EQ(entry.field(48, 1), 0x65U);
  EXPECT_EQ(entry.field(68, 4), 0xfeedfaceU);

  const Completion received = b.next();
  EXPECT_EQ(received.immediate, 0xfeedface);
  EXPECT_TRUE(received.sender.global);
  EXPECT_EQ(received.qp, Qpn{1});
  EXPECT_EQ(received.sender.qp, Qpn{1});
}

TEST_F(SpecialQps, OnEthernetTheHeadersFollowTheSourceGid) {
  const QueuePair qp = special(a, QpType::gsi, ethernet);
  std::vector<GidEntry> gids = a.port(ethernet).gids();
  gids.resize(5);
  gids[4] = gids[1];
  gids[4].vlan = 100;
  must(a.port(ethernet).set_gids(gids));
  for (const int row : {0, 1, 3, 4}) {
    must(qp.post_send({.opcode = Opcode::send_with_immediate,
                       .segments = a.at(0, 16),
                       .to = {a_to_b(ethernet, row), Qpn{1}}}));
  }
  EXPECT_EQ(a.statuses(), Statuses(4, Status::success));

  const Entry v1 = entry_of(qp, 0);
  EXPECT_EQ(load<Mac>(v1.headers.data()), b.port(ethernet).mac());
  EXPECT_EQ(load<Mac>(&v1.headers[6]), a.port(ethernet).mac());
  EXPECT_EQ(v1.field(12, 2), 0x8915U);
  EXPECT_EQ(v1.headers.size(), 14U + 40 + 24);
  EXPECT_EQ(entry_of(qp, 1).field(12, 2), 0x86ddU);
  EXPECT_EQ(entry_of(qp, 1).field(14 + 40 + 2, 2), 4791U);
  EXPECT_EQ(entry_of(qp, 2).field(12, 2), 0x0800U);
  EXPECT_EQ(entry_of(qp, 2).field(14 + 20 + 2, 2), 4791U);
  EXPECT_EQ(entry_of(qp, 3).field(12, 4), 0x81000064U);
  EXPECT_EQ(entry_of(qp, 3).headers.size(), 18U + 40 + 8 + 24);
}

TEST_F(SpecialQps, TheyTakeOnlySendAndSendWithImmediate) {
  const QueuePair qp = special(a, QpType::gsi);
  for (const Opcode opcode : {Opcode::write, Opcode::read, Opcode::large_send, Opcode::no_op}) {
    const Result<> posted = qp.post_send({.opcode = opcode, .to = {a_to_b(), Qpn{1}}});
    EXPECT_EQ(as<reasons::OpcodeNotAllowed>(refusal(posted)).opcode, opcode);
    EXPECT_EQ(errno_of(posted), EINVAL);
  }
  EXPECT_EQ(qp.query().state, QpState::rts);
}

TEST_F(SpecialQps, Qp0UsesVirtualLane15AndItsOwnPkeyIndex) {
  must(a.port().set_pkey(3, Pkey{0x8003}));
  const Pair qps{must(a.try_qp({.type = QpType::smi, .port = infiniband})),
                 special(b, QpType::smi)};
  must(qps.a.make_ready({.pkey_index = 3}));
  const Destination back = ask_and_answer(qps, {.address = a_to_b(), .qp = Qpn{0}});
  EXPECT_EQ(back.qp, Qpn{0});
  const Entry entry = entry_of(qps.a, 0);
  EXPECT_EQ(entry.field(0, 1), 0xf0U);
  EXPECT_EQ(entry.field(10, 2), 0x8003U);
  EXPECT_NE(entry.control.flags.get() & 1U << 17, 0U);
}

TEST_F(SpecialQps, Qp1TakesThePkeyIndexFromEachRequest) {
  const Pair qps{special(a, QpType::gsi), special(b, QpType::gsi)};
  must(a.port().set_pkey(3, Pkey{0x8003}));
  must(a.port().set_pkey(4, Pkey{0x8004}));
  must(b.port().set_pkey(7, Pkey{0x0003}));
  EXPECT_EQ(ask_and_answer(qps, {a_to_b(), Qpn{1}, own_qkey, 3}).pkey_index, 7);
  EXPECT_EQ(ask_and_answer(qps, {a_to_b(), Qpn{1}, own_qkey, 0}).pkey_index, 0);

  b.receive(qps.b);
  must(qps.a.post_send({.to = {a_to_b(), Qpn{1}, own_qkey, 4}}));
  EXPECT_EQ(b.ids(), Ids{});
  EXPECT_EQ(as<reasons::PkeyMismatch>(qps.a.diagnose().last_drop).sent, Pkey{0x8004});
  EXPECT_EQ(errno_of(qps.a.post_send({.to = {a_to_b(), Qpn{1}, own_qkey, 128}})), EINVAL);
}

TEST_F(SpecialQps, APermissiveDestinationMakesTheSourcePermissive) {
  const QueuePair qp = special(a, QpType::smi);
  must(qp.post_send({.to = {.address = {.port = infiniband, .lid = permissive_lid}}}));
  const Entry entry = entry_of(qp, 0);
  EXPECT_EQ(entry.field(2, 2), 0xffffU);
  EXPECT_EQ(entry.field(6, 2), 0xffffU);
  EXPECT_NE(entry.control.flags.get() & 1U << 16, 0U);
  EXPECT_EQ(a.next().status, Status::success);
}

TEST_F(SpecialQps, Qp0ReachingRtrBringsTheLinkUpAndResetErrorOrItsEndTakesItDown) {
  const Events down{{.type = EventType::port_error, .port = infiniband}};
  const Events up{{.type = EventType::port_active, .port = infiniband}};
  QueuePair qp = special(a, QpType::smi);
  for (const QpState state : {QpState::reset, QpState::error}) {
    must(qp.modify({.state = state}));
    EXPECT_EQ(a.events(), down);
    must(qp.modify({.state = QpState::reset}));
    must(qp.modify({.state = QpState::init, .pkey_index = 0, .qkey = Qkey{}}));
    EXPECT_FALSE(a.port().up());
    must(qp.modify({.state = QpState::rtr}));
    EXPECT_EQ(a.events(), up);
  }
  qp = {};
  EXPECT_EQ(a.events(), down);
  EXPECT_TRUE(a.port(ethernet).up() && b.port().up());
}

TEST_F(SpecialQps, AQkeyWithItsTopBitSetMeansTheSendersOwnAlsoOnOrdinaryQps) {
  const QueuePair receiver = b.ready_qp({.type = QpType::ud});
  const QueuePair gsi = special(a, QpType::gsi);
  b.receive(receiver, 1, 4);
  for (const QueuePair& sender : {gsi, a.ready_qp({.type = QpType::ud})}) {
    must(sender.post_send({.to = {a_to_b(), receiver.number(), Qkey{0x80000055}}}));
    EXPECT_EQ(b.next().sender.qp, sender.number());
    must(sender.post_send({.to = {a_to_b(), receiver.number(), Qkey{0x55}}}));
    EXPECT_EQ(b.ids(), Ids{});
    EXPECT_EQ(as<reasons::QkeyMismatch>(sender.diagnose().last_drop).sent, Qkey{0x55});
  }
  EXPECT_EQ(entry_of(gsi, 0).field(20, 4), raw(test_qkey));
}

TEST_F(SpecialQps, ThePsnCountsUpModuloTwoToThe24) {
  const QueuePair qp = must(a.try_qp({.type = QpType::gsi, .port = infiniband}));
  must(qp.make_ready({.send_psn = Psn(0xfffffe)}));
  for (const std::uint32_t index : {0, 1, 2}) {
    must(qp.post_send({.to = {a_to_b(), Qpn{1}}}));
    EXPECT_EQ(entry_of(qp, index).field(16, 4), (0xfffffe + index) % (1U << 24));
  }
  EXPECT_EQ(qp.query().send_psn, Psn(1));
}

TEST_F(SpecialQps, AnAgentCanAnswerOnInfiniBandWithAndWithoutAGrh) {
  const Pair qps{special(a, QpType::gsi), special(b, QpType::gsi)};
  Destination way{a_to_b(), Qpn{1}};
  way.address.service_level = 9;
  EXPECT_EQ(ask_and_answer(qps, way).address,
            (Address{.port = infiniband, .lid = a.port().lid(), .service_level = 9}));

  way.address = a_to_b(infiniband, 0);
  way.address.global->flow_label = 0x12345;
  way.address.global->traffic_class = 0x67;
  EXPECT_EQ(ask_and_answer(qps, way).address.global,
            (GlobalRoute{a.port().gids()[0].gid, 0x12345, 0, 0xff, 0x67}));
}

TEST_F(SpecialQps, AnAgentCanAnswerOnEachKindOfRoce) {
  const Pair qps{special(a, QpType::gsi, ethernet), special(b, QpType::gsi, ethernet)};
  for (std::uint8_t row = 0; row < 4; ++row) {
    const Destination back = ask_and_answer(qps, {a_to_b(ethernet, row), Qpn{1}});
    EXPECT_EQ(back.address, must(b.port(ethernet).address_of(a.port(ethernet), row)));
  }
}

TEST_F(SpecialQps, AnOversizedDatagramDoesNotBreakAManagementQp) {
  const Pair qps{a.ready_qp({.type = QpType::ud}), special(b, QpType::gsi)};
  b.receive(qps.b);
  must(qps.a.post_send({.segments = a.at(0, 1000), .to = to(qps.b)}));
  EXPECT_EQ(b.ids(), Ids{});
  must(qps.a.post_send({.segments = a.at(0, 100), .to = to(qps.b)}));
  EXPECT_EQ(b.next().length, grh_bytes + 100);
}

TEST_F(SpecialQps, OnlyQp0ReachesQp0) {
  const Pair qps{special(a, QpType::gsi), special(b, QpType::smi)};
  b.receive(qps.b);
  must(qps.a.post_send({.to = {a_to_b(), Qpn{0}}}));
  EXPECT_EQ(b.ids(), Ids{});
  EXPECT_TRUE(qps.a.diagnose().last_drop.is<reasons::ServiceMismatch>());
}

}  // namespace
}  // namespace softhca::testbed::special_qp_test
