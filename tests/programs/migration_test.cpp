// Alternate paths and automatic migration, between an adapter's two InfiniBand ports.
#include "programs/support/features.hpp"

namespace programs::migration_test {
namespace {

class Migration : public testing::Test {
 protected:
  void SetUp() override {
    const Device device;
    if (!advertises(device, IBV_DEVICE_AUTO_PATH_MIG)) GTEST_SKIP() << "no path migration";
    if (is_model(device, "mlx5")) GTEST_SKIP() << "it has one port";
    const std::string& name = device.port.device;
    const std::string model = is_model(device, "mlx4") ? "mlx4" : name.substr(0, name.size() - 1);
    inside = in_own_fabric({"--adapter", model + ",ports=ib+ib"});
  }

  /// From port `from` to port `to` of the one adapter.
  static QpChange alternate(std::uint8_t from, std::uint8_t to) {
    const Device start({any_port().device, from}), end({any_port().device, to});
    return {{.path_mig_state = IBV_MIG_REARM,
             .alt_ah_attr = start.path_to(end.address()),
             .alt_port_num = from,
             .alt_timeout = 12},
            IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE};
  }

  /// Each end learns from the other's packets that it is ready too.
  static void arm(Pair& pair, std::uint8_t port) {
    must(pair.a.qp.modify(alternate(port, port)));
    EXPECT_EQ(pair.a.qp.query().path_mig_state, IBV_MIG_REARM);
    must(pair.b.qp.modify(alternate(port, port)));
    expect_delivery(pair.a, pair.b, 1);
    expect_delivery(pair.b, pair.a, 2);
    EXPECT_EQ(pair.a.qp.query().path_mig_state, IBV_MIG_ARMED);
    EXPECT_EQ(pair.b.qp.query().path_mig_state, IBV_MIG_ARMED);
  }

  static void expect_migrated(const Side& side, std::uint8_t port) {
    expect_event(side.device, IBV_EVENT_PATH_MIG, side.qp.get());
    const ibv_qp_attr now = side.qp.query();
    EXPECT_EQ(now.path_mig_state, IBV_MIG_MIGRATED);
    EXPECT_EQ(now.port_num, port);
    EXPECT_EQ(now.ah_attr.dlid, Device({any_port().device, port}).address().lid);
    EXPECT_EQ(now.timeout, 12);
  }

  static constexpr QpChange migrate{{.path_mig_state = IBV_MIG_MIGRATED}, IBV_QP_PATH_MIG_STATE};
  /// The test runs again in a fabric that has the two ports.
  bool inside = false;
};

TEST_F(Migration, OnRequestMovesBothEndsAndCanBeArmedAgain) {
  if (!inside) return;
  for (const ibv_qp_type type : connected_types) {
    Pair pair(any_port(), {.type = type});
    for (const std::uint8_t port : {std::uint8_t{2}, std::uint8_t{1}, std::uint8_t{2}}) {
      arm(pair, port);
      const Device counted({any_port().device, port});
      const std::uint64_t before = counted.counter("port_rcv_packets");
      must(pair.a.qp.modify(migrate));
      expect_migrated(pair.a, port);
      expect_delivery(pair.a, pair.b, port);
      expect_migrated(pair.b, port);
      EXPECT_EQ(counted.counter("port_rcv_packets"), before + (type == IBV_QPT_RC ? 2 : 1));
    }
  }
}

TEST_F(Migration, OnAPulledCableLosesAndDoublesNothingThatIsInFlight) {
  if (!inside) return;
  constexpr std::size_t messages = 20, length = 5000, sum = 200 * KiB;
  Pair pair(any_port(), {}, {.timeout = 12, .retries = 2, .rnr_timer = 14});
  auto& [a, b] = pair;
  arm(pair, 2);
  const Buffer source(a.device, messages * length), target(b.device, messages * length);
  fill(source.bytes(), 7);
  const auto post = [&](std::size_t at) {
    pair.a.qp.post({.local = {source.segment(at * length, length)}, .id = 2 * at});
    pair.a.qp.post({.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                    .local = {pair.a.buffer.segment(8 * at, 8)},
                    .remote = pair.b.buffer.remote(sum),
                    .id = 2 * at + 1,
                    .compare_or_add = 1});
  };
  // The first five arrive, the next ten wait for receives, and the last five meet no cable.
  for (std::size_t at = 0; at < 5; ++at) b.qp.receive({target.segment(at * length, length)}, at);
  for (std::size_t at = 0; at < 15; ++at) post(at);
  const PulledCable cable(any_port());
  for (std::size_t at = 15; at < messages; ++at) post(at);
  for (std::size_t at = 5; at <= messages; ++at) {
    b.qp.receive({target.segment(at % messages * length, length)}, at);
  }

  for (std::size_t at = 0; at < messages; ++at) {
    expect_completion(a.qp->send_cq, 2 * at);
    expect_completion(a.qp->send_cq, 2 * at + 1);
    expect_completion(b.qp->recv_cq, at);
    EXPECT_EQ(a.buffer.word(8 * at), at);
  }
  EXPECT_TRUE(stays_empty(b.qp->recv_cq));
  EXPECT_TRUE(holds(target.bytes(), 7));
  EXPECT_EQ(b.buffer.word(sum), messages);
  for (const Side* side : {&a, &b}) {
    expect_port_event(side->device, IBV_EVENT_PORT_ERR, 1);
    expect_migrated(*side, 2);
  }
}

TEST_F(Migration, AfterLostAcknowledgementsRepeatsNoOperation) {
  if (!inside) return;
  // Requests arrive by the primary path, but its answers go to a LID that nobody has.
  Side a, b;
  QpAddress nowhere = a.qp.address();
  nowhere.port.lid = 999;
  a.qp.connect(b.qp.address(), impatient);
  b.qp.connect(nowhere);
  QpChange armed = alternate(2, 2);
  armed.attributes.path_mig_state = IBV_MIG_ARMED;
  must(a.qp.modify(armed));
  must(b.qp.modify(armed));
  b.buffer.word() = 40;
  b.qp.receive({}, 1);
  b.qp.receive({}, 2);
  a.qp.post_chain({{.id = 1},
                   {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD,
                    .local = {a.buffer.segment(0, 8)},
                    .remote = b.buffer.remote(),
                    .id = 2,
                    .compare_or_add = 2}});
  expect_completion(a.qp->send_cq, 1);
  expect_completion(a.qp->send_cq, 2);
  expect_completion(b.qp->recv_cq, 1);
  EXPECT_TRUE(stays_empty(b.qp->recv_cq));
  EXPECT_EQ(a.buffer.word(), 40U);
  EXPECT_EQ(b.buffer.word(), 42U);
  expect_migrated(a, 2);
  expect_migrated(b, 2);
}

TEST_F(Migration, ThatIsNotArmedLeavesAPulledCableFatal) {
  if (!inside) return;
  Pair pair(any_port(), {}, impatient);
  must(pair.a.qp.modify(alternate(2, 2)));
  expect_delivery(pair.a, pair.b, 1);
  EXPECT_EQ(pair.a.qp.query().path_mig_state, IBV_MIG_REARM);
  const PulledCable cable(any_port());
  EXPECT_EQ(pair.a.qp.execute({}), IBV_WC_RETRY_EXC_ERR);
}

TEST_F(Migration, ByAPathThatThePeerDoesNotExpectFails) {
  if (!inside) return;
  Pair pair(any_port(), {}, impatient);
  auto& [a, b] = pair;
  must(a.qp.modify(alternate(2, 2)));
  must(b.qp.modify(alternate(2, 1)));
  expect_delivery(a, b, 1);
  must(a.qp.modify(migrate));
  EXPECT_EQ(a.qp.execute({}), IBV_WC_RETRY_EXC_ERR);
  expect_event(b.device, IBV_EVENT_PATH_MIG_ERR, b.qp.get());
  EXPECT_EQ(b.qp.query().path_mig_state, IBV_MIG_ARMED);
  EXPECT_EQ(b.qp.query().port_num, 1);
}

TEST_F(Migration, ChecksTheAlternatePathAndShowsItInAQuery) {
  if (!inside) return;
  const Pair pair;
  const QueuePair& qp = pair.a.qp;
  QpChange change = alternate(2, 1);
  change.attributes.alt_pkey_index = pair.a.device.query_port().pkey_tbl_len;
  EXPECT_EQ(qp.modify(change), EINVAL);
  change.attributes.alt_pkey_index = 1;
  change.attributes.alt_port_num = change.attributes.alt_ah_attr.port_num = 3;
  EXPECT_EQ(qp.modify(change), EINVAL);
  EXPECT_EQ(qp.query().path_mig_state, IBV_MIG_MIGRATED);

  change.attributes.alt_port_num = change.attributes.alt_ah_attr.port_num = 2;
  must(qp.modify(change));
  const ibv_qp_attr shown = qp.query();
  EXPECT_EQ((std::vector<int>{shown.alt_port_num, shown.alt_pkey_index, shown.alt_timeout,
                              shown.alt_ah_attr.dlid, shown.port_num, shown.timeout}),
            (std::vector<int>{2, 1, 12, pair.a.device.address().lid, 1, 14}));
}

TEST_F(Migration, IsNotNeededToChangeThePortOfADrainedQp) {
  if (!inside) return;
  Pair pair;
  auto& [a, b] = pair;
  const Device second({any_port().device, 2});
  a.qp.move_to(IBV_QPS_SQD);
  b.qp.move_to(IBV_QPS_SQD);
  must(a.qp.modify({{.port_num = 2}, IBV_QP_PORT}));
  must(b.qp.modify({{.ah_attr = b.device.path_to(second.address())}, IBV_QP_AV}));
  a.qp.move_to(IBV_QPS_RTS);
  b.qp.move_to(IBV_QPS_RTS);
  const std::uint64_t before = second.counter("port_xmit_packets");
  expect_delivery(a, b, 1);
  EXPECT_EQ(a.qp.query().port_num, 2);
  EXPECT_EQ(second.counter("port_xmit_packets"), before + 1);
}

TEST(MigrationOnRoce, IsRefused) {
  const std::vector<Port> ports = ports_of(Link::roce);
  if (ports.empty()) GTEST_SKIP() << "the fabric has no RoCE port";
  const Pair pair(ports.front());
  const Device& device = pair.a.device;
  EXPECT_EQ(pair.a.qp.modify({{.alt_ah_attr = device.path_to(device.address()),
                               .alt_port_num = device.port.number},
                              IBV_QP_ALT_PATH}),
            EINVAL);
}

}  // namespace
}  // namespace programs::migration_test
