// The local link under capture or packet faults. Messages fall to single packets, and each is
// recorded and judged as it leaves its port. One that passes takes the ordinary way at once. One
// that is held up goes to the fabric's owner, which takes it that same way later.
#pragma once

#include "link/local/local_link.hpp"
#include "link/tap/notices.hpp"
#include "link/tap/rate_pacer.hpp"

namespace softhca::link {

/// Then the payload. An unreliable QP may be gone when its packet arrives, so all that the link
/// needs of it comes along.
struct HeldRequest {
  QpName sender;
  transport::Parameters parameters;
  Path path;
  Qpn destination;
  Burst burst;
  transport::DatagramTarget target;
};

/// Then the payload.
struct HeldAnswer {
  QpName requester;
  Return back;
};

class TapLink final : public LocalLink {
 public:
  TapLink(const Sender& sender, Link* remote);

  std::uint32_t room() override;
  bool send(Burst& burst) override;

  // For the fabric's owner. False if the receiver was busy.
  bool release(const HeldRequest& held, ByteView payload);
  void release(const HeldAnswer& held, ByteView payload);

 private:
  struct Packet;

  [[nodiscard]] const transport::DatagramTarget& target() const override {
    return held_ != nullptr ? held_->target : requester_.target();
  }
  [[nodiscard]] bool signaled() const override { return held_ != nullptr || requester_.signaled(); }
  bool lets_pass(const Burst& burst, const Route& route, Volume volume) override;
  bool reaches(const fabric::Recipient& recipient) override;
  void postpone() override;
  bool report(const Burst& burst, Outcome outcome, const Route& route, Volume volume) override;
  bool carry_back(const Return& back) override;

  [[nodiscard]] bool has_one_peer() const { return is_connected(type()) && !is_dc(type()); }
  [[nodiscard]] fabric::Occasion request_occasion(const Burst& burst, const Route& route) const;
  [[nodiscard]] fabric::Occasion answer_occasion(const Return& back,
                                                 fabric::OpcodeClass opcode) const;
  /// Of the packets that carry the burst's data, which for a read are its answer.
  [[nodiscard]] fabric::Occasion data_occasion(const Burst& burst, const Route& route) const;
  bool send_paced(Burst& burst);
  /// Takes the port's time for packets that no other fault has to see.
  void charge(fabric::Occasion occasion, Volume volume);
  void judge(Packet& packet, Volume volume);
  memory::Copied stage(Packet& packet, const memory::Payload& payload) const;
  void record(Packet& packet, AdapterState& from, const Address& address, const Route& route) const;
  bool is_lost(const Packet& packet);
  void carry_back_one(const Return& back);

  const adapter::SharedFabric& fabric_;
  fabric::TapState& state_;
  RatePacer pacer_;
  /// The packet in hand, if it is one that was held up and none of the requester's.
  const HeldRequest* held_ = nullptr;
  bool busy_ = false;
};

}  // namespace softhca::link
