// The packets that faults hold up, in the hands of the fabric's owner until they are due.
#pragma once

#include <map>

#include "engine/engine.hpp"
#include "link/tap/tap_link.hpp"

namespace softhca::engine {

class DelayLine {
 public:
  explicit DelayLine(Engine& engine) : engine_(engine) {}

  /// Beyond TapState::max_held it is lost.
  void add(const fabric::NoticeLabel& label, ByteView bytes);
  /// Sends on what is due, until the notices that this causes need collecting. Returns when to call
  /// it again.
  Instant release(Instant now);
  /// When the next packet is due, if so few are held that each can have its own wake-up.
  [[nodiscard]] Instant urgent_deadline() const { return urgent_deadline_; }

 private:
  struct Packet {
    link::NoticeKind kind;
    fabric::Stream stream;
    Bytes bytes;
  };

  /// False if a lock was busy.
  bool release(const Packet& packet, Instant now);
  bool release(const link::HeldRequest& held, ByteView payload);
  bool release(const link::HeldAnswer& held, ByteView payload);
  template <class Action>
  bool with_tap(AdapterState& adapter, QpRecord& qp, Action action);

  Engine& engine_;
  Instant urgent_deadline_ = never;
  /// By when they are due, and then by ticket.
  std::map<std::pair<Instant, std::uint64_t>, Packet> packets_;
};

}  // namespace softhca::engine
