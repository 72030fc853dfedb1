// UD multicast, and the P_Keys and Q_Keys that guard a QP.
#include <cstring>

#include "programs/support/features.hpp"

namespace programs::multicast_test {
namespace {

constexpr std::uint32_t multicast_qp = 0xffffff;
constexpr std::uint16_t group_lid = 0xc001;
constexpr ibv_gid group{.raw = {0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x12, 0x34}};
constexpr ibv_gid other_group{.raw = {0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x56, 0x78}};
constexpr std::size_t length = 300;

void aim_at(Side& side, const ibv_gid& to) {
  side.qp.aim(side.device.path_to({group_lid, to}, true), multicast_qp);
}

struct Member : Side {
  explicit Member(const Port& port) : Side(port, {.type = IBV_QPT_UD}) {
    qp.connect(qp.address());
    aim_at(*this, group);
  }

  int attach(const ibv_gid& to = group) const { return ibv_attach_mcast(qp.get(), &to, group_lid); }
  int detach(const ibv_gid& to = group) const { return ibv_detach_mcast(qp.get(), &to, group_lid); }
  void receive() const { qp.receive({buffer.segment(page, grh_bytes + length)}); }
  void send(unsigned seed) const {
    fill(buffer.bytes(0, length), seed);
    EXPECT_EQ(qp.execute({.local = {buffer.segment(0, length)}}), IBV_WC_SUCCESS);
  }
  bool got(unsigned seed) const {
    return qp.received().byte_len == grh_bytes + length &&
           holds(buffer.bytes(page + grh_bytes, length), seed);
  }
  bool got_nothing() const { return stays_empty(qp->recv_cq); }
};

class MulticastTest : public ScenarioTest {
 protected:
  void SetUp() override {
    ScenarioTest::SetUp();
    if (!IsSkipped() && Device(port).limits.max_mcast_grp == 0) GTEST_SKIP() << "no multicast";
  }
};

SCENARIO_SUITE(Multicast, MulticastTest, .types = {IBV_QPT_UD});
SCENARIO_SUITE(QueueKeys, ScenarioTest, .types = {IBV_QPT_UD});
SCENARIO_SUITE(Partitions, ScenarioTest, .types = all_types, .links = {Link::infiniband});

TEST_P(Multicast, GivesEachMemberInAnyProcessOneCopyAndTheSenderToo) {
  Child remote([&](Pipe& parent) {
    const Member member(port);
    must(member.attach());
    member.receive();
    parent.notify();
    EXPECT_TRUE(member.got(1));
    must(member.detach());
  });
  const Member sender(port), twice(port), outsider(port);
  for (const Member* member : {&sender, &twice, &twice}) must(member->attach());
  must(outsider.attach(other_group));
  for (const Member* member : {&sender, &twice, &twice, &outsider}) member->receive();
  remote.await();
  const std::uint64_t before = sender.device.counter("multicast_xmit_packets");
  sender.send(1);

  const ibv_wc arrival = twice.qp.received();
  EXPECT_EQ(arrival.src_qp, sender.qp.number());
  EXPECT_NE(arrival.wc_flags & IBV_WC_GRH, 0U);
  const auto& header = *reinterpret_cast<const ibv_grh*>(twice.buffer.data() + page);
  EXPECT_EQ(std::memcmp(&header.dgid, &group, sizeof group), 0);
  EXPECT_TRUE(holds(twice.buffer.bytes(page + grh_bytes, length), 1));
  EXPECT_TRUE(sender.got(1));
  EXPECT_TRUE(twice.got_nothing());
  EXPECT_TRUE(outsider.got_nothing());
  EXPECT_EQ(sender.device.counter("multicast_xmit_packets"), before + 1);

  must(twice.detach());
  sender.send(2);
  EXPECT_TRUE(twice.got_nothing());
  must(sender.detach());
  must(outsider.detach(other_group));
}

TEST_P(Multicast, GroupsThatAreJoinedInResetFollowTheQpToItsPortAndHoldIt) {
  const Member sender(port);
  Member member(port);
  member.qp.move_to(IBV_QPS_RESET);
  must(member.attach());
  member.qp.connect(sender.qp.address());
  EXPECT_EQ(ibv_destroy_qp(member.qp.get()), EBUSY);
  member.receive();
  sender.send(1);
  EXPECT_TRUE(member.got(1));
  must(member.detach());
}

TEST_P(Multicast, StaysOnItsLinkLayer) {
  const std::vector<Port> others = ports_of(link() == Link::roce ? Link::infiniband : Link::roce);
  if (others.empty()) GTEST_SKIP() << "the fabric has one link layer";
  const Member sender(port), member(others.front());
  must(member.attach());
  member.receive();
  sender.send(1);
  EXPECT_TRUE(member.got_nothing());
  must(member.detach());
}

TEST_P(Multicast, IsLeftByEachLidThatItWasAttachedBy) {
  const Member sender(port), member(port);
  must(member.attach());
  EXPECT_EQ(ibv_detach_mcast(member.qp.get(), &group, group_lid + 1), EINVAL);
  must(ibv_attach_mcast(member.qp.get(), &group, group_lid + 1));
  must(ibv_detach_mcast(member.qp.get(), &group, group_lid + 1));
  member.receive();
  sender.send(1);
  EXPECT_TRUE(member.got(1));
  must(member.detach());
}

TEST_P(Multicast, RefusesAWrongGroupOrQp) {
  const Member member(port);
  EXPECT_EQ(member.attach({.raw = {0xfe, 0x80, 1}}), EINVAL);
  EXPECT_EQ(member.detach(), EINVAL);
  EXPECT_EQ(ibv_attach_mcast(QueuePair(member.device).get(), &group, group_lid), EINVAL);
  if (link() == Link::infiniband) {
    EXPECT_EQ(ibv_attach_mcast(member.qp.get(), &group, 1), EINVAL);
  }
}

TEST_P(QueueKeys, AWrongOneIsDroppedAndCountedAndTheTopBitMeansTheSendersOwn) {
  Member from(port), to(port);
  const ibv_ah_attr path = from.device.path_to(to.device.address());
  const auto violations = [&] { return to.device.query_port().qkey_viol_cntr; };
  const std::uint32_t before = violations();
  to.receive();
  from.qp.aim(path, to.qp.number(), default_qkey + 1);
  from.send(1);
  EXPECT_TRUE(to.got_nothing());
  EXPECT_EQ(violations(), before + 1);

  from.qp.aim(path, to.qp.number(), 0x80000005);
  from.send(2);
  EXPECT_TRUE(to.got(2));

  must(to.qp.modify({{.qkey = 77}, IBV_QP_QKEY}));
  to.receive();
  from.send(3);
  EXPECT_TRUE(to.got_nothing());
  from.qp.aim(path, to.qp.number(), 77);
  from.send(4);
  EXPECT_TRUE(to.got(4));
  EXPECT_EQ(violations(), before + 2);
}

TEST_P(Partitions, APacketWithoutTheReceiversPkeyIsDroppedAndCounted) {
  for (const bool at_sender : {true, false}) {
    Side a(port, {.type = type()}), b(port, {.type = type()});
    // Only the first row of the table has a valid P_Key.
    for (Side* side : {&a, &b}) {
      QpChange init = side->qp.to_init();
      init.attributes.pkey_index = (side == &a) == at_sender ? 1 : 0;
      must(side->qp.modify(init));
      must(side->qp.modify(side->qp.to_rtr((side == &a ? b : a).qp.address())));
      must(side->qp.modify(side->qp.to_rts(impatient)));
    }
    if (type() == IBV_QPT_UD) a.qp.aim(a.device.path_to(b.device.address()), b.qp.number());
    const std::uint32_t before = b.device.query_port().bad_pkey_cntr;
    b.qp.receive({b.buffer.segment(0, 100)});
    EXPECT_EQ(a.qp.execute({}), type() == IBV_QPT_RC ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS);
    EXPECT_TRUE(stays_empty(b.qp->recv_cq));
    EXPECT_EQ(b.device.query_port().bad_pkey_cntr, before + (type() == IBV_QPT_RC ? 3 : 1));
    EXPECT_EQ(b.qp.state(), IBV_QPS_RTS);
  }
}

}  // namespace
}  // namespace programs::multicast_test
