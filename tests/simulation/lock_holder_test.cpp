// Another process stops or dies while it holds one of the fabric's locks.
#include "embedded/runtime.hpp"
#include "simulation/testbed.hpp"

namespace softhca::testbed::lock_holder_test {
namespace {

class LockHolder : public Simulation {
 protected:
  void take(SharedLock& lock) { held.emplace(lock, Locker{&processes, other}); }
  void resume() { held.reset(); }
  /// The lock stays taken: it is released only when the test is over.
  void die() { processes.mark_dead(other); }

  [[nodiscard]] adapter::CqRecord& receive_cq() const { return b.cq.state().get().record(); }
  void send(std::uint64_t id) const { must(qps.a.post_send({.id = id, .segments = a.at(0, 8)})); }

  Pair qps = pair();
  ProcessTable& processes = fabric.state().core().fabric().processes();
  ProcessId other = processes.add().value();
  std::optional<Locked> held;
};

TEST_F(LockHolder, AStoppedHolderOfTheResponderCostsTimeAndNoRetry) {
  b.receive(qps.b);
  take(record_of(qps.b).receiving.lock);
  send(1);
  fabric.advance(1s);
  EXPECT_EQ(a.ids(), Ids{});
  resume();
  EXPECT_EQ(a.next().status, Status::success);
  EXPECT_EQ(b.ids(), Ids{1});
  EXPECT_EQ(a.port().counters().at("sq_num_to"), 0U);
}

TEST_F(LockHolder, ReceiveCompletionsWaitInOrderForAStoppedHolderOfTheirCq) {
  b.receive(qps.b, 1, 3);
  take(receive_cq().lock);
  for (const std::uint64_t id : {1, 2, 3}) send(id);
  fabric.advance(10ms);
  EXPECT_EQ(b.ids(), Ids{});
  resume();
  fabric.run_until_idle();
  EXPECT_EQ(b.ids(), (Ids{1, 2, 3}));
  EXPECT_EQ(a.ids(), (Ids{1, 2, 3}));
}

TEST_F(LockHolder, SendCompletionsWaitInOrderForAStoppedHolderOfTheirCq) {
  b.receive(qps.b, 1, 3);
  send(1);
  take(a.cq.state().get().record().lock);
  send(2);
  send(3);
  fabric.advance(10ms);
  EXPECT_EQ(a.ids(), Ids{1});
  resume();
  fabric.run_until_idle();
  EXPECT_EQ(a.ids(), (Ids{2, 3}));
  EXPECT_EQ(b.ids(), (Ids{1, 2, 3}));
}

TEST_F(LockHolder, ACompletionThatADeadHolderHandedOverCountsOnce) {
  b.receive(qps.b, 1, 2);
  send(1);
  // As it was when the entry's last byte had just been written.
  adapter::QpRecord& receiver = record_of(qps.b);
  receive_cq().intent.qp = raw(qps.b.number());
  receive_cq().produced = 0;
  receiver.receiving.hold = adapter::Hold{};
  take(receive_cq().lock);
  const Locked responder(receiver.receiving.lock, {&processes, other});
  die();

  send(2);
  EXPECT_EQ(b.ids(), (Ids{1, 2}));
}

TEST_F(LockHolder, ACompletionThatADeadHolderOnlyIntendedDoesNotCount) {
  b.receive(qps.b, 1, 2);
  receive_cq().intent.hold = {.position = 1};
  receive_cq().intent.qp = raw(qps.b.number());
  take(receive_cq().lock);
  const Locked responder(record_of(qps.b).receiving.lock, {&processes, other});
  die();

  send(1);
  EXPECT_EQ(b.ids(), Ids{1});
}

TEST_F(LockHolder, ADeregistrationWaitsOnlyForLiveLeasesOnItsOwnKey) {
  memory::Commons& commons = fabric.state().core().fabric().state().commons;
  memory::Lease lease(commons.leases[ProcessTable::slot_of(other)]);
  const auto grace = [&](std::uint32_t claim) {
    return memory::Grace(processes, commons.leases, memory::Claim{claim});
  };
  lease.claim(memory::Claim{5});
  EXPECT_TRUE(grace(6).over());

  const memory::Grace until_renewed = grace(5);
  EXPECT_FALSE(until_renewed.over());
  lease.renew();
  EXPECT_TRUE(until_renewed.over());

  lease.claim(memory::Claim{5});
  const memory::Grace until_dead = grace(5);
  EXPECT_FALSE(until_dead.over());
  die();
  EXPECT_TRUE(until_dead.over());
}

}  // namespace
}  // namespace softhca::testbed::lock_holder_test
