// Asynchronous events, and path migration with traffic in flight.
#include "simulation/testbed.hpp"

namespace softhca::testbed::events_test {
namespace {

using enum EventType;
using AsyncEvents = Simulation;

TEST_F(AsyncEvents, CommunicationIsEstablishedOnceByTheFirstPacketInRtr) {
  const Pair qps{a.qp(QpType::uc), b.qp(QpType::uc)};
  must(qps.a.make_ready({.address = a_to_b(), .destination = qps.b.number()}));
  must(qps.b.modify(
      {.state = QpState::init, .access = remote_access, .pkey_index = 0, .port = infiniband}));
  must(qps.b.modify({.state = QpState::rtr,
                     .address = must(b.port().address_of(a.port())),
                     .mtu = Mtu::bytes_1024,
                     .receive_psn = Psn(),
                     .destination = qps.a.number()}));
  for (const Events& expected : {Events{{communication_established, qps.b.number()}}, Events{}}) {
    must(qps.a.post_send({.opcode = Opcode::write}));
    EXPECT_EQ(b.events(), expected);
  }
}

TEST_F(AsyncEvents, AnInvalidRequestBreaksTheResponderWithItsReason) {
  const Pair qps = pair(QpType::rc, {.access = Access::remote_write});
  b.receive(qps.b);
  must(qps.a.post_send(
      {.opcode = Opcode::fetch_and_add, .segments = a.at(0, 8), .remote = b.memory.remote()}));
  EXPECT_EQ(a.next().status, Status::remote_invalid_request);
  EXPECT_EQ(b.events(), (Events{{qp_invalid_request, qps.b.number()}}));
  const Completion flushed = b.next();
  EXPECT_EQ(flushed.status, Status::flushed);
  EXPECT_TRUE(flushed.reason.is<reasons::OperationDisabled>());
}

TEST_F(AsyncEvents, AnAccessErrorBreaksTheResponderAndBothEndsKnowWhy) {
  const Pair qps = pair();
  must(qps.a.post_send({.opcode = Opcode::write,
                        .segments = a.at(0, 2),
                        .remote = b.memory.remote(Node::memory_size - 1)}));
  const Completion failed = a.next();
  EXPECT_EQ(failed.status, Status::remote_access_error);
  EXPECT_TRUE(failed.reason.is<reasons::RefusedByPeer>());
  EXPECT_EQ(b.events(), (Events{{qp_access_error, qps.b.number()}}));
  EXPECT_EQ(as<reasons::KeyRefused>(qps.a.diagnose().last_drop).fault, KeyFault::out_of_range);
  EXPECT_EQ(as<reasons::KeyRefused>(qps.b.diagnose().receive_failure).fault,
            KeyFault::out_of_range);
}

TEST_F(AsyncEvents, TheLastWqeIsReachedOnceWhenAQpOnAnSrqFails) {
  const SharedReceiveQueue srq = must(a.domain.create_srq());
  const QueuePair qp = a.ready_qp({.type = QpType::ud, .srq = srq});
  must(srq.post_receive({}));
  for (const Events& expected : {Events{{last_wqe_reached, qp.number()}}, Events{}}) {
    must(qp.modify({.state = QpState::error}));
    EXPECT_EQ(a.events(), expected);
  }
  EXPECT_EQ(a.ids(), Ids{}) << "the SRQ keeps its receives";
}

TEST_F(AsyncEvents, ACqOverrunIsFatalForAllOfItsQpsAndNoOthers) {
  const CompletionQueue small = must(a.adapter.create_cq({.entries = 3}));
  const QueuePair sender = a.ready_qp({.type = QpType::ud, .send_cq = small, .receive_cq = a.cq});
  const QueuePair sharer = a.ready_qp({.type = QpType::ud, .receive_cq = small});
  const QueuePair other = a.ready_qp({.type = QpType::ud});
  for (int i = 0; i < 3; ++i) must(sender.post_send({.to = to(other)}));
  EXPECT_EQ(a.events(), Events{});
  must(sender.post_send({.to = to(other)}));
  EXPECT_EQ(a.events(), (Events{{.type = cq_error, .cq = small.number()},
                                {qp_fatal, sender.number()},
                                {qp_fatal, sharer.number()}}));
  EXPECT_EQ(sharer.query().state, QpState::error);
  EXPECT_EQ(other.query().state, QpState::rts);
  EXPECT_EQ(a.port().counters()["num_cqovf"], 1U);
}

TEST_F(AsyncEvents, TheSrqLimitFiresOnceAndDisarmsItself) {
  const SharedReceiveQueue srq = must(b.domain.create_srq({.requests = 7}));
  const Pair qps{a.qp(), must(b.try_qp({.srq = srq}))};
  connect(qps);
  for (int i = 0; i < 5; ++i) must(srq.post_receive({}));
  EXPECT_EQ(errno_of(srq.set_limit(8)), EINVAL);
  must(srq.set_limit(3));
  for (int left = 4; left >= 0; --left) {
    must(qps.a.post_send({}));
    EXPECT_EQ(b.events(),
              (left == 2 ? Events{{.type = srq_limit_reached, .srq = srq.number()}} : Events{}));
    EXPECT_EQ(srq.limit(), left > 2 ? 3U : 0U);
  }
}

TEST_F(AsyncEvents, PortsTellOfTheirLinkAndTables) {
  a.port().set_up(false);
  a.port().set_up(false);
  EXPECT_FALSE(a.port().up());
  a.port().set_up(true);
  must(a.port().set_pkey(1, Pkey{0x8001}));
  must(a.port(ethernet).set_gids(std::span<const GidEntry>(a.port(ethernet).gids()).subspan(2, 2)));
  EXPECT_EQ(a.events(), (Events{{.type = port_error, .port = infiniband},
                                {.type = port_active, .port = infiniband},
                                {.type = pkey_change, .port = infiniband},
                                {.type = gid_change, .port = ethernet}}));
  EXPECT_EQ(b.events(), Events{});
  EXPECT_EQ(a.port().pkeys()[1], Pkey{0x8001});
  EXPECT_TRUE(a.port(ethernet).gids()[0].gid.empty());
  EXPECT_TRUE(a.port(ethernet).gids()[2].gid.ipv4());

  EXPECT_EQ(errno_of(a.port().set_pkey(128, Pkey{})), EINVAL);
  EXPECT_EQ(errno_of(a.port().set_gids({})), EINVAL);
  EXPECT_EQ(errno_of(a.port(ethernet).set_gids(std::vector<GidEntry>(1))), EINVAL);
  EXPECT_EQ(errno_of(a.adapter.port(3)), EINVAL);
}

TEST_F(AsyncEvents, AFatalAdapterErrorFlushesAllItsQpsAndLeavesOnlyDestroying) {
  const Usage before = a.adapter.usage();
  {
    const Pair qps = pair();
    const QueuePair ud = a.ready_qp({.type = QpType::ud});
    must(qps.a.post_send({}));
    a.receive(qps.a);
    a.receive(ud);
    a.adapter.fail();
    EXPECT_EQ(a.statuses(), Statuses(3, Status::flushed));
    EXPECT_EQ(a.events(), Events{{device_fatal}});
    EXPECT_EQ(errno_of(qps.a.post_send({})), EIO);
    EXPECT_EQ(errno_of(ud.post_receive({})), EIO);
    EXPECT_EQ(errno_of(ud.modify({.state = QpState::reset})), EIO);
    EXPECT_EQ(errno_of(a.try_qp({})), EIO);

    must(qps.b.post_send({}));
    EXPECT_EQ(b.next().status, Status::retries_exceeded);
  }
  EXPECT_EQ(a.adapter.usage(), before);
}

/// Two InfiniBand ports on each adapter, and three packets per turn.
class Migration : public Simulation {
 protected:
  static constexpr std::uint32_t messages = 12;
  static constexpr std::uint32_t size = 5000;
  /// Where each side's data goes out from, is received, is written to and is read to.
  static constexpr std::size_t source = 0, received = 0x20000, written = 0x40000, fetched = 0x60000;
  static constexpr std::size_t counter = 0x80000;

  Migration() : Simulation(two_adapters({LinkLayer::infiniband, LinkLayer::infiniband}, 3)) {}

  [[nodiscard]] Path path(const Node& from, const Node& to, PortNumber port) const {
    return {must(from.port(port).address_of(to.port(port))), 0, 10};
  }

  void arm(const Pair& qps, PortNumber port = 2) const {
    must(qps.a.modify({.alternate_path = path(a, b, port), .migration = MigrationState::rearm}));
    must(qps.b.modify({.alternate_path = path(b, a, port), .migration = MigrationState::rearm}));
    exchange(qps);
  }

  void exchange(const Pair& qps) const {
    for (const QueuePair& qp : {qps.a, qps.b}) {
      must(qp.post_send({.opcode = Opcode::write, .signaled = false}));
    }
    fabric.run_until_idle();
  }

  /// Sends, writes, reads and increments, each `messages` times.
  static void start_traffic(const Node& from, const QueuePair& qp, const Node& to) {
    for (std::uint64_t i = 0; i < messages; ++i) {
      const std::size_t at = i * size;
      const std::array<SendRequest, 4> requests{
          {{4 * i, Opcode::send, from.at(source + at, size)},
           {4 * i + 1, Opcode::write, from.at(source + at, size), to.memory.remote(written + at)},
           {4 * i + 2, Opcode::read, from.at(fetched + at, size), to.memory.remote(source + at)},
           {.id = 4 * i + 3,
            .opcode = Opcode::fetch_and_add,
            .segments = from.at(counter + 8 + 8 * i, 8),
            .remote = to.memory.remote(counter),
            .swap_or_add = 1}}};
      ASSERT_TRUE(qp.post_sends(requests));
    }
  }

  void start_traffic(const Pair& qps) const {
    for (const Node* node : {&a, &b}) {
      std::ranges::fill(node->memory.bytes().first(counter + 4096), std::byte{});
      node->write(source, pattern(std::size_t{messages} * size, node == &a ? 1 : 2));
      // One more than is needed, for a message that would be doubled.
      for (std::uint64_t i = 0; i <= messages; ++i) {
        must((node == &a ? qps.a : qps.b).post_receive({i, node->at(received + i * size, size)}));
      }
    }
    start_traffic(a, qps.a, b);
    start_traffic(b, qps.b, a);
  }

  static void expect_each_thing_once(const Node& node, const Node& peer) {
    std::uint64_t sends = 0, receives = 0;
    for (const Completion& completion : node.completions()) {
      ASSERT_EQ(completion.status, Status::success) << describe(completion.reason);
      EXPECT_EQ(completion.id, (completion.is_receive ? receives : sends)++);
    }
    EXPECT_EQ(sends, 4 * messages);
    EXPECT_EQ(receives, messages);
    const std::string data = peer.read(source, std::size_t{messages} * size);
    for (const std::size_t place : {received, written, fetched}) {
      EXPECT_TRUE(node.read(place, data.size()) == data) << place;
    }
    const std::byte* words = &node.memory.bytes()[counter];
    EXPECT_EQ(load<std::uint64_t>(words), messages);
    for (std::uint64_t i = 0; i < messages; ++i)
      EXPECT_EQ(load<std::uint64_t>(words + 8 + 8 * i), i);
  }

  /// Does `disturb` at many moments of the traffic.
  void migrate_under_traffic(const std::function<void(const Pair&)>& disturb) const {
    for (int turns = 0; turns < 60; turns += 7) {
      SCOPED_TRACE(turns);
      const Pair qps = pair(QpType::rc, {.timeout = 10, .retry_count = 2});
      arm(qps);
      start_traffic(qps);
      fabric.advance(turns * 500us);
      disturb(qps);
      ASSERT_TRUE(fabric.run_until_idle());
      expect_each_thing_once(a, b);
      expect_each_thing_once(b, a);
      for (const auto& [node, qp] : {std::pair{&a, qps.a}, std::pair{&b, qps.b}}) {
        Events events = node->events();
        std::erase_if(events, [](const Event& event) { return event.port != 0; });
        EXPECT_EQ(events, (Events{{path_migrated, qp.number()}}));
        EXPECT_EQ(qp.query().path.address.port, 2);
        node->port().set_up(true);
      }
    }
  }
};

TEST_F(Migration, RearmBecomesArmedOnlyOnceThePeerHasRearmedToo) {
  const Pair qps = pair();
  EXPECT_EQ(qps.a.query().migration, MigrationState::migrated);
  must(qps.a.modify({.alternate_path = path(a, b, 2), .migration = MigrationState::rearm}));
  exchange(qps);
  EXPECT_EQ(qps.a.query().migration, MigrationState::rearm);
  must(qps.b.modify({.alternate_path = path(b, a, 2), .migration = MigrationState::rearm}));
  exchange(qps);
  EXPECT_EQ(qps.a.query().migration, MigrationState::armed);
  EXPECT_EQ(qps.b.query().migration, MigrationState::armed);
}

TEST_F(Migration, OnRequestTheAlternatePathBecomesTheQpsAndThePeerFollows) {
  for (const QpType type : {QpType::rc, QpType::uc}) {
    const Pair qps = pair(type);
    for (const PortNumber port : std::array<PortNumber, 3>{2, 1, 2}) {
      arm(qps, port);
      must(qps.a.modify({.migration = MigrationState::migrated}));
      exchange(qps);
      EXPECT_EQ(qps.a.query().path, path(a, b, port));
      EXPECT_EQ(qps.b.query().path, path(b, a, port));
      EXPECT_EQ(qps.b.query().migration, MigrationState::migrated);
      EXPECT_EQ(a.events(), (Events{{path_migrated, qps.a.number()}}));
      EXPECT_EQ(b.events(), (Events{{path_migrated, qps.b.number()}}));
    }
  }
}

TEST_F(Migration, OnRequestWithTrafficInFlightNothingIsLostOrDoubled) {
  migrate_under_traffic(
      [](const Pair& qps) { must(qps.a.modify({.migration = MigrationState::migrated})); });
}

TEST_F(Migration, WhenThePrimaryPathFailsWithTrafficInFlightNothingIsLostOrDoubled) {
  migrate_under_traffic([&](const Pair&) { b.port().set_up(false); });
}

TEST_F(Migration, WhenOnlyTheAnswersAreLostNothingIsExecutedTwice) {
  migrate_under_traffic([&](const Pair& qps) {
    // As if one direction of the cable had broken: b's packets lead nowhere.
    record_of(qps.b).paths[0].address.lid = Lid{999};
    record_of(qps.b).sending.route = record_of(qps.b).receiving.route = {};
  });
}

TEST_F(Migration, ItFailsWithAnEventIfThePeerComesByAnotherPathThanTheAlternate) {
  const Pair qps = pair(QpType::rc, {.retry_count = 0});
  arm(qps);
  must(qps.b.modify({.alternate_path = Path{{.port = 2, .lid = Lid{999}}}}));
  must(qps.a.modify({.migration = MigrationState::migrated}));
  must(qps.a.post_send({.opcode = Opcode::write}));
  EXPECT_EQ(a.next().status, Status::retries_exceeded);
  EXPECT_EQ(b.events(), (Events{{path_migration_failed, qps.b.number()}}));
  EXPECT_EQ(qps.b.query().migration, MigrationState::armed);
}

TEST_F(Migration, WhenBothPathsAreDownEachGetsItsRetries) {
  const Pair qps = pair(QpType::rc, {.retry_count = 2});
  arm(qps);
  b.port(1).set_up(false);
  b.port(2).set_up(false);
  must(qps.a.post_send({}));
  EXPECT_EQ(a.next().status, Status::retries_exceeded);
  EXPECT_EQ(a.port(1).counters()["sq_num_to"], 3U);
  EXPECT_EQ(a.port(2).counters()["sq_num_to"], 3U);
}

TEST_F(Migration, InSqdThePortCanChangeWithoutANewAddress) {
  const Pair qps = pair();
  must(qps.a.modify({.state = QpState::sqd}));
  must(qps.a.modify({.port = 2}));
  must(qps.a.modify({.state = QpState::rts}));
  must(qps.b.modify({.state = QpState::sqd}));
  must(qps.b.modify({.address = must(b.port(1).address_of(a.port(2)))}));
  EXPECT_EQ(qps.a.query().path.address, (Address{.port = 2, .lid = b.port(1).lid()}));
  a.port(1).set_up(false);
  must(qps.a.post_send({.opcode = Opcode::write}));
  EXPECT_EQ(a.next().status, Status::success);
}

}  // namespace
}  // namespace softhca::testbed::events_test
