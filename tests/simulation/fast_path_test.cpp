// A connection's first message takes the general way, and later ones the fast path.
// Nothing that a consumer can see may tell them apart.
#include "simulation/testbed.hpp"

namespace softhca::testbed::fast_path_test {
namespace {

class WarmConnection : public Simulation {
 protected:
  WarmConnection() {
    must(qps.a.post_send({.opcode = Opcode::write}));
    EXPECT_EQ(a.statuses(), Statuses{Status::success});
    EXPECT_NE(record_of(qps.a).sending.route.pairing, 0U);
  }

  Status write(const RemotePlace& to, const std::vector<Segment>& from) const {
    must(qps.a.post_send({.opcode = Opcode::write, .segments = from, .remote = to}));
    return a.next().status;
  }
  Status write() const { return write(b.memory.remote(), a.at(0, 8)); }

  Pair qps = pair();
};

TEST(FastPath, LeavesTheSameBytesCompletionsSequenceNumbersAndCountersAsTheGeneralWay) {
  for (const Opcode opcode : {Opcode::send, Opcode::send_with_immediate, Opcode::write,
                              Opcode::write_with_immediate, Opcode::read}) {
    for (const std::uint32_t length : {1, 1024, 5001}) {
      SCOPED_TRACE(testing::Message() << "opcode " << int{raw(opcode)} << ", length " << length);
      const Testbed bed;
      const Pair qps = bed.pair();
      const auto exchange = [&](unsigned seed) {
        const bool reads = opcode == Opcode::read;
        (reads ? bed.b : bed.a).write(0, pattern(length, seed));
        must(qps.b.post_receive({.segments = bed.b.at(0, 8192)}));
        must(qps.a.post_send({.opcode = opcode,
                              .segments = bed.a.at(0, length),
                              .remote = bed.b.memory.remote(),
                              .immediate = 7}));
        EXPECT_EQ(bed.a.statuses(), Statuses{Status::success});
        EXPECT_EQ((reads ? bed.a : bed.b).read(0, length), pattern(length, seed));
        const Completion got = bed.b.cq.poll().value_or(Completion{});
        return std::tuple(got.status, got.opcode, got.length, got.immediate, got.sender.qp,
                          got.sender.lid);
      };
      const auto cold = exchange(1);
      const std::array once{bed.a.port().counters(), bed.b.port().counters()};
      const std::uint32_t packets = qps.a.query().send_psn.value();

      EXPECT_EQ(exchange(2), cold);
      EXPECT_EQ(qps.a.query().send_psn, Psn(2 * packets));
      EXPECT_EQ(qps.b.query().receive_psn, Psn(2 * packets));
      const std::array twice{bed.a.port().counters(), bed.b.port().counters()};
      for (const int end : {0, 1}) {
        for (const auto& [name, value] : once[end])
          EXPECT_EQ(twice[end].at(name), 2 * value) << name;
      }
    }
  }
}

TEST_F(WarmConnection, StillChecksTheRemoteRange) {
  EXPECT_EQ(write(b.memory.remote(Node::memory_size - 7), a.at(0, 8)), Status::remote_access_error);
}

TEST_F(WarmConnection, StillChecksTheLocalKey) {
  EXPECT_EQ(write(b.memory.remote(), {{a.at(0, 8)[0].address, 8, Lkey{0x7700}}}),
            Status::local_protection_error);
}

TEST_F(WarmConnection, ChecksEveryRequestAgainstAKeyThatItHasUsed) {
  ASSERT_EQ(write(), Status::success);
  ASSERT_EQ(write(b.memory.remote(Node::memory_size - 8), a.at(0, 8)), Status::success);
  EXPECT_EQ(write(b.memory.remote(Node::memory_size - 7), a.at(0, 8)), Status::remote_access_error);
}

TEST_F(WarmConnection, ChecksTheSourceAgainstAKeyThatItHasUsed) {
  ASSERT_EQ(write(), Status::success);
  const Segment first = a.at(0, 8)[0];
  EXPECT_EQ(write(b.memory.remote(), {{first.address - 1, 8, first.key}}),
            Status::local_protection_error);
}

TEST(FastPath, StillChecksEverythingOfARead) {
  const auto read_after = [](const auto& spoil, std::size_t offset = 0) {
    const Testbed bed;
    const Pair qps = bed.pair();
    spoil(bed, qps);
    must(qps.a.post_send({.opcode = Opcode::write}));
    EXPECT_EQ(bed.a.next().status, Status::success);
    must(qps.a.post_send({.opcode = Opcode::read,
                          .segments = bed.a.at(0, 8),
                          .remote = bed.b.memory.remote(offset)}));
    return bed.a.next().status;
  };
  const auto nothing = [](const Testbed&, const Pair&) {};
  EXPECT_EQ(read_after(nothing, Node::memory_size - 8), Status::success);
  EXPECT_EQ(read_after(nothing, Node::memory_size - 7), Status::remote_access_error);
  EXPECT_EQ(read_after([](const Testbed&, const Pair& qps) {
              must(qps.b.modify({.access = Access::remote_write}));
            }),
            Status::remote_invalid_request);
  EXPECT_EQ(read_after([](const Testbed& bed, const Pair&) {
              must(bed.b.memory.reregister({.access = Access::local_write | Access::remote_write}));
            }),
            Status::remote_access_error);
  EXPECT_EQ(read_after([](const Testbed& bed, const Pair&) {
              must(bed.a.memory.reregister({.access = Access::none}));
            }),
            Status::local_protection_error);
}

TEST_F(WarmConnection, FillsEachReceiveOfAFullRingThatIsRefilledAsItGoes) {
  constexpr unsigned depth = 16;
  for (unsigned id = 0; id < depth; ++id) {
    must(qps.b.post_receive({.id = id, .segments = b.at(8 * id, 8)}));
  }
  for (unsigned id = 0; id < 5 * depth; ++id) {
    a.write(0, pattern(8, id));
    must(qps.a.post_send({.segments = a.at(0, 8)}));
    ASSERT_EQ(a.next().status, Status::success);
    ASSERT_EQ(b.next().id, id);
    ASSERT_EQ(b.read(8 * id, 8), pattern(8, id));
    must(qps.b.post_receive({.id = id + depth, .segments = b.at(8 * (id + depth), 8)}));
  }
}

TEST_F(WarmConnection, NoticesARegionThatHasLostItsAccess) {
  ASSERT_EQ(write(), Status::success);
  must(b.memory.reregister({.access = Access::local_write}));
  EXPECT_EQ(write(), Status::remote_access_error);
}

TEST_F(WarmConnection, NoticesAQpThatHasLostItsAccess) {
  must(qps.b.modify({.access = Access::remote_read}));
  // This one proves the connection anew.
  b.receive(qps.b);
  must(qps.a.post_send({}));
  ASSERT_EQ(a.next().status, Status::success);
  EXPECT_EQ(write(), Status::remote_invalid_request);
}

TEST_F(WarmConnection, NoticesAPulledCable) {
  b.port().set_up(false);
  EXPECT_EQ(write(), Status::retries_exceeded);
}

TEST_F(WarmConnection, NoticesAChangedPartition) {
  must(b.port().set_pkey(0, Pkey{0x8001}));
  EXPECT_EQ(write(), Status::retries_exceeded);
}

TEST_F(WarmConnection, NoticesAPeerThatHasFailed) {
  b.adapter.fail();
  EXPECT_EQ(write(), Status::retries_exceeded);
}

TEST_F(WarmConnection, NoticesAPeerThatNowAnswersToAnotherQp) {
  must(qps.b.modify({.state = QpState::reset}));
  const Pair others{a.qp(), qps.b};
  connect(others);
  must(others.a.post_send({.opcode = Opcode::write}));
  ASSERT_EQ(a.next().status, Status::success);
  EXPECT_EQ(write(), Status::retries_exceeded);
}

TEST_F(WarmConnection, LeavesAMissingOrSmallReceiveToTheGeneralWay) {
  must(qps.a.post_send({.segments = a.at(0, 300)}));
  EXPECT_EQ(a.port().counters().at("sq_num_rnr"), 1U);
  b.receive(qps.b, 1, 1, 300);
  ASSERT_EQ(a.next().status, Status::success);
  b.receive(qps.b, 2, 1, 299);
  must(qps.a.post_send({.segments = a.at(0, 300)}));
  EXPECT_EQ(a.next().status, Status::remote_invalid_request);
  EXPECT_EQ(b.statuses(), (Statuses{Status::success, Status::local_length_error}));
}

TEST_F(WarmConnection, FollowsBothCqsThroughResizes) {
  std::uint64_t id = 0;
  for (const std::uint32_t entries : {4000, 7, 4000, 31}) {
    for (int i = 0; i < 5; ++i, ++id) {
      b.receive(qps.b, id, 1, 8);
      must(qps.a.post_send({.id = id, .segments = a.at(0, 8)}));
    }
    must(a.cq.resize(entries));
    must(b.cq.resize(entries));
    const Ids expected{id - 5, id - 4, id - 3, id - 2, id - 1};
    ASSERT_EQ(a.ids(), expected);
    ASSERT_EQ(b.ids(), expected);
  }
}

TEST(FastPath, AWriteThatTheQpForbidsTakesNothingFromItsSrq) {
  for (const bool warm : {false, true}) {
    const Testbed bed;
    const SharedReceiveQueue srq = must(bed.b.domain.create_srq({.requests = 4, .segments = 1}));
    const Pair qps{bed.a.qp(), must(bed.b.try_qp({.srq = srq}))};
    const Pair others{bed.a.qp(), must(bed.b.try_qp({.srq = srq}))};
    bed.connect(qps, {.access = Access::none});
    bed.connect(others);
    if (warm) {
      must(srq.post_receive({.id = 1}));
      must(qps.a.post_send({}));
      ASSERT_EQ(bed.a.statuses(), Statuses{Status::success});
      ASSERT_EQ(bed.b.ids(), Ids{1});
    }
    must(srq.post_receive({.id = 2}));
    must(qps.a.post_send({.opcode = Opcode::write_with_immediate,
                          .segments = bed.a.at(0, 8),
                          .remote = bed.b.memory.remote()}));
    EXPECT_EQ(bed.a.next().status, Status::remote_invalid_request);
    EXPECT_EQ(bed.b.ids(), Ids{});
    must(others.a.post_send({}));
    const Completion got = bed.b.next();
    EXPECT_EQ(std::tuple(got.id, got.status, got.qp),
              std::tuple(2, Status::success, others.b.number()));
  }
}

TEST_F(WarmConnection, OverrunsAFullCq) {
  must(b.cq.resize(3));
  b.receive(qps.b, 1, 4);
  for (int i = 0; i < 3; ++i) must(qps.a.post_send({.segments = a.at(0, 8)}));
  EXPECT_EQ(b.events(), Events{});
  must(qps.a.post_send({.segments = a.at(0, 8)}));
  EXPECT_EQ(b.events().at(0).type, EventType::cq_error);
}

/// Every model's decoder, and its completions inside every model's doorbell.
TEST(FastPath, CarriesEachShapeBetweenAnyTwoModelsForSeveralLaps) {
  constexpr std::array opcodes{Opcode::send, Opcode::write, Opcode::send_with_immediate,
                               Opcode::write_with_immediate, Opcode::read};
  const auto link_of = [](const std::string& one, const std::string& other) {
    return one == "mthca" || other == "mthca" ? LinkLayer::infiniband : LinkLayer::ethernet;
  };
  for (const auto& [from, to] :
       std::vector<std::pair<std::string, std::string>>{{"mlx4", "mlx4"},
                                                        {"qedr", "qedr"},
                                                        {"mthca", "mthca"},
                                                        {"rxe", "rxe"},
                                                        {"mlx5", "mlx5"},
                                                        {"mlx5", "mlx4"},
                                                        {"mthca", "mlx5"},
                                                        {"mlx4", "rxe"},
                                                        {"rxe", "qedr"},
                                                        {"qedr", "mlx4"},
                                                        {"mthca", "mlx4"},
                                                        {"mlx4", "mthca"}}) {
    SCOPED_TRACE(testing::Message() << from << " to " << to);
    const Testbed bed({.adapters = {{from, {link_of(from, to)}}, {to, {link_of(from, to)}}}});
    const Pair qps{must(bed.a.try_qp({.capacity = {16, 16, 2, 1}})), bed.b.qp()};
    bed.connect(qps, {.initiator_depth = 1, .responder_depth = 1});
    for (std::uint32_t id = 0; id < 600; ++id) {
      const Opcode opcode = opcodes[id % opcodes.size()];
      const std::uint32_t length = 2 + id % 47;
      const bool in_two_pieces = id % 7 == 0;
      const bool reads = opcode == Opcode::read;
      const bool one_sided = reads || opcode == Opcode::write;
      (reads ? bed.b : bed.a).write(0, pattern(length, id));
      if (!one_sided) must(qps.b.post_receive({.id = id, .segments = bed.b.at(0, 64)}));
      must(qps.a.post_send(
          {.id = id,
           .opcode = opcode,
           .segments = in_two_pieces ? std::vector{bed.a.at(0, 1)[0], bed.a.at(1, length - 1)[0]}
                                     : bed.a.at(0, length),
           .remote = bed.b.memory.remote(),
           .immediate = id}));
      ASSERT_EQ(bed.a.ids(), Ids{id});
      ASSERT_EQ((reads ? bed.a : bed.b).read(0, length), pattern(length, id));
      if (one_sided) continue;
      const Completion got = bed.b.next();
      ASSERT_EQ(std::tuple(got.id, got.status, got.length),
                std::tuple(id, Status::success, length));
      if (opcode == Opcode::send) continue;
      ASSERT_EQ(got.immediate, id);
    }
    EXPECT_NE(record_of(qps.a).sending.route.pairing, 0U);
  }
}

}  // namespace
}  // namespace softhca::testbed::fast_path_test
