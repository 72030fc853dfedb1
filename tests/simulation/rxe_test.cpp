// The rxe model through the embedded API, among its own kind and against a ConnectX-3.
#include "simulation/testbed.hpp"

namespace softhca::testbed::rxe_test {
namespace {

constexpr PortNumber only_port = 1;
constexpr Access everything = Access::local_write | remote_access | Access::flush_global;

FabricOptions rxe_and(const std::string& model) {
  return {.adapters = {{"rxe"}, {model, {LinkLayer::ethernet}}}};
}

class Rxe : public Simulation {
 protected:
  Rxe() : Simulation(rxe_and("rxe")) {}
};

TEST_F(Rxe, HasOnlyRoceV2Addresses) {
  const std::vector<GidEntry> gids = a.port(only_port).gids();
  EXPECT_EQ(gids[0].type, GidType::roce_v2);
  EXPECT_EQ(std::ranges::count(gids, GidType::roce_v1, &GidEntry::type), 0);
  GidEntry old = gids[0];
  old.type = GidType::roce_v1;
  EXPECT_EQ(errno_of(a.port(only_port).set_gids({&old, 1})), EINVAL);
}

TEST_F(Rxe, CarriesDatagramsOnQp1AndAnswersTheirSender) {
  const QpOptions gsi{.type = QpType::gsi, .port = only_port};
  const QueuePair from = a.ready_qp(gsi, only_port);
  const QueuePair at = b.ready_qp(gsi, only_port);
  b.receive(at);
  a.write(0, "management");
  must(from.post_send({.segments = a.at(0, 10), .to = to(at, only_port)}));
  const Completion arrived = b.next();
  EXPECT_EQ(arrived.sender.qp, Qpn{1});
  EXPECT_TRUE(arrived.sender.global);
  EXPECT_EQ(b.read(256 + grh_bytes, 10), "management");
}

TEST_F(Rxe, ForgetsAQpsRequestsAndCompletionsInReset) {
  const Pair kept = pair();
  const Pair reset = pair();
  for (std::uint64_t id = 1; id <= 4; ++id) {
    must((id % 2 == 0 ? kept : reset).a.post_send({.id = id, .opcode = Opcode::write}));
  }
  b.receive(reset.b, 5);
  must(reset.a.modify({.state = QpState::reset}));
  must(reset.b.modify({.state = QpState::reset}));
  EXPECT_EQ(a.ids(), (Ids{2, 4}));
  connect(reset);
  b.receive(reset.b, 6);
  must(reset.a.post_send({.id = 7}));
  EXPECT_EQ(b.next().id, 6U);
  EXPECT_EQ(a.ids(), Ids{7});
}

TEST_F(Rxe, WritesAtomicallyAndFlushes) {
  const Pair qps = pair(QpType::rc, {.access = everything});
  const Region target = must(b.domain.allocate(64, everything));
  must(qps.a.post_send(
      {.opcode = Opcode::atomic_write, .remote = target.remote(8), .swap_or_add = 0x0102030405}));
  must(qps.a.post_send({.opcode = Opcode::flush, .remote = target.remote(0)}));
  must(qps.a.post_send({.opcode = Opcode::flush, .remote = target.remote(8), .flush_length = 57}));
  EXPECT_EQ(a.statuses(),
            (Statuses{Status::success, Status::success, Status::remote_access_error}));
  EXPECT_EQ(load<std::uint64_t>(target.bytes().data() + 8), 0x0102030405U);
}

TEST(RxeAndMlx4, ExchangeBytesButNoOperationThatTheOlderOneLacks) {
  const Testbed bed(rxe_and("mlx4"));
  const auto& [fabric, a, b] = bed;
  const Pair qps = bed.pair();
  const std::string message = pattern(10000);
  a.write(0, message);
  b.receive(qps.b, 0, 1, 10000);
  must(qps.a.post_send({.segments = a.at(0, 10000)}));
  must(qps.b.post_send(
      {.opcode = Opcode::write, .segments = b.at(0, 10000), .remote = a.memory.remote(20000)}));
  EXPECT_EQ(b.statuses(), Statuses(2, Status::success));
  EXPECT_EQ(a.read(20000, 10000), message);

  EXPECT_EQ(errno_of(qps.b.post_send({.opcode = Opcode::atomic_write})), EINVAL);
  must(qps.a.post_send({.opcode = Opcode::atomic_write, .remote = b.memory.remote(0)}));
  EXPECT_EQ(a.statuses(), (Statuses{Status::success, Status::remote_invalid_request}));
  EXPECT_EQ(b.read(0, 10000), message);
}

}  // namespace
}  // namespace softhca::testbed::rxe_test
