// Creating and destroying queue pairs: types, sizes, numbers, and what a failure leaves behind.
#include <fcntl.h>
#include <rdma/mlx4-abi.h>

#include "simulation/testbed.hpp"

namespace softhca::testbed::qp_create_test {
namespace {

class Creation : public Simulation {
 protected:
  [[nodiscard]] adapter::Adapter& hardware() const { return a.adapter.state().adapter; }

  [[nodiscard]] QueuePair sized(QpType type, const QpCapacity& capacity) const {
    return must(a.try_qp({.type = type, .capacity = capacity, .port = infiniband}));
  }

  /// What the model makes of a provider's command.
  [[nodiscard]] Result<adapter::QpLayout> user_layout(const QpCapacity& capacity,
                                                      std::uint8_t log_count = 6,
                                                      std::uint8_t log_stride = 6) const {
    const mlx4_ib_create_qp command{.buf_addr = 0x10000,
                                    .db_addr = 0x8000,
                                    .log_sq_bb_count = log_count,
                                    .log_sq_stride = log_stride};
    return hardware().model().qp_layout({QpType::rc, capacity}, bytes_in(command));
  }

  /// Fails each allocation step of `create` in turn. Returns how many steps it has.
  template <class Create>
  std::uint32_t fail_each_step(Create create) {
    const Usage before = a.adapter.usage();
    for (std::uint32_t step = 1;; ++step) {
      a.adapter.fail_allocation(step);
      const int error = errno_of(create());
      a.adapter.fail_allocation(0);
      EXPECT_EQ(a.adapter.usage(), before) << "step " << step;
      if (error == 0) return step - 1;
      EXPECT_EQ(error, ENOMEM) << "step " << step;
      if (error != ENOMEM) return 0;
    }
  }
};

TEST_F(Creation, RcUcAndUdQpsStartInResetWithNumbersOfTheirOwn) {
  std::set<Qpn> numbers;
  for (const QpType type : {QpType::rc, QpType::uc, QpType::ud}) {
    const QueuePair qp = a.qp(type);
    EXPECT_EQ(qp.type(), type);
    EXPECT_EQ(qp.query().state, QpState::reset);
    EXPECT_TRUE(numbers.insert(qp.number()).second);
  }
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType{7}})), EOPNOTSUPP);
}

TEST_F(Creation, EachPortHasOneQp0AndOneQp1) {
  QueuePair smi = must(a.try_qp({.type = QpType::smi, .port = infiniband}));
  const QueuePair gsi = must(a.try_qp({.type = QpType::gsi, .port = infiniband}));
  const QueuePair other_gsi = must(a.try_qp({.type = QpType::gsi, .port = ethernet}));
  EXPECT_EQ(smi.number(), Qpn{0});
  EXPECT_EQ(gsi.number(), Qpn{1});
  EXPECT_EQ(other_gsi.number(), Qpn{1});
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::smi, .port = infiniband})), EBUSY);
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::gsi, .port = ethernet})), EBUSY);
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::smi, .port = ethernet})), EINVAL);
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::gsi, .port = 0})), EINVAL);
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::gsi, .port = 3})), EINVAL);
  smi = {};
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::smi, .port = infiniband})), 0);
}

TEST_F(Creation, AUserWhoAsksForASpecialQpGetsEinval) {
  adapter::Context user(hardware(), fabric.state().core().self(), adapter::Privilege::user);
  for (const QpType type : {QpType::smi, QpType::gsi}) {
    const auto qp = user.create<adapter::QueuePair>(adapter::QpOptions{.type = type, .port = 1});
    EXPECT_TRUE(refusal(qp).is<reasons::PrivilegedOnly>());
    EXPECT_EQ(errno_of(qp), EINVAL);
  }
}

TEST_F(Creation, AReceiveQueueRoundsUpToPowersOfTwoAndZeroBecomesOne) {
  const QpCapacity odd = sized(QpType::rc, {1, 100, 1, 3}).capacity();
  EXPECT_EQ(odd.receive_requests, 128U);
  EXPECT_EQ(odd.receive_segments, 4U);
  const QpCapacity none = sized(QpType::rc, {}).capacity();
  EXPECT_EQ(none.receive_requests, 1U);
  EXPECT_EQ(none.receive_segments, 1U);
}

TEST_F(Creation, InAUsersCommandAReceiveQueueOfZeroOrAboveTheLimitsIsEinval) {
  EXPECT_EQ(must(user_layout({1, 100, 1, 3})).granted, (QpCapacity{1, 128, 1, 4}));
  for (const QpCapacity& bad : {QpCapacity{1, 0, 1, 1}, QpCapacity{1, 1, 1, 0},
                                QpCapacity{1, 16352, 1, 1}, QpCapacity{1, 1, 1, 33}}) {
    EXPECT_EQ(errno_of(user_layout(bad)), EINVAL);
  }
}

TEST_F(Creation, EachSizeCanReachItsLimitAndOneMoreIsRefusedWithBothNumbers) {
  const AdapterLimits limits = a.adapter.limits();
  const QpCapacity most{limits.qp_requests, limits.qp_requests, limits.segments, limits.segments};
  const QpCapacity granted = sized(QpType::rc, most).capacity();
  for (const auto& [field, what] :
       {std::pair{&QpCapacity::send_requests, Quantity::send_requests},
        std::pair{&QpCapacity::receive_requests, Quantity::receive_requests},
        std::pair{&QpCapacity::send_segments, Quantity::send_segments},
        std::pair{&QpCapacity::receive_segments, Quantity::receive_segments}}) {
    EXPECT_GE(granted.*field, most.*field);
    QpCapacity more = most;
    ++(more.*field);
    const auto above = as<reasons::AboveLimit>(refusal(a.try_qp({.capacity = more})));
    EXPECT_EQ(above.what, what);
    EXPECT_EQ(above.asked, more.*field);
    EXPECT_EQ(above.limit, most.*field);
  }
  EXPECT_EQ(errno_of(a.try_qp({.capacity = {.inline_bytes = UINT32_MAX}})), EINVAL);
  EXPECT_EQ(errno_of(a.adapter.create_cq({.entries = limits.cq_entries + 1})), EINVAL);
  EXPECT_EQ(errno_of(a.adapter.create_cq({.entries = 0})), EINVAL);
  EXPECT_EQ(must(a.domain.create_srq({limits.srq_requests, limits.srq_segments})).requests(),
            limits.srq_requests);
  EXPECT_EQ(errno_of(a.domain.create_srq({.requests = limits.srq_requests + 1})), EINVAL);
  EXPECT_EQ(errno_of(a.domain.create_srq({.segments = limits.srq_segments + 1})), EINVAL);
}

TEST_F(Creation, AQpOnASharedReceiveQueueHasNoneOfItsOwn) {
  const QueuePair qp = a.ready_qp({.type = QpType::ud, .srq = must(a.domain.create_srq())});
  EXPECT_EQ(qp.capacity().receive_requests, 0U);
  EXPECT_EQ(qp.capacity().receive_segments, 0U);
  EXPECT_EQ(errno_of(qp.post_receive({})), EINVAL);
}

TEST_F(Creation, AUsersSendQueueHasTheProvidersGeometryWithinTheLimits) {
  const adapter::Ring ring = must(user_layout({1, 1, 1, 1}, 14, 10)).send;
  EXPECT_EQ(ring.count, 16384U);
  EXPECT_EQ(ring.log_stride, 10);
  EXPECT_EQ(errno_of(user_layout({1, 1, 1, 1}, 15, 6)), EINVAL);
  EXPECT_EQ(errno_of(user_layout({1, 1, 1, 1}, 255, 6)), EINVAL);
  EXPECT_EQ(errno_of(user_layout({1, 1, 1, 1}, 6, 11)), EINVAL);
  EXPECT_EQ(errno_of(user_layout({1, 1, 1, 1}, 6, 5)), EINVAL);
}

TEST_F(Creation, TheStrideHoldsTheFixedSegmentsAndTheLargerOfGatherListAndInlineData) {
  struct Case {
    QpType type;
    std::uint32_t segments, inline_bytes, stride, granted_segments;
  };
  for (const Case& c : {Case{QpType::uc, 2, 0, 64, 2}, Case{QpType::uc, 3, 0, 128, 6},
                        Case{QpType::uc, 1, 28, 64, 2}, Case{QpType::uc, 1, 29, 128, 6},
                        Case{QpType::rc, 4, 0, 128, 4}, Case{QpType::rc, 5, 0, 256, 12},
                        Case{QpType::ud, 4, 0, 128, 4}, Case{QpType::ud, 1, 500, 1024, 32},
                        Case{QpType::raw_packet, 0, 0, 64, 3}, Case{QpType::gsi, 1, 0, 256, 7}}) {
    const QueuePair qp = sized(c.type, {1, 1, c.segments, 1, c.inline_bytes});
    EXPECT_EQ(1U << record_of(qp).send_ring.log_stride, c.stride);
    EXPECT_EQ(qp.capacity().send_segments, c.granted_segments);
    EXPECT_EQ(qp.capacity().inline_bytes, 0U) << "inline data is for users only";
  }
}

TEST_F(Creation, ASendQueueHasTwoKibAndOneEntryOfHeadroom) {
  const QueuePair fits = sized(QpType::uc, {31, 1, 1, 1});
  EXPECT_EQ(record_of(fits).send_ring.count, 64U);
  EXPECT_EQ(fits.capacity().send_requests, 64U - (2048 / 64 + 1));
  EXPECT_EQ(sized(QpType::uc, {32, 1, 1, 1}).capacity().send_requests, 128U - 33);
  EXPECT_EQ(sized(QpType::rc, {32, 1, 32, 1}).capacity().send_requests, 64U - 3);
}

TEST_F(Creation, SpecialQpsNeedTwoMoreGatherEntries) {
  const std::uint32_t most = a.adapter.limits().segments - 2;
  EXPECT_EQ(sized(QpType::gsi, {1, 1, most, 1}).capacity().send_segments, most);
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::gsi, .capacity = {1, 1, most + 1, 1}, .port = 1})),
            EINVAL);
}

TEST_F(Creation, TheQueueWithTheLargerStrideComesFirstInTheBuffer) {
  const QueuePair narrow = sized(QpType::uc, {1, 8, 1, 4});
  EXPECT_EQ(record_of(narrow).receive_ring.entries, record_of(narrow).send_ring.entry_range().end);
  const QueuePair wide = sized(QpType::uc, {1, 8, 1, 8});
  EXPECT_EQ(record_of(wide).send_ring.entries, record_of(wide).receive_ring.entry_range().end);
}

TEST_F(Creation, SignalAllOrSignalOnRequestIsFixedAtCreation) {
  for (const bool signal_all : {false, true}) {
    const Pair qps{must(a.try_qp({.signal_all = signal_all})), b.qp()};
    must(qps.a.modify({.state = QpState::reset}));
    connect(qps);
    must(qps.a.post_send({.id = 1, .opcode = Opcode::write, .signaled = false}));
    must(qps.a.post_send({.id = 2, .opcode = Opcode::write}));
    EXPECT_EQ(a.ids(), (signal_all ? Ids{1, 2} : Ids{2}));
    EXPECT_EQ(qps.a.query().signal_all, signal_all);
  }
}

TEST_F(Creation, AFailureAtAnyAllocationStepOfAQpLeaksNothing) {
  const SharedReceiveQueue srq = must(a.domain.create_srq());
  const QpNumberRange range = must(a.adapter.reserve_qp_numbers(4));
  const XrcDomain xrc = must(a.adapter.create_xrc_domain());
  // The buffer, the object, the number and the context memory.
  for (const QpOptions& options :
       {QpOptions{}, QpOptions{.type = QpType::uc}, QpOptions{.type = QpType::ud, .srq = srq},
        QpOptions{.type = QpType::raw_packet}, QpOptions{.type = QpType::xrc_initiator},
        QpOptions{.type = QpType::ud, .network_interface = true}}) {
    EXPECT_EQ(fail_each_step([&] { return a.try_qp(options); }), 4U);
  }
  EXPECT_EQ(fail_each_step([&] { return a.try_qp({.type = QpType::smi, .port = 1}); }), 3U);
  EXPECT_EQ(fail_each_step([&] { return a.try_qp({.numbers = range}); }), 3U);
  EXPECT_EQ(fail_each_step([&] { return xrc.create_target(); }), 3U);
  const QueuePair target = must(xrc.create_target());
  EXPECT_EQ(fail_each_step([&] { return xrc.open_target(target.number()); }), 1U);
}

TEST_F(Creation, AFailureAtAnyAllocationStepOfTheOtherObjectsLeaksNothing) {
  const XrcDomain xrc = must(a.adapter.create_xrc_domain());
  const UniqueFd file = must(make_shared_file("xrc", 0));
  const QueuePair raw_qp = a.qp(QpType::raw_packet);
  const QueuePair ud = a.qp(QpType::ud);
  const Gid group{{0xff, 1}};
  EXPECT_EQ(fail_each_step([&] { return a.adapter.create_domain(); }), 2U);
  EXPECT_EQ(fail_each_step([&] { return a.adapter.open_xrc_domain(file.get(), O_CREAT); }), 2U);
  EXPECT_EQ(fail_each_step([&] { return a.adapter.create_cq(); }), 5U);
  EXPECT_EQ(fail_each_step([&] { return a.adapter.reserve_qp_numbers(8, 8); }), 1U);
  EXPECT_EQ(fail_each_step([&] { return a.domain.allocate(100); }), 4U);
  EXPECT_EQ(fail_each_step([&] { return a.domain.register_memory(b.memory.bytes()); }), 3U);
  EXPECT_EQ(fail_each_step([&] { return a.domain.create_window(WindowType::two); }), 3U);
  EXPECT_EQ(fail_each_step([&] { return a.domain.create_srq(); }), 4U);
  EXPECT_EQ(fail_each_step([&] { return a.domain.create_srq({.xrc_domain = xrc, .cq = a.cq}); }),
            4U);
  EXPECT_EQ(fail_each_step([&] { return raw_qp.steer({.port = ethernet}); }), 2U);
  EXPECT_EQ(fail_each_step([&] { return a.cq.resize(a.cq.capacity()); }), 1U);
  EXPECT_EQ(
      fail_each_step([&] { return ud.attach(group).and_then([&] { return ud.detach(group); }); }),
      1U);
}

TEST_F(Creation, ObjectsOfAnotherAdapterAndMissingOnesAreRefused) {
  const Usage before = a.adapter.usage();
  EXPECT_EQ(as<reasons::NoSuchObject>(refusal(a.domain.create_qp({}))).what,
            ObjectKind::completion_queue);
  EXPECT_EQ(errno_of(a.try_qp({.receive_cq = b.cq})), EINVAL);
  EXPECT_EQ(errno_of(a.try_qp({.srq = must(b.domain.create_srq())})), EINVAL);
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::xrc_target})), EINVAL);
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::rc, .large_send = true})), EINVAL);
  EXPECT_EQ(errno_of(a.domain.create_srq({.cq = a.cq})), EINVAL);
  EXPECT_EQ(a.adapter.usage(), before);
}

using Destruction = Simulation;

TEST_F(Destruction, WorksFromAnyState) {
  const Usage before = a.adapter.usage();
  const std::vector<QpChange> steps{
      {.state = QpState::init, .pkey_index = 0, .port = infiniband, .qkey = test_qkey},
      {.state = QpState::rtr},
      {.state = QpState::rts, .send_psn = Psn()},
      {.state = QpState::sqd},
      {.state = QpState::error}};
  for (std::size_t count = 0; count <= steps.size(); ++count) {
    const QueuePair qp = a.qp(QpType::ud);
    for (const QpChange& step : std::span(steps).first(count)) must(qp.modify(step));
  }
  {
    const QueuePair qp = a.ready_qp({.type = QpType::ud});
    must(qp.post_send({.segments = {{1, 1, Lkey{1}}}, .to = to(qp)}));
    EXPECT_EQ(qp.query().state, QpState::sqe);
  }
  EXPECT_EQ(a.adapter.usage(), before);
  EXPECT_TRUE(fabric.run_until_idle());
}

TEST_F(Destruction, RemovesThatQpsEntriesFromBothCqsAndKeepsTheOthersInOrder) {
  const CompletionQueue receives = must(a.adapter.create_cq({.entries = 7}));
  const QpOptions options{.type = QpType::ud, .receive_cq = receives};
  const Address self = must(a.port().address_of(a.port()));
  // Often enough for the small CQ to wrap at each place.
  for (int round = 0; round < 9; ++round) {
    std::array qps{a.ready_qp(options), a.ready_qp(options)};
    for (std::uint64_t id = 1; id <= 5; ++id) {
      const QueuePair& qp = qps[id % 2];
      a.receive(qp, id);
      must(qp.post_send({.id = 10 + id, .to = {self, qp.number()}}));
    }
    qps[1] = {};
    EXPECT_EQ(a.ids(), (Ids{12, 14}));
    EXPECT_EQ(receives.poll()->id, 2U);
    EXPECT_EQ(receives.poll()->id, 4U);
    EXPECT_FALSE(receives.poll());
  }
}

TEST_F(Destruction, GivesTheSrqEntriesOfItsCompletionsBack) {
  const SharedReceiveQueue srq = must(b.domain.create_srq({.requests = 3}));
  const QueuePair sender = a.ready_qp({.type = QpType::ud});
  for (int round = 0; round < 5; ++round) {
    const QueuePair receiver = b.ready_qp({.type = QpType::ud, .srq = srq});
    for (int i = 0; i < 3; ++i) must(srq.post_receive({1, b.at(0, 64)}));
    for (int i = 0; i < 3; ++i) must(sender.post_send({.to = to(receiver)}));
    EXPECT_EQ(errno_of(srq.post_receive({})), ENOMEM);
  }
  EXPECT_EQ(b.ids(), Ids{});
}

TEST(DestructionInFlight, GivesBackTheSrqEntryOfAMessageThatHadOnlyBegun) {
  const Testbed bed(two_adapters({}, 1));
  const SharedReceiveQueue srq = must(bed.b.domain.create_srq({.requests = 1}));
  for (const bool by_reset : {false, true, false}) {
    const Pair qps{bed.a.qp(), must(bed.b.try_qp({.srq = srq}))};
    bed.connect(qps);
    must(srq.post_receive({1, bed.b.at(0, 4096)}));
    must(qps.a.post_send({.segments = bed.a.at(0, 4096)}));
    EXPECT_EQ(qps.b.query().receive_psn, Psn(1));
    if (by_reset) must(qps.b.modify({.state = QpState::reset}));
  }
  must(srq.post_receive({}));
  EXPECT_EQ(errno_of(srq.post_receive({})), ENOMEM) << "nor was it given back twice";
}

TEST_F(Destruction, LeavesNoEventBehind) {
  for (const bool already_queued : {false, true}) {
    Pair qps = pair();
    must(qps.a.post_send({.opcode = Opcode::write, .segments = a.at(0, 1)}));
    EXPECT_EQ(qps.b.query().state, QpState::error);
    if (already_queued) fabric.run_until_idle();
    qps.b = {};
    EXPECT_EQ(b.events(), Events{});
  }
}

TEST_F(Destruction, WaitsForWhoeverIsAtWorkOnTheQp) {
  const Usage before = a.adapter.usage();
  QueuePair qp = a.qp();
  {
    const Locked executor(record_of(qp).receiving.lock, a.adapter.state().adapter.site().locker);
    EXPECT_TRUE(refusal(qp.modify({.state = QpState::error})).is<reasons::Busy>());
    qp = {};
    fabric.advance(5ms);
    EXPECT_EQ(a.adapter.usage().qps, 1U);
    EXPECT_GT(a.adapter.usage().allocated_bytes, before.allocated_bytes);
  }
  EXPECT_TRUE(fabric.run_until_idle());
  EXPECT_EQ(a.adapter.usage(), before);
}

using Numbers = Creation;

TEST_F(Numbers, AnAlignedRangeCanBeReservedUsedAndReleased) {
  const QueuePair earlier = a.qp();
  QpNumberRange range = must(a.adapter.reserve_qp_numbers(5, 256));
  const std::uint32_t first = raw(range.first());
  EXPECT_EQ(first % 256, 0U);
  QueuePair qp = must(a.try_qp({.numbers = range, .number_offset = 4}));
  EXPECT_EQ(qp.number(), Qpn{first + 4});
  EXPECT_EQ(errno_of(a.try_qp({.numbers = range, .number_offset = 4})), EBUSY);
  EXPECT_EQ(errno_of(a.try_qp({.numbers = range, .number_offset = 5})), EINVAL);
  EXPECT_EQ(a.qp().number(), Qpn{first + 5});
  EXPECT_EQ(errno_of(a.adapter.reserve_qp_numbers(0)), EINVAL);
  EXPECT_EQ(errno_of(a.adapter.reserve_qp_numbers(1, 3)), EINVAL);

  range = {};
  EXPECT_EQ(a.adapter.usage().qp_numbers, 6U);
  qp = {};
  EXPECT_EQ(a.adapter.usage().qp_numbers, 1U);
}

TEST_F(Numbers, ARangeOnTheSecondAdapterNamesItsQpsToo) {
  const QpNumberRange range = must(b.adapter.reserve_qp_numbers(2, 2));
  EXPECT_EQ(must(b.try_qp({.numbers = range})).number(), range.first());
}

TEST_F(Numbers, ReuseIsRoundRobinSoThatALatePacketMeetsNoNewQp) {
  Pair qps = pair(QpType::rc, {.retry_count = 0});
  const Qpn gone = qps.b.number();
  qps.b = {};
  qps.b = b.qp();
  EXPECT_EQ(qps.b.number(), Qpn{raw(gone) + 1});
  must(qps.a.post_send({}));
  EXPECT_EQ(a.next().status, Status::retries_exceeded);
  EXPECT_EQ(as<reasons::NoSuchQp>(qps.a.diagnose().last_drop).qp, gone);
}

TEST_F(Numbers, ExhaustionIsEnomemAndTheSearchWrapsAround) {
  QueuePair first = a.qp();
  const Qpn number = first.number();
  const QpNumberRange rest = must(a.adapter.reserve_qp_numbers(hardware().qp_numbers.size() - 1));
  EXPECT_TRUE(refusal(a.try_qp({})).is<reasons::Exhausted>());
  EXPECT_EQ(errno_of(a.adapter.reserve_qp_numbers(1)), ENOMEM);
  first = {};
  EXPECT_EQ(a.qp().number(), number);
}

TEST_F(Numbers, FirmwareAndSpecialQpsLieAtTheBottomAndOtherRegionsAtTheTopLargestFirst) {
  const QueuePair smi = must(a.try_qp({.type = QpType::smi, .port = infiniband}));
  const QueuePair gsi = must(a.try_qp({.type = QpType::gsi, .port = ethernet}));
  const QpNumberRange all = must(a.adapter.reserve_qp_numbers(hardware().qp_numbers.size()));
  const std::uint32_t block = record_of(smi).identity;
  EXPECT_EQ(block, 64U);
  EXPECT_EQ(record_of(gsi).identity / 8, block / 8);
  EXPECT_EQ(raw(all.first()), block + 8);
  EXPECT_EQ(raw(all.first()) + all.size(), (1U << 17) - 512 - 256);
  EXPECT_EQ(must(a.try_qp({.type = QpType::ud, .network_interface = true})).number(),
            Qpn{(1U << 17) - 512});
}

TEST_F(Numbers, ReleasingAReservedNumberDoesNothing) {
  adapter::NumberPool& pool = hardware().qp_numbers;
  const QpNumberRange all = must(a.adapter.reserve_qp_numbers(pool.size()));
  pool.release(0, raw(all.first()));
  pool.release(raw(all.first()) + all.size(), 768);
  EXPECT_EQ(pool.taken(), pool.size());
  EXPECT_EQ(errno_of(a.try_qp({})), ENOMEM);
}

TEST_F(Numbers, ContextMemoryIsTakenOnFirstUseAndGivenBackAfterItsLastQp) {
  constexpr std::uint64_t slack = 256 << 10;
  const adapter::SharedFabric& shared = hardware().site().fabric;
  const Usage before = a.adapter.usage();
  const std::uint64_t idle = shared.resident_bytes();
  EXPECT_LT(idle, slack);

  std::vector<QueuePair> qps;
  for (int i = 0; i < 2000; ++i) {
    qps.push_back(a.ready_qp({.type = QpType::ud, .capacity = {}}));
  }
  EXPECT_GT(shared.resident_bytes(), idle + 2000 * 1024);
  qps.clear();
  fabric.run_until_idle();
  EXPECT_LT(shared.resident_bytes(), idle + slack);
  EXPECT_EQ(a.adapter.usage(), before);
}

TEST_F(Numbers, EventsFindTheirQpByNumberAndOneForAnUnknownNumberIsDropped) {
  const std::array qps{a.qp(), a.qp(), a.qp()};
  adapter::AdapterState& state = hardware().state();
  for (adapter::QpRecord* record : {&record_of(qps[1]), &state.qps[5000]}) {
    record->connection.raise(EventType::qp_fatal);
    hardware().site().attend(state, *record);
  }
  EXPECT_EQ(a.events(), (Events{{EventType::qp_fatal, qps[1].number()}}));
}

TEST_F(Numbers, OneCallTakesAQpOfAnyTypeFromResetToRts) {
  const XrcDomain xrc = must(a.adapter.create_xrc_domain());
  for (const QpType type : {QpType::smi, QpType::gsi, QpType::rc, QpType::uc, QpType::ud,
                            QpType::raw_packet, QpType::xrc_initiator, QpType::xrc_target}) {
    const QueuePair qp = type == QpType::xrc_target ? must(xrc.create_target()) : sized(type, {});
    must(qp.make_ready({.address = a_to_b(type == QpType::raw_packet ? ethernet : infiniband)}));
    EXPECT_EQ(qp.query().state, QpState::rts);
    EXPECT_TRUE(refusal(qp.make_ready({})).is<reasons::WrongCurrentState>());
    EXPECT_EQ(qp.query().state, QpState::rts);
  }
}

TEST_F(Numbers, IfThatCallFailsHalfWayTheQpIsInResetAgain) {
  const QueuePair qp = a.qp();
  const Result<> readied = qp.make_ready({.address = a_to_b(ethernet), .initiator_depth = 200});
  EXPECT_EQ(as<reasons::AboveLimit>(refusal(readied)).what, Quantity::initiator_depth);
  EXPECT_EQ(qp.query().state, QpState::reset);
  EXPECT_TRUE(a.port(ethernet).mac_references().empty());
}

}  // namespace
}  // namespace softhca::testbed::qp_create_test
