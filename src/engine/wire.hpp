// Whose turn it is to read from the link to other machines.
//
// Whoever posts a request sends it. The fabric's owner receives, but waking it costs more than a
// packet's whole journey. So a program that polls a CQ receives for itself, and the owner stands
// aside for as long as it keeps that up.
#pragma once

#include "engine/engine.hpp"
#include "link/tap/udp_tap.hpp"
#include "link/udp/inbox.hpp"

namespace softhca::engine {

/// Thread-safe.
class Wire final : public link::UdpEndpoint {
 public:
  /// Joins `engine`, which must not be at work yet, and not afterwards either.
  Wire(Engine& engine, fabric::Uplink& uplink);
  ~Wire() override;

  /// For a program that has found a CQ empty. True if packets have come.
  bool poll();
  /// For a program that has armed a CQ, and may go to sleep.
  void hand_back();

  /// For the fabric's owner. Returns when to call it again at the latest.
  Instant step(Instant now);
  /// Whether the owner has to step when something arrives.
  [[nodiscard]] bool wants_arrivals() const { return wants_arrivals_; }
  // For the fabric's owner: a packet that the tap has kept back goes on its way.
  /// It must be sealed for the IPv4 ID 0.
  void send_untapped(const link::UdpCrossing& crossing, ByteView packet);
  /// False if it has to be offered again later. A step must follow.
  bool arrive_untapped(const link::UdpCrossing& crossing, ByteView packet, Instant now);

 private:
  void run(AdapterState& adapter, QpRecord& qp) override { engine_.ring(adapter, qp); }
  link::Inbox::Reading read(Instant now, link::Inbox::Reader reader);
  [[nodiscard]] bool user_polls(Instant now) const;

  Engine& engine_;
  std::atomic<unsigned> polls_since_arming_{0};

  /// Guards the next two.
  std::atomic_flag reading_;
  /// The end of this process's turn as the reader, which it keeps while it is in mid-batch.
  Instant turn_until_{};
  link::Inbox inbox_;

  // The owner's.
  bool wants_arrivals_ = true;
  Instant next_look_{};
  Duration look_period_{};
  /// How long the owner stays the next time that the user leaves packets lying.
  Duration distrust_{};
};

}  // namespace softhca::engine
