// The QP state machine, its checks and roundings, and query.
#include "adapter/qp_transitions.hpp"
#include "base/big_endian.hpp"
#include "simulation/testbed.hpp"

namespace softhca::testbed::qp_modify_test {
namespace {

namespace bit = adapter::attribute;
using enum QpState;

struct Rule {
  std::uint32_t required = 0, optional = 0;
};

/// The specification's table, for the transitions that take attributes.
std::optional<Rule> rule_for(QpType type, QpState from, QpState to) {
  const bool rc = type == QpType::rc;
  const bool connected = is_connected(type);
  const std::uint32_t keys = bit::pkey_index | bit::qkey;
  const std::uint32_t placing = connected ? bit::pkey_index | bit::port | bit::access
                                          : keys | (is_special(type) ? 0 : bit::port);
  const std::uint32_t responding = rc ? bit::responder_depth | bit::min_rnr_timer : 0;
  const std::uint32_t requesting =
      rc ? bit::timeout | bit::retry_count | bit::rnr_retry_count | bit::initiator_depth : 0;
  const std::uint32_t pathing = bit::alternate_path | bit::access;
  const std::uint32_t running =
      bit::current_state |
      (connected ? pathing | bit::migration | (rc ? bit::min_rnr_timer : 0) : bit::qkey);

  if (to == reset || to == error) return Rule{};
  if (from == reset && to == init) return Rule{placing, 0};
  if (from == init && to == init) return Rule{0, placing};
  if (from == init && to == rtr) {
    return connected
               ? Rule{bit::address | bit::mtu | bit::destination | bit::receive_psn | responding,
                      pathing | bit::pkey_index}
               : Rule{0, keys};
  }
  if (from == rtr && to == rts) return Rule{bit::send_psn | requesting, running};
  if ((from == rts || from == sqd) && to == rts) return Rule{0, running};
  if (from == rts && to == sqd) return Rule{0, bit::notify_when_drained};
  if (from == sqd && to == sqd) {
    return Rule{0, connected ? bit::address | pathing | bit::pkey_index | bit::migration |
                                   requesting | responding | (rc ? bit::port : 0)
                             : keys};
  }
  if (from == sqe && to == rts) {
    return Rule{0, bit::current_state | (connected ? bit::access : bit::qkey)};
  }
  return std::nullopt;
}

class Modify : public Simulation {
 protected:
  static constexpr std::array types{QpType::rc, QpType::uc, QpType::ud, QpType::gsi};
  static constexpr std::array states{reset, init, rtr, rts, sqd, sqe, error};

  /// With a valid value for each attribute in `mask`.
  [[nodiscard]] QpChange change(QpState from, QpState to, std::uint32_t mask) const {
    QpChange result{.state = to};
    const auto set = [&](std::uint32_t wanted, auto& field, const auto& value) {
      if ((mask & wanted) != 0) field.emplace(value);
    };
    const std::uint8_t one = 1;
    set(bit::current_state, result.current_state, from);
    set(bit::notify_when_drained, result.notify_when_drained, true);
    set(bit::access, result.access, remote_access);
    set(bit::pkey_index, result.pkey_index, std::uint16_t{0});
    set(bit::port, result.port, infiniband);
    set(bit::qkey, result.qkey, test_qkey);
    set(bit::address, result.address, way);
    set(bit::mtu, result.mtu, Mtu::bytes_512);
    set(bit::timeout, result.timeout, one);
    set(bit::retry_count, result.retry_count, one);
    set(bit::rnr_retry_count, result.rnr_retry_count, one);
    set(bit::receive_psn, result.receive_psn, Psn(5));
    set(bit::initiator_depth, result.initiator_depth, one);
    set(bit::alternate_path, result.alternate_path, Path{way});
    set(bit::min_rnr_timer, result.min_rnr_timer, one);
    set(bit::send_psn, result.send_psn, Psn(6));
    set(bit::responder_depth, result.responder_depth, one);
    set(bit::migration, result.migration, MigrationState::migrated);
    set(bit::destination, result.destination, Qpn{99});
    return result;
  }

  [[nodiscard]] QpChange least(QpType type, QpState from, QpState to) const {
    return change(from, to, rule_for(type, from, to).value_or(Rule{}).required);
  }

  /// By way of RESET. An RC QP has no SQE.
  void move_to(const QueuePair& qp, QpState state) const {
    must(qp.modify({.state = reset}));
    QpState now = reset;
    for (const QpState next : {init, rtr, rts, state}) {
      if (now == state) break;
      if (next == sqe) {
        must(qp.post_send({.segments = {{1, 1, Lkey{1}}}, .to = {way}}));
      } else {
        must(qp.modify(least(qp.type(), now, next)));
      }
      now = next;
    }
    ASSERT_EQ(qp.query().state, state);
  }

  [[nodiscard]] QueuePair qp_in(QpState state, QpType type = QpType::rc) const {
    QueuePair qp = must(a.try_qp({.type = type, .capacity = {}, .port = infiniband}));
    move_to(qp, state);
    return qp;
  }

  template <class Visitor>
  void for_each_transition(Visitor visit) const {
    for (const QpType type : types) {
      const QueuePair qp = qp_in(reset, type);
      for (const QpState from : states) {
        if (from == sqe && type == QpType::rc) continue;
        for (const QpState to : states) {
          SCOPED_TRACE(describe(reasons::BadTransition{type, from, to}));
          visit(qp, from, to, rule_for(type, from, to));
        }
      }
    }
  }

  /// The reason, after checking that nothing has changed.
  static Reason refused(const QueuePair& qp, const QpChange& bad) {
    const QpAttributes before = qp.query();
    const Result<> result = qp.modify(bad);
    EXPECT_EQ(errno_of(result), EINVAL);
    EXPECT_EQ(qp.query(), before);
    return refusal(result);
  }

  const Address way = a_to_b();
};

TEST_F(Modify, ExactlyTheSpecifiedTransitionsExist) {
  for_each_transition([&](const QueuePair& qp, QpState from, QpState to, std::optional<Rule> rule) {
    move_to(qp, from);
    if (!rule) {
      EXPECT_TRUE(refused(qp, {.state = to}).is<reasons::BadTransition>());
      return;
    }
    must(qp.modify(least(qp.type(), from, to)));
    EXPECT_EQ(qp.query().state, to);
  });
}

TEST_F(Modify, AMissingOrASurplusAttributeIsEinvalAndNamed) {
  for_each_transition([&](const QueuePair& qp, QpState from, QpState to, std::optional<Rule> rule) {
    if (!rule) return;
    move_to(qp, from);
    for (std::uint32_t one = bit::current_state; one <= bit::destination; one <<= 1) {
      if (one == bit::capacity || (one & rule->optional) != 0) continue;
      const auto wrong =
          as<reasons::WrongAttributes>(refused(qp, change(from, to, rule->required ^ one)));
      EXPECT_EQ(wrong.missing, one & rule->required);
      EXPECT_EQ(wrong.surplus, one & ~rule->required);
    }
    EXPECT_EQ(errno_of(qp.modify(change(from, to, rule->required | rule->optional))), 0);
  });
}

TEST_F(Modify, FromResetToErrorIsForPrivilegedConsumersOnly) {
  const QueuePair qp = a.qp();
  EXPECT_TRUE(
      refusal(qp.state().core().modify({.state = error}, false)).is<reasons::BadTransition>());
  must(qp.modify({.state = error}));
}

TEST_F(Modify, ACurrentStateThatIsStatedMustBeRight) {
  const QueuePair qp = qp_in(rts);
  const auto wrong =
      as<reasons::WrongCurrentState>(refused(qp, {.state = rts, .current_state = sqd}));
  EXPECT_EQ(wrong.actual, rts);
  EXPECT_TRUE(refused(qp, {.state = QpState{7}}).is<reasons::AboveLimit>());
}

TEST_F(Modify, ThePortAndThePkeyIndexAreCheckedAgainstThatPortsTable) {
  const QueuePair qp = qp_in(init);
  refused(qp, {.port = 0});
  EXPECT_EQ(as<reasons::AboveLimit>(refused(qp, {.port = 3})).limit, 2U);
  EXPECT_EQ(as<reasons::AboveLimit>(refused(qp, {.pkey_index = 128})).limit, 127U);
  EXPECT_EQ(as<reasons::AboveLimit>(refused(qp, {.pkey_index = 1, .port = ethernet})).limit, 0U);
  must(qp.modify({.pkey_index = 127}));
}

TEST_F(Modify, TheAddressTheMtuAndTheDepthsAreCheckedAndAFailureChangesNothing) {
  const QueuePair qp = qp_in(sqd);
  const auto with_gid = [&](PortNumber port, std::uint8_t index) {
    Address address = a_to_b(port, 0);
    address.global->source_gid_index = index;
    return address;
  };
  // Each comes with changes that are good.
  const auto refused_among_good = [&](QpChange bad) {
    bad.access = Access::remote_read;
    bad.timeout = 20;
    return refused(qp, bad);
  };
  EXPECT_TRUE(refused_among_good({.address = with_gid(infiniband, 128)}).is<reasons::AboveLimit>());
  EXPECT_TRUE(refused_among_good({.address = with_gid(ethernet, 4)}).is<reasons::EmptyGidEntry>());
  EXPECT_TRUE(refused_among_good({.address = Address{ethernet}}).is<reasons::GrhRequired>());
  EXPECT_TRUE(refused_among_good({.port = ethernet, .address = way}).is<reasons::PortsDiffer>());
  EXPECT_EQ(as<reasons::AboveLimit>(refused_among_good({.initiator_depth = 129})).limit, 128U);
  EXPECT_EQ(as<reasons::AboveLimit>(refused_among_good({.responder_depth = 17})).limit, 16U);

  refused_among_good({.alternate_path = Path{Address{.port = 3}}});
  refused_among_good({.alternate_path = Path{way, 128}});
  refused_among_good({.alternate_path = Path{with_gid(infiniband, 1)}});
  refused_among_good({.migration = MigrationState::rearm});

  move_to(qp, init);
  QpChange to_rtr = least(QpType::rc, init, rtr);
  for (const Mtu mtu : {Mtu{0}, Mtu{6}}) {
    to_rtr.mtu = mtu;
    EXPECT_EQ(as<reasons::InvalidValue>(refused(qp, to_rtr)).what, Quantity::mtu);
  }
}

TEST_F(Modify, EachPathMtuCutsAMessageIntoItsPackets) {
  for (std::uint8_t code = 1; code <= 5; ++code) {
    const Pair qps = pair(QpType::rc, {.mtu = Mtu{code}});
    must(qps.a.post_send(
        {.opcode = Opcode::write, .segments = a.at(0, 8193), .remote = b.memory.remote()}));
    EXPECT_EQ(a.next().status, Status::success);
    EXPECT_EQ(qps.b.query().receive_psn, Psn(8192 / bytes_of(Mtu{code}) + 1));
  }
}

TEST_F(Modify, ReadAndAtomicDepthsRoundUpToPowersOfTwo) {
  const Pair qps = pair(QpType::rc, {.initiator_depth = 33, .responder_depth = 5});
  EXPECT_EQ(qps.a.query().initiator_depth, 64);
  EXPECT_EQ(qps.a.query().responder_depth, 8);
}

TEST_F(Modify, AResponderDepthOfZeroTurnsRemoteReadAndAtomicOff) {
  for (const Opcode opcode : {Opcode::read, Opcode::fetch_and_add, Opcode::write}) {
    const Pair qps = pair(QpType::rc, {.responder_depth = 0});
    EXPECT_EQ(qps.b.query().access, Access::remote_write);
    must(qps.a.post_send({.opcode = opcode, .segments = a.at(0, 8), .remote = b.memory.remote()}));
    EXPECT_EQ(a.next().status,
              opcode == Opcode::write ? Status::success : Status::remote_invalid_request);
  }
}

TEST_F(Modify, AStaticRateThatTheAdapterLacksFallsToOneThatItHas) {
  const QueuePair qp = qp_in(sqd);
  // As ibv_rate: the port's own, 10 Gb/s, then 120 to 40 and 100 to 56.
  for (const auto& [asked, granted] : {std::pair{0, 0}, {3, 3}, {10, 7}, {16, 12}}) {
    Address address = way;
    address.static_rate = static_cast<std::uint8_t>(asked);
    must(qp.modify({.address = address, .alternate_path = Path{address}}));
    EXPECT_EQ(qp.query().path.address.static_rate, granted);
    EXPECT_EQ(qp.query().alternate_path.address.static_rate, granted);
  }
}

TEST_F(Modify, AlternatePathsAndPortChangesWithoutAnAddressAreForInfiniBandOnly) {
  const QueuePair qp = qp_in(sqd);
  const auto needs_infiniband = [&](const QpChange& bad) {
    return as<reasons::WrongLinkLayer>(refused(qp, bad)).port;
  };
  EXPECT_EQ(needs_infiniband({.alternate_path = Path{a_to_b(ethernet)}}), ethernet);
  EXPECT_EQ(needs_infiniband({.port = ethernet}), ethernet);
  must(qp.modify({.address = a_to_b(ethernet)}));
  EXPECT_EQ(needs_infiniband({.alternate_path = Path{way}}), ethernet);
  EXPECT_EQ(needs_infiniband({.port = infiniband}), ethernet);
  must(qp.modify({.port = ethernet}));
}

TEST_F(Modify, AnAlternatePathDoesNotFollowAQpOntoEthernet) {
  const QueuePair qp = qp_in(sqd);
  must(qp.modify({.alternate_path = Path{way}}));
  must(qp.modify({.address = a_to_b(ethernet)}));
  EXPECT_TRUE(refused(qp, {.migration = MigrationState::rearm}).is<reasons::WrongLinkLayer>());

  move_to(qp, sqd);
  must(qp.modify({.alternate_path = Path{way}, .migration = MigrationState::rearm}));
  EXPECT_TRUE(refused(qp, {.address = a_to_b(ethernet)}).is<reasons::WrongLinkLayer>());
}

TEST_F(Modify, InSqdWhatHasBegunFinishesAndTheRestWaitsForRts) {
  const Pair qps = pair();
  must(qps.a.post_send({.id = 1}));
  must(qps.a.modify({.state = sqd, .notify_when_drained = true}));
  must(qps.a.post_send({.id = 2}));
  fabric.advance(10ms);
  EXPECT_TRUE(qps.a.query().draining);
  EXPECT_TRUE(refused(qps.a, {.state = rts}).is<reasons::StillDraining>());
  EXPECT_EQ(a.events(), Events{});

  b.receive(qps.b, 1, 2);
  fabric.run_until_idle();
  EXPECT_EQ(a.ids(), Ids{1});
  EXPECT_FALSE(qps.a.query().draining);
  EXPECT_EQ(a.events(), (Events{{EventType::send_queue_drained, qps.a.number()}}));
  must(qps.a.modify({.state = rts}));
  EXPECT_EQ(a.ids(), Ids{2});
}

TEST_F(Modify, ADrainedQpStillRespondsAndHasNoEventUnlessAsked) {
  const Pair qps = pair();
  must(qps.b.modify({.state = sqd}));
  b.receive(qps.b);
  must(qps.a.post_send({}));
  EXPECT_EQ(b.next().status, Status::success);
  EXPECT_EQ(b.events(), Events{});
}

TEST_F(Modify, InSqeSendsAreFlushedAndReceivesGoOnUntilItReturnsToRts) {
  for (const QpType type : {QpType::uc, QpType::ud}) {
    const Pair qps = pair(type, {.qkey = test_qkey});
    const SendRequest good{.to = to(qps.b)};
    must(qps.a.post_send({.segments = {{1, 1, Lkey{1}}}, .to = good.to}));
    must(qps.a.post_send(good));
    EXPECT_EQ(a.statuses(), (Statuses{Status::local_protection_error, Status::flushed}));
    EXPECT_EQ(qps.a.query().state, sqe);

    a.receive(qps.a);
    must(qps.b.post_send(
        {.to = {must(b.port().address_of(a.port())), qps.a.number()}, .signaled = false}));
    EXPECT_EQ(a.next().status, Status::success);
    must(qps.a.modify({.state = rts}));
    b.receive(qps.b);
    must(qps.a.post_send(good));
    EXPECT_EQ(a.next().status, Status::success);
    EXPECT_EQ(b.next().status, Status::success);
  }
}

TEST_F(Modify, TheErrorStateFlushesBothQueuesInOrderAndWhatIsPostedLater) {
  const Pair qps = pair();
  a.receive(qps.a, 11, 2);
  must(qps.a.post_send({.id = 1, .signaled = false}));
  must(qps.a.post_send({.id = 2}));
  must(qps.a.modify({.state = error}));
  must(qps.a.post_send({.id = 3}));
  a.receive(qps.a, 13);
  Ids ids;
  for (const Completion& completion : a.completions()) {
    EXPECT_EQ(completion.status, Status::flushed);
    EXPECT_EQ(completion.is_receive, completion.id > 10);
    ids.push_back(completion.id);
  }
  EXPECT_EQ(ids, (Ids{1, 2, 11, 12, 3, 13}));
}

TEST_F(Modify, AfterResetAQpIsAsNew) {
  const Pair qps{a.qp(), b.qp()};
  const QpAttributes fresh = qps.a.query();
  const adapter::RingView receives = view_of(record_of(qps.a).receive_ring);
  for (int round = 0; round < 3; ++round) {
    connect(qps);
    a.receive(qps.a, 1, qps.a.capacity().receive_requests);
    b.receive(qps.b, 1, 3);
    must(qps.b.post_send({.signaled = false}));
    EXPECT_EQ(a.next().id, 1U);
    must(qps.b.post_send({.signaled = false}));
    for (std::uint32_t id = 0; id < qps.a.capacity().send_requests; ++id) {
      must(qps.a.post_send({.id = id}));
    }
    EXPECT_EQ(b.ids(), (Ids{1, 2, 3}));

    must(qps.a.modify({.state = reset}));
    must(qps.b.modify({.state = reset}));
    EXPECT_EQ(a.ids(), Ids{});
    EXPECT_EQ(load<Be32>(receives.record).get(), 0U);
    EXPECT_EQ(qps.a.query(), fresh);
    EXPECT_TRUE(qps.a.diagnose().last_drop.is<reasons::None>());
  }
}

TEST_F(Modify, ResetGivesSrqEntriesBack) {
  const SharedReceiveQueue srq = must(b.domain.create_srq({.requests = 1}));
  const Pair qps{a.qp(), must(b.try_qp({.srq = srq}))};
  connect(qps);
  must(srq.post_receive({}));
  must(qps.a.post_send({}));
  EXPECT_EQ(errno_of(srq.post_receive({})), ENOMEM);
  must(qps.b.modify({.state = reset}));
  EXPECT_EQ(errno_of(srq.post_receive({})), 0);
}

TEST_F(Modify, QueryReturnsTheWholeLiveContext) {
  const Pair qps{a.qp(), b.qp()};
  const Path path{
      {infiniband, b.port().lid(), 3, 0, 7, {{b.port().gids()[0].gid, 0x54321, 0, 9, 8}}}, 0, 17};
  const Path alternate{
      {infiniband, Lid{77}, 4, 1, 3, {{Gid{{0xfe, 0x80, 1}}, 0x12345, 0, 6, 5}}}, 2, 19};
  must(qps.b.make_ready({.address = must(b.port().address_of(a.port())),
                         .destination = qps.a.number(),
                         .mtu = Mtu::bytes_512,
                         .send_psn = Psn(100),
                         .receive_psn = Psn(0xffffff)}));
  must(qps.a.make_ready({path.address, qps.b.number(), 0, Qkey{}, Access::remote_write,
                         Mtu::bytes_512, Psn(0xffffff), Psn(100), 17, 5, 6, 21, 4, 2}));
  must(qps.a.modify({.alternate_path = alternate, .migration = MigrationState::rearm}));
  b.receive(qps.b, 1, 1, 2000);
  must(qps.a.post_send({.segments = a.at(0, 2000)}));
  must(qps.b.post_send({.opcode = Opcode::write}));

  EXPECT_EQ(qps.a.query(), (QpAttributes{.state = rts,
                                         .mtu = Mtu::bytes_512,
                                         .migration = MigrationState::rearm,
                                         .receive_psn = Psn(101),
                                         .send_psn = Psn(3),
                                         .destination = qps.b.number(),
                                         .access = Access::remote_write,
                                         .path = path,
                                         .alternate_path = alternate,
                                         .initiator_depth = 4,
                                         .responder_depth = 2,
                                         .min_rnr_timer = 21,
                                         .retry_count = 5,
                                         .rnr_retry_count = 6,
                                         .capacity = {111, 64, 4, 1, 0}}));
  EXPECT_EQ(a.ready_qp({.type = QpType::ud}).query().qkey, test_qkey);
  must(qps.a.modify({.state = reset}));
  EXPECT_EQ(qps.a.query(), (QpAttributes{.capacity = {111, 64, 4, 1, 0}}));
}

}  // namespace
}  // namespace softhca::testbed::qp_modify_test
