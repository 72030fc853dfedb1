// The local link under capture or faults. Messages fall to single packets, and each is recorded and
// judged as it leaves its port. One that passes takes the link's ordinary way at once. One that is
// held up goes to the fabric's owner, which takes it that same way later.
#pragma once

#include "engine/counting.hpp"
#include "engine/tap/parcels.hpp"
#include "fabric/routing.hpp"

namespace softhca::engine {

class LocalLink;

class LinkTap {
 public:
  /// The most packets that a QP has on their way, which is also how many of a read's response come
  /// for one request.
  static constexpr std::uint32_t window = 512;

  /// The link consults it from now on.
  explicit LinkTap(LocalLink& link);

  /// Before the link carries the requester's burst in hand: cuts it, and `max_packets`, to size.
  /// False if nothing may be sent now.
  bool prepare(transport::Burst& burst, std::uint32_t& max_packets);

  // For the fabric's owner. False if the receiver was busy.
  bool release(const HeldRequest& held, ByteView payload);
  void release(const HeldAnswer& held, ByteView payload);

  // The rest is for the link.

  /// A packet has its route. False if it goes no further now, and the requester knows.
  bool lets_pass(const transport::Burst& burst, const adapter::Route& route, Volume volume);
  /// Notes how a packet has fared. False if the requester has long since been told that it left.
  bool note(transport::Outcome outcome);
  /// Whether the packet is one that was held up, and none of the requester's.
  [[nodiscard]] bool is_releasing() const { return held_ != nullptr; }
  /// Of the datagram that the link is carrying.
  [[nodiscard]] const transport::DatagramTarget& target() const;
  /// For a copy of a datagram or frame that has no one destination.
  bool is_cut_off(const fabric::Recipient& recipient);
  /// While the responder is still locked.
  void note_responder(const AdapterState& there, const QpRecord& peer);
  /// Takes the answer to the requester, packet by packet.
  void carry_back(const transport::Answer& answer, const adapter::Route& back, Qpn addressee,
                  bool cut_short);

 private:
  struct Passage;

  [[nodiscard]] bool sees_packets() const;
  bool stage(Passage& passage, const memory::Payload& payload) const;
  void record(Passage& passage, AdapterState& from, const Address& address,
              const adapter::Route& route) const;
  template <class Held>
  void hold_up(const Passage& passage, ParcelKind kind, const Held& held) const;
  bool is_lost(const Passage& passage);
  void carry_back_one(const HeldAnswer& answer);
  void hear(const HeldAnswer& answer);

  LocalLink& link_;
  const adapter::SharedFabric& fabric_;
  fabric::TapState& state_;
  const HeldRequest* held_ = nullptr;
  /// No fault or capture wants single packets.
  bool whole_ = false;
  bool busy_ = false;
  /// Who sends the answer, and where to.
  std::uint8_t responder_adapter_ = 0;
  Qpn responder_{};
  Address way_back_;
};

}  // namespace softhca::engine
