// One process's end of the link to other machines, and whose turn it is to read from it.
//
// Whoever posts a request sends it. The fabric's owner receives, but waking it costs more than a
// packet's whole journey. So a program that polls a CQ receives for itself, and the owner stands
// aside for as long as it keeps that up.
#pragma once

#include "engine/wire_inbox.hpp"
#include "engine/wire_tap.hpp"

namespace softhca::engine {

/// Thread-safe.
class Wire {
 public:
  /// Room for a train, and for a payload on its way into one.
  struct Buffers {
    std::array<std::byte, fabric::train_buffer_size> train;
    std::array<std::byte, fabric::train_buffer_size> staging;
    /// Of the train, or of the latest one, which the next will probably follow.
    adapter::Course course;
    wire::Icrc icrc;
  };

  /// Joins `engine`, which must not be at work yet, and not afterwards either.
  Wire(Engine& engine, fabric::Uplink& uplink);
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  ~Wire();

  [[nodiscard]] Engine& engine() const { return engine_; }
  [[nodiscard]] fabric::Uplink& uplink() const { return uplink_; }
  [[nodiscard]] adapter::NetworkState& state() const { return state_; }
  /// The most packets of that size that one QP sends ahead.
  [[nodiscard]] std::uint32_t greatest_window(std::uint32_t mtu) const;

  std::unique_ptr<Buffers> borrow_buffers();
  void return_buffers(std::unique_ptr<Buffers> buffers);

  /// `path` as the uplink takes it most cheaply.
  adapter::IpPath for_uplink(adapter::IpPath path);

  /// The QP has traffic with another machine.
  void note_use(const QpRecord& qp, Instant now);
  /// This process is busy with the link, and will poll again.
  void note_presence();

  /// For a program that has found a CQ empty. True if packets have come.
  bool poll();
  /// For a program that has armed a CQ, and may go to sleep.
  void hand_back();

  /// For the fabric's owner. Returns when to call it again at the latest.
  Instant step(Instant now);
  /// Whether the owner has to step when something arrives.
  [[nodiscard]] bool wants_arrivals() const { return wants_arrivals_; }
  /// For the fabric's owner, before it ends.
  void send_held_acknowledgement();
  // For the fabric's owner: a packet that the tap has kept back goes on its way.
  /// It must be sealed for the IPv4 ID 0.
  void send_untapped(const WireCrossing& crossing, ByteView packet);
  /// False if it has to be offered again later. A step must follow.
  bool arrive_untapped(const WireCrossing& crossing, ByteView packet, Instant now);

 private:
  [[nodiscard]] ProcessId self() const { return engine_.site().locker.self; }
  Inbox::Reading read(Instant now, Inbox::Reader reader);
  [[nodiscard]] bool user_polls(Instant now) const;

  Engine& engine_;
  fabric::Uplink& uplink_;
  adapter::NetworkState& state_;
  std::uint32_t window_bytes_;
  std::array<std::atomic<Buffers*>, 4> spare_buffers_{};
  std::atomic<unsigned> polls_since_arming_{0};

  /// Guards the next two.
  std::atomic_flag reading_;
  /// The end of this process's turn as the reader, which it keeps while it is in mid-train.
  Instant turn_until_{};
  Inbox inbox_;

  // The owner's.
  bool wants_arrivals_ = true;
  Instant next_look_{};
  Duration look_period_{};
  /// How long the owner stays the next time that the user leaves packets lying.
  Duration distrust_{};
};

}  // namespace softhca::engine
