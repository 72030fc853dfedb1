// The sending half of DC. An initiator is an RC requester whose WQEs each name a target. It talks
// to one at a time, and connects to the next once the last has answered everything.
#pragma once

#include "transport/rc/requester.hpp"

namespace softhca::transport::dc {

/// As the timer of an RNR NAK: the target is in the middle of another initiator's send. It stands
/// for the NAK with which hardware turns a connect away, and uses up no retry.
inline constexpr std::uint8_t target_is_taken = 0xff;

/// The QP's path and destination.
class Peer {
 public:
  [[nodiscard]] virtual bool is(const DatagramTarget& target) const = 0;
  /// The connection starts at `psn`.
  virtual void connect(const DatagramTarget& target, Psn psn) = 0;

 protected:
  ~Peer() = default;
};

class Requester final : public rc::Requester {
 public:
  Requester(Connection& connection, RequesterState& state, rc::Recovery& recovery, Peer& peer,
            SendQueue& queue, memory::Reach& reach)
      : rc::Requester(connection, state, recovery, queue, reach), peer_(peer) {}

  void receive(const Answer& answer) override;

 private:
  [[nodiscard]] bool must_wait() const override;
  Result<> build(Burst& burst, std::uint32_t max_packets) override;

  Peer& peer_;
};

}  // namespace softhca::transport::dc
