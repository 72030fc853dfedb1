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

TEST_F(LockHolder, AMulticastWaitsForAStoppedMemberAndReachesEachOnce) {
  const Gid group{{0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};
  const QueuePair sender = a.ready_qp({QpType::ud});
  std::vector<QueuePair> members;
  for (const std::uint64_t id : {10, 20, 30}) {
    members.push_back(b.ready_qp({QpType::ud}));
    must(members.back().attach(group, first_multicast_lid));
    b.receive(members.back(), id, 2);
  }
  take(record_of(members[1]).receiving.lock);
  const Address address{.port = 1, .lid = first_multicast_lid, .global = GlobalRoute{group}};
  must(sender.post_send({.to = {address, multicast_qpn, test_qkey}}));
  fabric.advance(10ms);
  EXPECT_EQ(a.ids(), Ids{});
  resume();
  fabric.run_until_idle();
  EXPECT_EQ(a.statuses(), Statuses{Status::success});
  EXPECT_EQ(b.ids(), (Ids{10, 20, 30}));
}

TEST_F(LockHolder, AnInvalidationWaitsForAnAccessThatIsUnderWayAndUsesUpNoRetry) {
  for (const Opcode opcode : {Opcode::local_invalidate, Opcode::send_with_invalidate}) {
    const Window window = must(b.domain.create_window(WindowType::two));
    const Region region = must(b.domain.allocate(4096, Access::local_write | Access::bind_window));
    const WindowBinding binding = window.binding(region, 0, 8, Access::remote_write);
    const Rkey key = binding.key;
    must(qps.b.post_send({.opcode = Opcode::bind_window, .bind = binding}));
    ASSERT_EQ(b.statuses(), Statuses{Status::success});
    const bool local = opcode == Opcode::local_invalidate;
    if (!local) b.receive(qps.b);
    {
      memory::Commons& commons = fabric.state().core().fabric().state().commons;
      memory::Lease writer(commons.leases[ProcessTable::slot_of(other)]);
      writer.claim(memory::claim_on_key(1, raw(key)));
      must((local ? qps.b : qps.a).post_send({.opcode = opcode, .invalidate = key}));
      fabric.advance(1s);
      EXPECT_EQ(a.ids(), Ids{});
      EXPECT_EQ(b.ids(), Ids{});
    }
    fabric.run_until_idle();
    EXPECT_EQ(a.statuses(), Statuses(local ? 0 : 1, Status::success));
    EXPECT_EQ(b.statuses(), Statuses{Status::success});
  }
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
