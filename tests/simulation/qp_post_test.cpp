// Posting: every operation, the form of the entries, chains, and rings full of garbage.
#include <random>

#include "model/mlx4/formats.hpp"
#include "simulation/testbed.hpp"

namespace softhca::testbed::qp_post_test {
namespace {

namespace mlx4 = model::mlx4;

/// With whole messages, and packet by packet.
class Operations : public testing::TestWithParam<bool>, public Testbed {
 protected:
  Operations() : Testbed({.adapters = two_adapters().adapters, .single_packets = GetParam()}) {
    a.write(0, data);
  }

  [[nodiscard]] std::uint64_t word(const Node& node, std::size_t offset) const {
    return load<std::uint64_t>(&node.memory.bytes()[offset]);
  }

  static constexpr std::uint32_t size = 5001;
  const std::string data = pattern(size);
};

INSTANTIATE_TEST_SUITE_P(Bursts, Operations, testing::Bool(),
                         [](const auto& run) { return run.param ? "SinglePackets" : "Whole"; });

TEST_P(Operations, SendsArriveWithAndWithoutAnImmediateOnEachLink) {
  for (const QpType type : {QpType::rc, QpType::uc}) {
    for (const PortNumber port : {infiniband, ethernet}) {
      const Pair qps = pair(type, {.address = {.port = port}});
      b.write(size, std::string(std::size_t{2} * size, '\0'));
      b.receive(qps.b, 1, 2, size);
      must(qps.a.post_send({.id = 7, .segments = a.at(0, size)}));
      must(qps.a.post_send({.id = 8,
                            .opcode = Opcode::send_with_immediate,
                            .segments = a.at(0, size),
                            .immediate = 0x01020304}));
      EXPECT_EQ(a.ids(), (Ids{7, 8}));
      const Completion plain = b.next();
      EXPECT_TRUE(plain.is_receive);
      EXPECT_EQ(plain.qp, qps.b.number());
      EXPECT_EQ(plain.length, size);
      EXPECT_EQ(plain.immediate, std::nullopt);
      EXPECT_EQ(b.next().immediate, 0x01020304U);
      EXPECT_TRUE(b.read(size, std::size_t{2} * size) == data + data);
    }
  }
}

TEST_P(Operations, WritesLandAndOnlyOneWithAnImmediateTakesAReceive) {
  for (const QpType type : {QpType::rc, QpType::uc}) {
    const Pair qps = pair(type);
    b.write(0, std::string(std::size_t{2} * size, '\0'));
    must(qps.b.post_receive({.id = 5}));
    must(qps.a.post_send({1, Opcode::write, a.at(0, size), b.memory.remote()}));
    EXPECT_EQ(a.next().opcode, Opcode::write);
    EXPECT_EQ(b.ids(), Ids{});
    must(qps.a.post_send({.opcode = Opcode::write_with_immediate,
                          .segments = a.at(0, size),
                          .remote = b.memory.remote(size),
                          .immediate = 9}));
    EXPECT_EQ(a.next().opcode, Opcode::write_with_immediate);
    const Completion told = b.next();
    EXPECT_EQ(told.opcode, Opcode::write_with_immediate);
    EXPECT_EQ(told.immediate, 9U);
    EXPECT_EQ(told.length, size);
    EXPECT_TRUE(b.read(0, std::size_t{2} * size + 1) == data + data + '\0');
  }
}

TEST_P(Operations, ListsAreGatheredAndScatteredAndEmptyEntriesSkipped) {
  const QpOptions options{.capacity = {4, 4, 4, 4}};
  const Pair qps{must(a.try_qp(options)), must(b.try_qp(options))};
  connect(qps);
  const auto pieces = [](const Node& node, std::size_t base) {
    return std::vector{node.memory.segment(base + 3001, 2000), Segment{},
                       node.memory.segment(base + 3000, 1), node.memory.segment(base, 3000)};
  };
  must(qps.b.post_receive({1, b.at(0, size)}));
  must(qps.a.post_send({.segments = pieces(a, 0)}));
  EXPECT_TRUE(b.read(0, size) == data.substr(3001) + data[3000] + data.substr(0, 3000));

  must(qps.a.post_send({2, Opcode::read, pieces(a, 10000), b.memory.remote()}));
  EXPECT_TRUE(a.read(10000, size) == data);
  must(qps.a.post_receive({3, pieces(a, 20000)}));
  must(qps.b.post_send({.segments = b.at(0, size)}));
  EXPECT_TRUE(a.read(20000, size) == data);
  EXPECT_EQ(a.statuses(), Statuses(3, Status::success));
}

TEST_P(Operations, AtomicsReturnWhatWasThere) {
  const Pair qps = pair();
  const auto apply = [&](Opcode opcode, std::uint64_t compare, std::uint64_t operand) {
    must(qps.a.post_send({.opcode = opcode,
                          .segments = a.at(0, 8),
                          .remote = b.memory.remote(64),
                          .compare = compare,
                          .swap_or_add = operand}));
    EXPECT_EQ(a.next().opcode, opcode);
    return word(a, 0);
  };
  EXPECT_EQ(apply(Opcode::fetch_and_add, 0, 0x100000001), 0U);
  EXPECT_EQ(apply(Opcode::compare_and_swap, 1, 50), 0x100000001U);
  EXPECT_EQ(apply(Opcode::compare_and_swap, 0x100000001, 60), 0x100000001U);
  EXPECT_EQ(word(b, 64), 60U);
}

TEST_P(Operations, AReceiveThatIsTooSmallFailsBothEndsWithItsReason) {
  const Pair qps = pair();
  b.receive(qps.b, 1, 1, size - 1);
  must(qps.a.post_send({.segments = a.at(0, size)}));
  // A later packet must not displace the reason.
  const QueuePair late = a.qp();
  must(late.make_ready({.address = a_to_b(), .destination = qps.b.number()}));
  must(late.post_send({}));
  EXPECT_EQ(a.next().status, Status::remote_invalid_request);
  const Completion failed = b.next();
  EXPECT_EQ(failed.status, Status::local_length_error);
  EXPECT_EQ(as<reasons::ReceiveTooSmall>(failed.reason).needed, size);
}

class Posting : public Simulation {
 protected:
  static std::uint32_t word_at(const std::byte* entry, std::size_t offset) {
    return load<Be32>(entry + offset).get();
  }
  static std::vector<std::uint32_t> words_of(const QueuePair& qp, std::uint32_t index) {
    const std::byte* entry = view_of(record_of(qp).send_ring).entry(index);
    std::vector<std::uint32_t> words((word_at(entry, 4) & 0x3f) * std::size_t{4});
    for (std::size_t i = 0; i < words.size(); ++i) words[i] = word_at(entry, 4 * i);
    return words;
  }

  /// Has the driver post `count` requests, lets `rewrite` change them, and only then runs them.
  static void post_rewritten(const QueuePair& qp, std::uint64_t count,
                             const std::function<void(const adapter::RingView&)>& rewrite) {
    must(qp.modify({.state = QpState::sqd}));
    for (std::uint64_t id = 0; id < count; ++id) must(qp.post_send({.id = id}));
    rewrite(view_of(record_of(qp).send_ring));
    must(qp.modify({.state = QpState::rts}));
  }
};

TEST_F(Posting, AFencedRequestWaitsForEarlierReads) {
  const Pair qps = pair();
  b.write(0, "fresh");
  b.receive(qps.b);
  b.port().set_up(false);
  must(qps.a.post_send({1, Opcode::read, a.at(0, 5), b.memory.remote()}));
  must(qps.a.post_send({.id = 2, .opcode = Opcode::write}));
  must(qps.a.post_send({.id = 3, .segments = a.at(0, 5), .fenced = true}));
  EXPECT_EQ(qps.a.query().send_psn, Psn(2));
  b.port().set_up(true);
  fabric.run_until_idle();
  EXPECT_EQ(a.ids(), (Ids{1, 2, 3}));
  EXPECT_EQ(b.read(256, 5), "fresh");
}

TEST_F(Posting, AnEntryIsControlThenAddressAtomicOrDatagramThenDataInBigEndianUnits) {
  using Words = std::vector<std::uint32_t>;
  const Segment segment{0x1122334455667788, 8, Lkey{0xaabbcc00}};
  const Words data{8, 0xaabbcc00, 0x11223344, 0x55667788};
  const auto then_data = [&](Words words) {
    words.insert(words.end(), data.begin(), data.end());
    return words;
  };
  const RemotePlace remote{RemoteAddress{0x0102030405060708}, Rkey{0x0a0b0c0d}};
  const Pair qps = pair();
  must(qps.a.post_send({.opcode = Opcode::write_with_immediate,
                        .segments = {segment},
                        .remote = remote,
                        .immediate = 0xcafe,
                        .solicited = true,
                        .fenced = true}));
  EXPECT_EQ(words_of(qps.a, 0),
            then_data({0x09, 0x43, 0x0e, 0xcafe, 0x01020304, 0x05060708, 0x0a0b0c0d, 0}));
  must(qps.a.post_send({.opcode = Opcode::compare_and_swap,
                        .segments = {segment},
                        .remote = remote,
                        .compare = 5,
                        .swap_or_add = 6,
                        .signaled = false}));
  EXPECT_EQ(words_of(qps.a, 1),
            then_data({0x11, 4, 0, 0, 0x01020304, 0x05060708, 0x0a0b0c0d, 0, 0, 6, 0, 5}));

  const QueuePair ud = a.ready_qp({.type = QpType::ud});
  must(ud.post_send({.segments = {segment}, .to = {{1, Lid{0x1234}, 5}, Qpn{0x56}, Qkey{0x78}}}));
  EXPECT_EQ(words_of(ud, 0), then_data({0x0a, 5, 0x0c, 0, 0x01000000, 0x1234, 0, 0x50000000, 0, 0,
                                        0, 0, 0x56, 0x78, 0, 0}));
}

TEST_F(Posting, TheOwnershipBitFlipsOnEachLapAndEntriesAheadAreStamped) {
  const Pair qps{must(a.try_qp({.capacity = {4, 1, 12, 1}})), b.qp()};
  connect(qps);
  const adapter::RingView ring = view_of(record_of(qps.a).send_ring);
  ASSERT_EQ(ring.log_stride, 8);
  const SendRequest request{0, Opcode::write, std::vector(12, a.memory.segment(0, 1)),
                            b.memory.remote()};
  for (std::uint32_t index = 0; index < 3 * ring.count; ++index) {
    const std::uint32_t lap = index / ring.count % 2;
    EXPECT_NE(word_at(ring.entry(index), 0) >> 31, lap);
    for (std::uint32_t ahead = 0; ahead <= 2048 / 256; ++ahead) {
      for (const std::size_t line : {64, 128, 192}) {
        ASSERT_EQ(word_at(ring.entry(index + ahead), line), 0xffffffff) << index << '+' << ahead;
      }
    }
    must(qps.a.post_send(request));
    EXPECT_EQ(word_at(ring.entry(index), 0) >> 31, lap);
    EXPECT_EQ(a.statuses(), Statuses{Status::success});
  }
}

TEST_F(Posting, NothingOfAnEntryCountsUntilItsOwnershipBitIsWritten) {
  const Pair qps = pair();
  b.receive(qps.b);
  post_rewritten(qps.a, 1, [](const auto& ring) { *ring.entry(0) ^= std::byte{0x80}; });
  ring_doorbell(qps.a);
  EXPECT_EQ(b.ids(), Ids{});
  *view_of(record_of(qps.a).send_ring).entry(0) ^= std::byte{0x80};
  ring_doorbell(qps.a);
  EXPECT_EQ(b.ids(), Ids{1});
}

TEST_F(Posting, InlineDataIsSentButMayNotCrossACacheLine) {
  const std::string text = pattern(60);
  for (const std::uint32_t first : {44, 48}) {
    const Pair qps = pair();
    b.receive(qps.b);
    post_rewritten(qps.a, 1, [&](const adapter::RingView& ring) {
      std::byte* entry = ring.entry(0);
      entry[7] = std::byte{6};
      store(entry + 16, Be32(1U << 31 | first));
      std::memcpy(entry + 20, text.data(), 44);
      store(entry + 64, Be32(1U << 31 | 16));
      std::memcpy(entry + 68, text.data() + 44, 16);
    });
    EXPECT_EQ(a.next().status, first == 44 ? Status::success : Status::local_qp_operation_error);
    EXPECT_EQ(b.ids(), first == 44 ? Ids{1} : Ids{});
    EXPECT_EQ(b.read(256, 60), text);
  }
}

TEST_F(Posting, TheEngineStepsOverANoOpAndOverAnEntryOfSeveralStrides) {
  const Pair qps = pair(QpType::uc);
  a.write(0, "abcde");
  b.receive(qps.b, 1, 3);
  post_rewritten(qps.a, 4, [&](const adapter::RingView& ring) {
    ASSERT_EQ(ring.log_stride, 6);
    ring.entry(0)[3] = std::byte{0};
    ring.entry(1)[7] = std::byte{6};
    for (std::size_t i = 0; i < 5; ++i) {
      const Segment segment = a.memory.segment(4 - i, 1);
      store(ring.entry(1) + 16 * (i + 1), mlx4::DataSegment{1, raw(segment.key), segment.address});
    }
  });
  EXPECT_EQ(a.ids(), (Ids{0, 1, 3}));
  EXPECT_EQ(b.ids(), (Ids{1, 2}));
  EXPECT_EQ(b.read(256, 5), "edcba");

  must(qps.a.post_send({.opcode = Opcode::no_op}));
  EXPECT_EQ(a.next().opcode, Opcode::no_op);
  EXPECT_EQ(qps.a.query().send_psn, Psn(2));
}

TEST_F(Posting, AChainStopsAtTheFirstBadRequestNamesItAndThoseBeforeItGoOut) {
  const Pair qps = pair();
  const std::vector too_many(qps.a.capacity().send_segments + 1, a.memory.segment(0, 1));
  for (const SendRequest& bad :
       {SendRequest{.segments = too_many}, SendRequest{.opcode = Opcode{99}},
        SendRequest{.segments = a.at(0, 1U << 31)}}) {
    const std::array chain{SendRequest{1, Opcode::write}, SendRequest{2, Opcode::write}, bad,
                           SendRequest{4, Opcode::write}};
    const ChainResult result = qps.a.post_sends(chain);
    ASSERT_FALSE(result);
    EXPECT_EQ(result.error().index, 2U);
    EXPECT_EQ(result.error().reason.error_number(), EINVAL);
    EXPECT_EQ(a.ids(), (Ids{1, 2}));
  }
}

TEST_F(Posting, AFullSendQueueIsEnomemUntilACompletionHasBeenPolled) {
  const Pair qps = pair();
  const std::uint32_t depth = qps.a.capacity().send_requests;
  std::vector chain(depth + 1, SendRequest{.opcode = Opcode::write, .signaled = false});
  chain[depth - 1].signaled = true;
  for (int round = 0; round < 3; ++round) {
    const ChainResult result = qps.a.post_sends(chain);
    ASSERT_FALSE(result);
    EXPECT_EQ(result.error().index, depth);
    EXPECT_EQ(result.error().reason.error_number(), ENOMEM);
    EXPECT_EQ(errno_of(qps.a.post_send({})), ENOMEM);
    EXPECT_EQ(a.statuses(), Statuses{Status::success});
  }
}

TEST_F(Posting, AReceiveChainStopsTheSameWay) {
  const QueuePair qp = a.ready_qp({.type = QpType::ud, .capacity = {1, 4, 1, 1}});
  const SharedReceiveQueue srq = must(a.domain.create_srq({.requests = 3}));
  std::vector<ReceiveRequest> chain(5);
  chain[1].segments.resize(2);
  for (const ChainResult& result : {qp.post_receives(chain), srq.post_receives(chain)}) {
    EXPECT_EQ(result.error().index, 1U);
    EXPECT_EQ(as<reasons::AboveLimit>(result.error().reason).what, Quantity::receive_segments);
  }
  chain[1] = {};
  EXPECT_EQ(qp.post_receives(chain).error().index, 3U);
  EXPECT_EQ(srq.post_receives(chain).error().index, 2U);
  EXPECT_EQ(errno_of(qp.post_receive({})), ENOMEM);
}

TEST_F(Posting, SendsNeedRtsAndReceivesInitAndADatagramAValidAddress) {
  const QueuePair qp = a.qp(QpType::ud);
  EXPECT_TRUE(refusal(qp.post_receive({})).is<reasons::WrongCurrentState>());
  EXPECT_TRUE(refusal(qp.post_send({.to = to(qp)})).is<reasons::WrongCurrentState>());
  must(qp.make_ready({}));
  EXPECT_EQ(errno_of(qp.post_send({})), EINVAL);
  EXPECT_TRUE(refusal(qp.post_send({.to = {{ethernet}}})).is<reasons::GrhRequired>());
  must(qp.post_send({.to = to(qp, ethernet)}));
  EXPECT_TRUE(a.next().reason.is<reasons::PortsDiffer>());
}

TEST_F(Posting, AnOpcodeThatTheTypeLacksCompletesWithALocalQpOperationError) {
  for (const auto& [type, opcode] : {std::pair{QpType::uc, Opcode::read},
                                     {QpType::uc, Opcode::fetch_and_add},
                                     {QpType::ud, Opcode::write},
                                     {QpType::ud, Opcode::bind_window},
                                     {QpType::rc, Opcode::large_send},
                                     {QpType::raw_packet, Opcode::send_with_immediate}}) {
    const Pair qps = pair(type, {.address = {.port = ethernet}});
    const std::vector most(qps.a.capacity().send_segments, a.memory.segment(0, 4));
    must(qps.a.post_send({.opcode = opcode, .segments = most, .to = to(qps.b, ethernet)}));
    const Completion failed = a.next();
    EXPECT_EQ(failed.status, Status::local_qp_operation_error);
    EXPECT_EQ(as<reasons::OpcodeNotAllowed>(failed.reason).opcode, opcode);
  }
}

TEST_F(Posting, AShortReceiveListEndsWithTheInvalidKeyEntry) {
  const QueuePair qp = a.ready_qp({.type = QpType::ud, .capacity = {1, 2, 1, 2}});
  const adapter::RingView ring = view_of(record_of(qp).receive_ring);
  must(qp.post_receive({1, std::vector(2, a.memory.segment(0, 9))}));
  must(qp.post_receive({2, a.at(0, 9)}));
  EXPECT_EQ(word_at(ring.entry(0), 16 + 4), raw(a.memory.lkey()));
  EXPECT_EQ(word_at(ring.entry(1), 4), raw(a.memory.lkey()));
  EXPECT_EQ(word_at(ring.entry(1), 16), 0U);
  EXPECT_EQ(word_at(ring.entry(1), 16 + 4), 0x100U);
}

TEST_F(Posting, TheDoorbellRecordHoldsTheLow16BitsOfTheCountOfReceives) {
  const SharedReceiveQueue srq = must(a.domain.create_srq({.requests = 5}));
  const Pair qps{must(a.try_qp({.srq = srq})), b.qp()};
  connect(qps);
  const adapter::RingView ring = view_of(record_of(qps.b).receive_ring);
  SendRequest send;
  ReceiveRequest receive;
  // The send queue's and the SRQ's counts go round with it.
  for (std::uint32_t count = 1; count <= 0x10000 + 5; ++count) {
    send.id = receive.id = count;
    const bool posted = qps.b.post_receive(receive) && srq.post_receive(receive) &&
                        qps.a.post_send(send) && qps.b.post_send(send);
    ASSERT_TRUE(posted);
    ASSERT_EQ(word_at(ring.record, 0), count % 0x10000);
    for (const Node* node : {&a, &a, &b, &b}) ASSERT_EQ(node->cq.poll().value().id, count);
  }
}

/// Each seed spoils the rings of one connection in its own domain, beside one that must not notice.
class HostileRings : public Simulation {
 protected:
  static constexpr std::uint32_t seeds = 400;

  void spoil(std::byte* bytes, std::size_t size) {
    const std::size_t changes = random() % 4 == 0 ? size : 1 + size / 64;
    for (std::size_t i = 0; i < changes; ++i) {
      std::byte& byte = bytes[random() % size];
      byte = random() % 2 == 0 ? static_cast<std::byte>(random())
                               : byte ^ static_cast<std::byte>(1 << random() % 8);
    }
  }

  void spoil(const adapter::Ring& ring, std::uint32_t entries) {
    if (ring.count == 0) return;
    spoil(view_of(ring).entries, std::size_t{std::min(entries, ring.count)} << ring.log_stride);
    if (ring.record != 0 && random() % 4 == 0) spoil(view_of(ring).record, ring.record_size);
  }

  /// True if the sender has failed.
  bool run_spoilt(QpType type) {
    const PortNumber port = type == QpType::raw_packet || random() % 2 == 0 ? ethernet : infiniband;
    const SharedReceiveQueue srq =
        random() % 2 == 0 ? must(victim.domain.create_srq({8, 3})) : SharedReceiveQueue{};
    const auto create = [&](const Node& node, const SharedReceiveQueue& shared) {
      return must(node.try_qp({.type = type,
                               .srq = shared,
                               .capacity = {8, shared ? 0U : 8U, 2, 2},
                               .port = port,
                               .large_send = type == QpType::ud}));
    };
    const Pair qps{create(villain, {}), create(victim, srq)};
    connect(qps,
            {.address = {.port = port}, .qkey = test_qkey, .retry_count = 1, .rnr_retry_count = 1});
    const Flow flow = type == QpType::raw_packet ? must(qps.b.steer({.port = port})) : Flow{};
    const Window window = must(villain.domain.create_window(WindowType::two));

    const bool can_pause = type != QpType::raw_packet;
    if (can_pause) must(qps.a.modify({.state = QpState::sqd}));
    for (std::uint64_t id = 0; id < 8; ++id) {
      const ReceiveRequest receive{id, victim.at(0, 4096)};
      must(srq ? srq.post_receive(receive) : qps.b.post_receive(receive));
      const auto opcode = random() % 2 == 0 ? Opcode::send : static_cast<Opcode>(random() % 12);
      const SendRequest request{.opcode = can_pause && !is_special(type) ? opcode : Opcode::send,
                                .segments = villain.at(0, transport::is_atomic(opcode) ? 8 : 3000),
                                .remote = victim.memory.remote(),
                                .to = to(qps.b, port),
                                .bind = window.binding(villain.memory, 0, 64, remote_access),
                                .large_send = {bytes_of_text("header"), 1000}};
      must(qps.a.post_send(request));
    }
    spoil(record_of(qps.a).send_ring, random() % 4 == 0 || !can_pause ? UINT32_MAX : 8);
    if (random() % 2 == 0)
      spoil(srq ? srq.state().get().record().ring : record_of(qps.b).receive_ring, 8);
    if (can_pause) must(qps.a.modify({.state = QpState::rts}));
    ring_doorbell(qps.a);
    // An entry that is already under way can be spoilt too.
    spoil(record_of(qps.a).send_ring, 8);
    EXPECT_TRUE(fabric.run_until_idle());
    const bool failed = qps.a.query().state != QpState::rts;
    static_cast<void>(villain.completions());
    static_cast<void>(victim.completions());
    return failed;
  }

  std::mt19937 random;
  const Node villain{a.adapter};
  const Node victim{b.adapter};
};

TEST_F(HostileRings, GarbageEntriesFailOnlyTheirOwnQp) {
  const Pair bystanders = pair();
  const std::string untouched = pattern(Node::memory_size);
  a.write(0, untouched);
  b.write(0, untouched);
  const Usage before = a.adapter.usage();
  std::uint32_t failures = 0;
  for (std::uint32_t seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(seed);
    random.seed(seed);
    constexpr std::array types{QpType::rc, QpType::uc, QpType::ud, QpType::gsi, QpType::raw_packet};
    failures += run_spoilt(types[seed % types.size()]) ? 1 : 0;
    must(bystanders.a.post_send({seed, Opcode::write, a.at(0, 64), b.memory.remote()}));
    ASSERT_EQ(a.statuses(), Statuses{Status::success});
  }
  EXPECT_GT(failures, seeds / 2);
  EXPECT_TRUE(a.read(0, untouched.size()) == untouched);
  EXPECT_TRUE(b.read(0, untouched.size()) == untouched);
  EXPECT_EQ(a.adapter.usage(), before);
}

TEST_F(HostileRings, AGarbageConsumerIndexCanOnlyOverrunItsOwnCq) {
  const Pair bystanders = pair();
  const CompletionQueue cq = must(a.adapter.create_cq({.entries = 3}));
  const QueuePair qp = a.ready_qp({.type = QpType::ud, .send_cq = cq});
  store(view_of(cq.state().get().record().ring).record, Be32(0x123456));
  must(qp.post_send({.to = to(qp)}));
  EXPECT_EQ(a.events(), (Events{{.type = EventType::cq_error, .cq = cq.number()},
                                {EventType::qp_fatal, qp.number()}}));
  must(bystanders.a.post_send({.opcode = Opcode::write}));
  EXPECT_EQ(a.next().status, Status::success);
}

}  // namespace
}  // namespace softhca::testbed::qp_post_test
