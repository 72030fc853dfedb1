// The embedded API itself: lifetimes, clocks, completion queues, regions and windows.
#include <random>

#include "simulation/testbed.hpp"

namespace softhca::testbed::embedded_api_test {
namespace {

TEST(Fabrics, BadOptionsAreRefused) {
  EXPECT_EQ(errno_of(Fabric::create({.adapters = {}})), EINVAL);
  EXPECT_EQ(errno_of(Fabric::create({.adapters = {{"unheard of"}}})), EINVAL);
  EXPECT_EQ(errno_of(Fabric::create(two_adapters(std::vector(3, LinkLayer::ethernet)))), EINVAL);
  EXPECT_EQ(errno_of(Fabric::create({.adapters = std::vector(257, AdapterSpec{"mlx4"})})), EINVAL);
}

TEST(Fabrics, TwoInOneProcessKnowNothingOfEachOther) {
  const Testbed one, other;
  EXPECT_EQ(one.b.adapter.name(), "mlx4_1");
  one.fabric.advance(1s);
  EXPECT_EQ(other.fabric.now(), Instant{});
  EXPECT_EQ(errno_of(one.a.try_qp({.send_cq = other.a.cq})), EINVAL);
}

TEST(Fabrics, HandlesCanGoInAnyOrder) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::vector<std::shared_ptr<void>> handles;
    std::weak_ptr<embedded::Runtime> runtime;
    {
      const Testbed bed;
      const Node& b = bed.b;
      const XrcDomain xrc = must(b.adapter.create_xrc_domain());
      const SharedReceiveQueue srq = must(b.domain.create_srq());
      const QpNumberRange range = must(b.adapter.reserve_qp_numbers(2));
      const Window window = must(b.domain.create_window(WindowType::two));
      const QueuePair raw_qp = b.qp(QpType::raw_packet);
      const Pair qps{bed.a.qp(), must(b.try_qp({.srq = srq, .numbers = range}))};
      bed.connect(qps);
      b.cq.on_notification([] {});
      b.cq.arm();
      must(srq.post_receive({}));
      must(qps.b.post_send(
          {.opcode = Opcode::bind_window, .bind = window.binding(b.memory, 0, 8, remote_access)}));
      for (int i = 0; i < 2; ++i) must(qps.a.post_send({}));
      [&](const auto&... each) {
        (handles.push_back(std::make_shared<std::decay_t<decltype(each)>>(each)), ...);
      }(bed.fabric, b.adapter, b.port(), b.domain, b.cq, b.memory, xrc, srq, range, window, raw_qp,
        qps.a, qps.b, must(xrc.create_target()), must(raw_qp.steer({.port = ethernet})));
      runtime = bed.fabric.state().weak_from_this();
    }
    std::ranges::shuffle(handles, std::mt19937(seed));
    for (; !handles.empty(); handles.pop_back()) Fabric(runtime.lock()).advance(seed % 2 * 1ms);
    EXPECT_TRUE(runtime.expired()) << seed;
  }
}

TEST(Fabrics, UsingAnEmptyHandleSaysSo) {
  EXPECT_DEATH(static_cast<void>(QueuePair().number()), "an empty handle was used");
}

using Clocks = Simulation;

TEST_F(Clocks, TheVirtualOneMovesOnlyWhenTheFabricIsRun) {
  const Pair qps = pair(QpType::rc, {.timeout = 18, .retry_count = 3});
  b.port().set_up(false);
  must(qps.a.post_send({}));
  const Duration all_retries = 4 * 4096ns * (1 << 18);
  fabric.advance(all_retries - 1ns);
  EXPECT_EQ(a.ids(), Ids{});
  EXPECT_EQ(fabric.now(), Instant(all_retries - 1ns));
  fabric.advance(1ns);
  EXPECT_EQ(a.statuses(), Statuses{Status::retries_exceeded});
  fabric.advance(-1s);
  EXPECT_EQ(fabric.now(), Instant(all_retries));
  fabric.advance(Duration::max());
  EXPECT_LT(fabric.now(), never);
}

TEST_F(Clocks, RunningEndsAtTheConditionWhenIdleOrAtTheLimit) {
  const Pair qps = pair(QpType::rc, {.min_rnr_timer = 14});
  EXPECT_FALSE(fabric.run_until([] { return false; }));
  EXPECT_EQ(fabric.now(), Instant{});

  must(qps.a.post_send({}));
  EXPECT_TRUE(fabric.run_until([&] { return b.port().counters()["rq_num_rnr"] == 11; }));
  EXPECT_EQ(fabric.now(), Instant(10 * 1280us));
  EXPECT_FALSE(fabric.run_until_idle(1s)) << "it retries for ever";
  EXPECT_EQ(fabric.now(), Instant(1s + 10 * 1280us));
  EXPECT_FALSE(a.cq.wait(1s));
  b.receive(qps.b);
  EXPECT_TRUE(fabric.run_until_idle());
  EXPECT_EQ(a.statuses(), Statuses{Status::success});
}

TEST(RealClock, TimersTakeTheirTimeAndPollingAloneRunsThem) {
  const Testbed bed({.adapters = two_adapters().adapters, .clock = Clock::real_time});
  for (const bool by_polling : {false, true}) {
    Pair qps = bed.pair(QpType::rc, {.timeout = 8, .retry_count = 1});
    qps.b = {};
    const Instant start = monotonic_now();
    must(qps.a.post_send({}));
    std::optional<Completion> completion = by_polling ? std::nullopt : bed.a.cq.wait();
    while (!completion && monotonic_now() < start + 1min) completion = bed.a.cq.poll();
    EXPECT_EQ(completion.value().status, Status::retries_exceeded);
    EXPECT_GE(monotonic_now() - start, 2 * 4096ns * 256);
  }
}

class Cqs : public Simulation {
 protected:
  Cqs() {
    b.cq.on_notification([this] { ++notifications; });
    b.receive(qps.b, 1, 8);
  }

  /// The notifications so far, after one more message.
  int send(bool solicited = false) {
    must(qps.a.post_send({.solicited = solicited}));
    fabric.run_until_idle();
    return notifications;
  }

  const Pair qps = pair();
  int notifications = 0;
};

TEST_F(Cqs, EachArmingGivesOneNotification) {
  b.cq.arm();
  EXPECT_EQ(send(), 1);
  EXPECT_EQ(send(), 1);
  EXPECT_EQ(b.ids(), (Ids{1, 2}));
  b.cq.arm();
  b.cq.arm();
  EXPECT_EQ(send(), 2);
  EXPECT_EQ(send(), 2);
}

TEST_F(Cqs, ArmingForSolicitedWaitsForASolicitedReceiveOrAnError) {
  b.cq.arm(Notify::solicited);
  EXPECT_EQ(send(false), 0);
  EXPECT_EQ(send(true), 1);
  b.cq.arm(Notify::solicited);
  must(qps.b.modify({.state = QpState::error}));
  fabric.run_until_idle();
  EXPECT_EQ(notifications, 2);
}

TEST_F(Cqs, ArmingWithUnreadCompletionsNotifiesAtOnceEvenIfTheCqWasBusy) {
  EXPECT_EQ(send(), 0);
  {
    const Locked writer(b.cq.state().get().record().lock, b.adapter.state().adapter.site().locker);
    b.cq.arm();
    fabric.advance(3ms);
  }
  EXPECT_EQ(notifications, 0);
  fabric.run_until_idle();
  EXPECT_EQ(notifications, 1);
}

TEST_F(Cqs, CallbacksNeverRunInsideAPostAndMayUseAnything) {
  int turns = 0;
  const auto answer = [&](const Node& node, const QueuePair& qp) {
    node.cq.on_notification([&] {
      for (std::size_t count = node.ids().size(); count != 0 && ++turns < 50; --count) {
        node.receive(qp);
        must(qp.post_send({.signaled = false}));
      }
      node.cq.arm();
    });
    node.cq.arm();
  };
  answer(a, qps.a);
  answer(b, qps.b);
  a.receive(qps.a);
  must(qps.a.post_send({.signaled = false}));
  EXPECT_EQ(turns, 0);
  EXPECT_TRUE(fabric.run_until_idle());
  EXPECT_EQ(turns, 50);
}

TEST(Callbacks, OneMayDropTheLastHandleOfEverything) {
  std::optional<Testbed> bed(std::in_place);
  std::optional qps = bed->pair();
  bed->a.cq.on_notification([&] {
    bed.reset();
    qps.reset();
  });
  bed->a.cq.arm();
  must(qps->a.post_send({.opcode = Opcode::write}));
  bed->fabric.advance(1s);
  EXPECT_FALSE(bed);
}

TEST_F(Cqs, AResizeKeepsUnreadCompletionsWhereverTheRingStands) {
  std::uint64_t posted = 0, polled = 0;
  for (std::uint32_t round = 0; round < 40; ++round) {
    while (posted - polled < 3) must(qps.a.post_send({posted++, Opcode::write}));
    EXPECT_EQ(as<reasons::AboveLimit>(refusal(a.cq.resize(1))).asked, 3U);
    must(a.cq.resize(3U << round % 3));
    EXPECT_EQ(a.cq.capacity(), (4U << round % 3) - 1);
    for (std::uint32_t i = 0; i <= round % 2; ++i) EXPECT_EQ(a.next().id, polled++);
  }
  EXPECT_EQ(a.ids().size(), posted - polled);
  EXPECT_EQ(a.events(), Events{});
}

TEST_F(Cqs, TimestampsAreTheFabricsTimeAlsoBeyondTheHardwares48Bits) {
  const CompletionQueue cq = must(a.adapter.create_cq({.timestamps = true}));
  const QueuePair qp = a.ready_qp({.type = QpType::ud, .send_cq = cq});
  for (const Duration pause : {Duration(12345ns), Duration(1000h)}) {
    fabric.advance(pause);
    const Instant posted = fabric.now();
    must(qp.post_send({.to = to(qp)}));
    fabric.advance(1s);
    EXPECT_EQ(cq.poll().value().timestamp, posted);
  }
  send();
  EXPECT_EQ(a.next().timestamp, std::nullopt);
}

class Keys : public Simulation {
 protected:
  /// On a new connection, since a failure breaks it.
  Status write_to(RemotePlace place, std::uint32_t length = 4) const {
    return write_on(pair(), place, length);
  }
  Status write_on(const Pair& on, RemotePlace place, std::uint32_t length = 4) const {
    must(on.a.post_send({0, Opcode::write, a.at(0, length), place}));
    return a.next().status;
  }
  RemotePlace bind(const WindowBinding& binding) const {
    must(qps.b.post_send({.opcode = Opcode::bind_window, .bind = binding}));
    const Completion bound = b.next();
    EXPECT_EQ(bound.status, Status::success) << describe(bound.reason);
    EXPECT_EQ(bound.opcode, Opcode::bind_window);
    return {RemoteAddress{binding.address}, binding.key};
  }

  const Pair qps = pair();
};

TEST_F(Keys, TheCallersMemoryCanBeRegisteredAndItsKeyDiesWithTheRegion) {
  std::array<char, 8> text{"......."};
  Region region = must(b.domain.register_memory(std::as_writable_bytes(std::span(text))));
  const RemotePlace place = region.remote(1);
  a.write(0, "data");
  EXPECT_EQ(write_to(place), Status::success);
  EXPECT_STREQ(text.data(), ".data..");
  region = {};
  EXPECT_EQ(write_to(place), Status::remote_access_error);

  EXPECT_EQ(errno_of(b.domain.register_memory({})), EFAULT);
  EXPECT_EQ(errno_of(b.domain.allocate(0)), EINVAL);
  EXPECT_EQ(errno_of(b.domain.allocate(SIZE_MAX)), EINVAL);
  EXPECT_EQ(errno_of(b.domain.allocate(1, Access::remote_write)), EINVAL);
}

TEST_F(Keys, ReregistrationChangesAccessMemoryAndDomainButNotTheKey) {
  const Region region = must(b.domain.allocate(64, Access::remote_read));
  const RemotePlace first = region.remote();
  EXPECT_EQ(write_to(first), Status::remote_access_error);
  must(region.reregister({.access = full_access}));
  EXPECT_EQ(write_to(first), Status::success);
  EXPECT_EQ(errno_of(region.reregister({.access = Access::remote_write})), EINVAL);
  EXPECT_EQ(errno_of(region.reregister({.domain = &a.domain})), EINVAL);

  must(region.reregister({.memory = b.memory.bytes().first(16)}));
  EXPECT_EQ(region.rkey(), first.key);
  EXPECT_EQ(write_to(first), Status::remote_access_error);
  EXPECT_EQ(write_to(region.remote()), Status::success);
  {
    const ProtectionDomain other = must(b.adapter.create_domain());
    must(region.reregister({.domain = &other}));
  }
  EXPECT_EQ(write_to(region.remote()), Status::remote_access_error);
  EXPECT_EQ(b.adapter.usage().domains, 2U);
}

TEST_F(Keys, AWindowOfTypeOneOpensItsRangeToTheDomainUntilItIsBoundAnew) {
  const Window window = must(b.domain.create_window(WindowType::one));
  const RemotePlace first = bind(window.binding(b.memory, 100, 4, Access::remote_write));
  EXPECT_EQ(write_to(first), Status::success);
  EXPECT_EQ(write_to(first, 5), Status::remote_access_error);
  EXPECT_EQ(errno_of(b.memory.reregister({.access = full_access})), EBUSY);
  const RemotePlace second = bind(window.binding(b.memory, 100, 4, Access::remote_write));
  EXPECT_EQ(write_to(first), Status::remote_access_error);
  EXPECT_EQ(write_to(second), Status::success);
  bind(window.binding(b.memory, 0, 0, Access::none));
  EXPECT_EQ(write_to(second), Status::remote_access_error);
}

TEST_F(Keys, AWindowOfTypeTwoServesItsQpUntilEitherEndInvalidatesIt) {
  const Window window = must(b.domain.create_window(WindowType::two));
  RemotePlace place = bind(window.binding(b.memory, 100, 4, Access::remote_write));
  EXPECT_EQ(write_to(place), Status::remote_access_error);
  EXPECT_EQ(write_on(qps, place), Status::success);
  must(qps.b.post_send({.opcode = Opcode::local_invalidate, .invalidate = place.key}));
  EXPECT_EQ(b.next().opcode, Opcode::local_invalidate);

  a.write(0, "zero");
  place = bind(window.binding(b.memory, 200, 4, Access::remote_write | Access::zero_based));
  place.address = {};
  EXPECT_EQ(write_on(qps, place), Status::success);
  EXPECT_EQ(b.read(200, 4), "zero");
  b.receive(qps.b);
  must(qps.a.post_send(
      {.opcode = Opcode::send_with_invalidate, .invalidate = place.key, .signaled = false}));
  EXPECT_EQ(b.next().invalidated, place.key);
  EXPECT_EQ(write_on(qps, place), Status::remote_access_error);
}

TEST_F(Keys, ABadBindCompletesWithItsReason) {
  const Window window = must(b.domain.create_window(WindowType::two));
  const Region closed = must(b.domain.allocate(64, Access::local_write));
  must(qps.b.post_send(
      {.opcode = Opcode::bind_window, .bind = window.binding(closed, 0, 8, Access::remote_read)}));
  const Completion failed = b.next();
  EXPECT_EQ(failed.status, Status::window_bind_error);
  EXPECT_EQ(as<reasons::WindowRefused>(failed.reason).fault, WindowFault::region_forbids);
}

TEST_F(Keys, ABoundWindowKeepsItsRegionAlive) {
  const Usage before = b.adapter.usage();
  Window window = must(b.domain.create_window(WindowType::one));
  Region region = must(b.domain.allocate(64));
  const RemotePlace open = bind(window.binding(region, 0, 64, Access::remote_write));
  region = {};
  EXPECT_EQ(write_to(open), Status::success);
  window = {};
  EXPECT_EQ(b.adapter.usage(), before);
}

TEST(AttachedFabric, ItsOwnerStepsItAndEverythingLiesInPagesThatOthersCanReach) {
  const auto core = must(engine::Core::create({.adapters = {{"mlx4"}}}));
  const Node node(embedded::attach(*core).adapters()[0]);
  const QueuePair qp = node.ready_qp({.type = QpType::gsi, .port = infiniband});
  int notifications = 0;
  node.cq.on_notification([&] { ++notifications; });
  node.cq.arm();
  node.receive(qp);
  std::array<char, 4> text{"mad"};
  const Region own = must(node.domain.register_memory(std::as_writable_bytes(std::span(text))));
  must(qp.post_send({.segments = {own.segment(0, 4)},
                     .to = {must(node.port().address_of(node.port())), Qpn{1}}}));
  EXPECT_EQ(node.ids(), (Ids{1, 0}));
  EXPECT_EQ(notifications, 0);
  EXPECT_TRUE(core->woken());
  core->step(core->now());
  EXPECT_EQ(notifications, 1);

  const int file = core->handles_of(core->self())->shared_file.get();
  const auto through_file = [&](std::uint64_t address) {
    std::array<char, 4> bytes{};
    EXPECT_EQ(::pread(file, bytes.data(), bytes.size(), static_cast<off_t>(address)), 4);
    return bytes;
  };
  EXPECT_EQ(through_file(node.memory.segment(256 + grh_bytes, 4).address), text);
  EXPECT_EQ(through_file(record_of(qp).receive_ring.record)[3], 1);
  EXPECT_EQ(through_file(node.cq.state().get().record().ring.record)[3], 2);
}

}  // namespace
}  // namespace softhca::testbed::embedded_api_test
