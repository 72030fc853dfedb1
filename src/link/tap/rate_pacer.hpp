// Rate limits that are too high for packets to be held up one by one. The sender waits until its
// port is free, and then delivers at once what the port needs about 100 µs for.
#pragma once

#include "fabric/tap_state.hpp"
#include "queues/environment.hpp"

namespace softhca::link {

/// It lasts for one run of one QP's send queue.
class RatePacer {
 public:
  explicit RatePacer(const queues::Environment& environment);
  RatePacer(const RatePacer&) = delete;
  RatePacer& operator=(const RatePacer&) = delete;
  ~RatePacer();

  [[nodiscard]] bool active() const { return slowest_ != 0; }
  /// No other fault and no capture has to see each packet.
  [[nodiscard]] bool allows_bursts() const { return allows_bursts_; }
  [[nodiscard]] std::uint32_t packets_per_burst(std::uint32_t mtu) const;

  /// False if the QP has to wait for a timer instead. `within_message`: it has sent a part of it.
  bool await_turn(const fabric::Occasion& data, bool within_message);
  /// Whether the message in hand came after a pause.
  [[nodiscard]] bool is_alone() const { return alone_; }
  /// Has the faults take the port's time for a packet, and not hold it up.
  void stamp(fabric::Occasion& packet, Instant now) const;
  /// Tells the sender, once, if the rate is more than it reaches.
  void sent(const fabric::Occasion& data, std::uint64_t bytes, ProcessId sender);

 private:
  void end_turn(Instant now);
  /// Calls `visit(rule, link)`.
  template <class Visitor>
  void for_each_limit(const fabric::Occasion& data, Instant now, Visitor visit);

  const queues::Environment& environment_;
  fabric::FaultTable& faults_;
  /// In bits per second.
  std::uint64_t slowest_ = 0;
  bool allows_bursts_ = false;
  /// The port has had work ever since it was last taken.
  bool credit_ = false;
  bool alone_ = false;
  Duration waited_{};
  /// The link of the last turn, whose `last_delivery` is still to be set.
  fabric::Rule::Link* in_use_ = nullptr;
};

}  // namespace softhca::link
