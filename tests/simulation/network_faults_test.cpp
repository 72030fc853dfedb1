// Injected faults on the link to other machines.
#include "simulation/two_machines.hpp"

namespace softhca::testbed::network_faults_test {
namespace {

class NetworkFaults : public testing::Test, public TwoMachines {
 protected:
  void add(const std::string& spec) const { fabric_a.add_fault(spec).value(); }
  Status transfer(Opcode opcode, std::uint32_t length) {
    must(both.a.post_send({1, opcode, a.at(0, length), b.memory.remote(0)}));
    return await(a).at(0).status;
  }

  const Pair both = pair();
};

TEST_F(NetworkFaults, OneMachinesFaultsStrikeBothWaysAndRcRecovers) {
  for (const char* spec :
       {"drop=3%", "duplicate=3%", "reorder=3%", "corrupt=3%,opcode=read-response"})
    add(spec);
  constexpr std::uint32_t length = 200'000;
  a.write(0, pattern(length, 1));
  EXPECT_EQ(transfer(Opcode::write, length), Status::success);
  EXPECT_TRUE(b.read(0, length) == pattern(length, 1));
  b.write(0, pattern(length, 2));
  EXPECT_EQ(transfer(Opcode::read, length), Status::success);
  EXPECT_TRUE(a.read(0, length) == pattern(length, 2));
  for (const Fault& fault : fabric_a.faults()) EXPECT_GT(fault.struck, 0) << fault.spec;
  EXPECT_GT(counter(a, "port_rcv_errors"), 0);
}

TEST_F(NetworkFaults, ADelayHoldsUpWhatLeavesAndWhatArrives) {
  add("delay=100us,peer=network");
  const Instant start = now();
  EXPECT_EQ(transfer(Opcode::write, 3000), Status::success);
  EXPECT_EQ(now() - start, 2 * (100us + latency));
  EXPECT_EQ(counter(b, "port_rcv_errors"), 0);
}

TEST_F(NetworkFaults, AForcedStatusKeepsTheRequestOffTheNetwork) {
  add("status=REM_OP_ERR,nth=2");
  EXPECT_EQ(transfer(Opcode::write, 8), Status::success);
  EXPECT_EQ(transfer(Opcode::write, 8), Status::remote_operation_error);
  EXPECT_EQ(count(wire::Operation::write_only), 1);
}

TEST_F(NetworkFaults, APartitionIsNamedAsTheCauseOfTheSilence) {
  add("partition,peer=network");
  EXPECT_EQ(transfer(Opcode::write, 8), Status::retries_exceeded);
  EXPECT_TRUE(sent.empty());
  EXPECT_TRUE(both.a.diagnose().last_drop.is<reasons::Injected>());
}

}  // namespace
}  // namespace softhca::testbed::network_faults_test
