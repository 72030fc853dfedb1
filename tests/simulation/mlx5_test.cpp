// DC through the embedded API, and the read with which UCX makes a fence.
#include "simulation/testbed.hpp"

namespace softhca::mlx5_test {
namespace {

using namespace testbed;

constexpr std::uint64_t dc_key = 0x1122334455667788;

class Mlx5 : public Simulation {
 protected:
  Mlx5() : Simulation({.adapters = {{.model = "mlx5"}, {.model = "mlx5"}}}) {}

  [[nodiscard]] QueuePair target(const Node& on, const SharedReceiveQueue& srq) const {
    const QueuePair qp = must(on.try_qp({.type = QpType::dc_target, .srq = srq, .dc_key = dc_key}));
    must(qp.make_ready({}));
    return qp;
  }
};

TEST_F(Mlx5, ADcInitiatorGoesFromTargetToTargetAndNeedsTheirKey) {
  const SharedReceiveQueue srq = must(b.domain.create_srq({.requests = 4, .segments = 1}));
  const std::array targets{target(b, srq), target(b, srq)};
  const QueuePair initiator = a.qp(QpType::dc_initiator);
  must(initiator.make_ready({}));
  EXPECT_EQ(targets[0].query().state, QpState::rtr);
  for (const std::uint32_t at : {0U, 1U}) {
    const std::string message = pattern(3000, at);
    a.write(0, message);
    must(srq.post_receive({at, b.at(0, 3000)}));
    must(initiator.post_send(
        {.segments = a.at(0, 3000),
         .to = {.address = a_to_b(), .qp = targets[at].number(), .dc_key = dc_key}}));
    EXPECT_EQ(a.next().status, Status::success);
    const Completion arrival = b.next();
    EXPECT_EQ(arrival.id, at);
    EXPECT_EQ(arrival.qp, targets[at].number());
    EXPECT_EQ(b.read(0, arrival.length), message);
  }
  must(initiator.post_send({.to = {a_to_b(), targets[0].number()}}));
  EXPECT_EQ(a.next().status, Status::remote_access_error);
  EXPECT_EQ(targets[0].query().state, QpState::rtr);
}

TEST_F(Mlx5, EachEndOfDcRefusesTheOthersWork) {
  const SharedReceiveQueue srq = must(a.domain.create_srq({.requests = 4, .segments = 1}));
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::dc_target})), EINVAL);
  EXPECT_EQ(errno_of(a.try_qp({.type = QpType::dc_initiator, .srq = srq})), EINVAL);
  EXPECT_TRUE(refusal(target(a, srq).post_send({})).is<reasons::OpcodeNotAllowed>());
  const QueuePair initiator = a.qp(QpType::dc_initiator);
  must(initiator.make_ready({}));
  EXPECT_EQ(errno_of(initiator.post_receive({})), EINVAL);
}

TEST_F(Mlx5, OnlyADomainOfUcxAnswersAFenceWithoutAKeyAndNothingElse) {
  const auto read = [&](std::uint64_t address, std::uint32_t length) {
    const Pair qps = pair();
    a.write(0, pattern(16));
    must(qps.a.post_send({.opcode = Opcode::read,
                          .segments = a.at(0, length),
                          .remote = {RemoteAddress{address}, Rkey{0xff}}}));
    return a.next().status;
  };
  EXPECT_EQ(read(0, 8), Status::remote_access_error);
  const adapter::ProtectionDomain& domain = b.domain.state().get();
  domain.adapter().state().keys.answers_fences[raw(domain.number())] = true;
  EXPECT_EQ(read(0, 8), Status::success);
  EXPECT_EQ(a.read(0, 8), std::string(8, '\0'));
  EXPECT_EQ(read(8, 8), Status::remote_access_error);
  EXPECT_EQ(read(0, 16), Status::remote_access_error);
}

}  // namespace
}  // namespace softhca::mlx5_test
