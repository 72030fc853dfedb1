// For tests of what only some devices offer: skipping, cables, and exact events and completions.
#pragma once

#include "programs/support/pair.hpp"

namespace programs {

bool advertises(const Device& device, unsigned capability);
/// For the numbers that verbs leaves to each adapter.
bool is_model(const Device& device, const std::string& model);

/// Takes the next event, which must be this one, of this QP, CQ or SRQ.
void expect_event(const Device& device, ibv_event_type type, const void* object,
                  Caller caller = Caller::current());
void expect_port_event(const Device& device, ibv_event_type type, int port,
                       Caller caller = Caller::current());
/// Takes the next completion, which must be of this request and have this status.
ibv_wc expect_completion(ibv_cq* cq, std::uint64_t id, ibv_wc_status status = IBV_WC_SUCCESS,
                         Caller caller = Caller::current());

/// Sends one message, and checks both completions and its bytes.
void expect_delivery(Side& from, Side& to, unsigned seed, Caller caller = Caller::current());

/// The port is down for as long as this lives.
class PulledCable {
 public:
  explicit PulledCable(const Port& port);
  PulledCable(const PulledCable&) = delete;
  ~PulledCable();

 private:
  std::string name_;
};

/// Finds a port for the scenario, and skips the test unless its device has this capability.
template <unsigned capability>
class CapabilityTest : public ScenarioTest {
 protected:
  void SetUp() override {
    ScenarioTest::SetUp();
    if (!IsSkipped() && !advertises(Device(port), capability)) {
      GTEST_SKIP() << port.device << " does not advertise this";
    }
  }
};

}  // namespace programs
