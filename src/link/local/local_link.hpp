// The link inside a fabric: the sender's thread runs the peer's responder, and has its answer at
// once. See connections.cpp, dynamic_connections.cpp, datagrams.cpp, reliable_datagrams.cpp and
// tunnel.cpp.
#pragma once

#include "fabric/routing.hpp"
#include "link/receiver.hpp"
#include "link/reply_order.hpp"
#include "transport/ud/checksums.hpp"

namespace softhca::link {

inline transport::Origin origin_of(const QpRecord& sender, const Route& route) {
  return {.qp = sender.connection.parameters.number,
          .lid = route.from_lid,
          .service_level = route.service_level,
          .ethernet = route.from_lid == Lid{}};
}

/// An answer on its way back.
struct Return {
  Answer answer;
  /// Where the responder's own path leads, which a mistake can make somewhere else.
  Route route;
  Qpn addressee;
  std::uint8_t from_adapter;
  Qpn responder;
  /// What the responder sends it to.
  Address address;
};

class LocalLink : public Link {
 public:
  /// `remote` takes the datagrams for other machines, and may be null.
  LocalLink(const Sender& sender, Link* remote);
  virtual ~LocalLink() = default;

  std::uint32_t room() override { return max_packets_; }
  bool send(Burst& burst) override;

 protected:
  // The steps at which the tap comes in.
  [[nodiscard]] virtual const transport::DatagramTarget& target() const {
    return requester_.target();
  }
  [[nodiscard]] virtual bool signaled() const { return requester_.signaled(); }
  /// A burst has its route. False if it goes no further now, and the requester knows.
  virtual bool lets_pass(const Burst& /*burst*/, const Route& /*route*/, Volume /*volume*/) {
    return true;
  }
  /// For a copy of a datagram or frame that has no one destination.
  virtual bool reaches(const fabric::Recipient& /*recipient*/) { return true; }
  /// The burst has to wait before it can leave.
  virtual void postpone() { requester_.postpone(); }
  /// Tells the requester. False if the burst has not left.
  virtual bool report(const Burst& burst, Outcome outcome, const Route& route, Volume volume);
  /// True if the requester has heard it, and no tap had a part in that.
  virtual bool carry_back(const Return& back) { return hear(back); }

  void send_on_connection(const Burst& burst);
  void send_datagram(const Burst& burst);
  void send_reliable_datagram(const Burst& burst);
  void send_frame(const Burst& burst);
  [[nodiscard]] Volume volume_of_answer(const Return& back) const {
    return type() == QpType::srd ? queues::srd_volume_of(back.answer, back.route)
                                 : volume_of(back.answer, back.route);
  }
  /// Hands an answer to the requester. False if it is not admitted.
  bool hear(const Return& back);
  /// Notes and reports why the burst in hand goes unanswered.
  void drop(QpName recipient, const Reason& reason);

  /// Of a burst, and of a read's response.
  std::uint32_t max_packets_;

 private:
  /// A datagram or frame on its way.
  struct Datagram {
    const Burst& burst;
    transport::Origin origin;
    const wire::Grh* grh;
    Pkey pkey;
    Volume volume;
    bool multicast;
  };

  [[nodiscard]] adapter::CqRecord& send_cq() const { return adapter_.cq(qp_.send_cq); }
  /// The second step of reply_order.hpp. False if the burst has to wait.
  bool mark(const Burst& burst, DeliveryMark& mark) const;
  /// Runs `use(receiver)` for its outcome, if the QP is there.
  template <class Use>
  Outcome deliver_to(AdapterState& there, std::uint32_t identity, Use use);
  /// The burst has reached a port, and no QP there.
  Outcome miss(QpName recipient, const Reason& reason);
  void conclude(Receiver& receiver, Outcome outcome, Answer::Kind nak);

  void exchange(const Burst& burst, const Route& route, Volume volume, Receiver& receiver);
  void pair_with(QpRecord& peer);

  // For a DC initiator.
  Outcome receive_at_dc_target(const Burst& burst, const Route& route, Receiver& receiver,
                               Answer& answer);
  void address_to_initiator(const Route& route, const Receiver& receiver, Return& back);
  void count_for_switches(AdapterState& from, const Route& route, Volume volume) const;

  /// Looks for an IP packet, as the adapter that receives it would. False if the requester has the
  /// burst back.
  bool inspect(const Burst& burst, LinkLayer link_layer, transport::ud::PacketStart& start,
               transport::Origin& origin);
  Outcome deliver(const Datagram& datagram, const fabric::Recipient& recipient);
  /// `recipients(visit)` names who gets it, and `deliver_all()` hands it to them.
  template <class Recipients, class Deliver>
  bool send_to(const Datagram& datagram, const Route& route, Recipients recipients,
               Deliver deliver_all);
  template <class Recipients>
  Outcome deliver_copies(const Datagram& datagram, Recipients recipients);

  // For QP1 on an SR-IOV adapter.
  void send_through_tunnel(const Burst& burst);
  /// `addressed` is the function that the route leads to.
  Outcome deliver_through_tunnel(const Datagram& datagram, AdapterState& addressed,
                                 PortNumber port);

  Link* remote_;
  bool missed_ = false;
};

template <class Use>
Outcome LocalLink::deliver_to(AdapterState& there, std::uint32_t identity, Use use) {
  Outcome outcome = Outcome::busy;
  const Reached reached = with_receiver(environment_, executor_, there, identity,
                                        [&](Receiver& receiver) { outcome = use(receiver); });
  if (reached == Reached::yes || reached == Reached::busy) return outcome;
  return miss({there.index, identity}, reached == Reached::in_error
                                           ? Reason(reasons::PeerNotReady{QpState::error})
                                           : Reason(reasons::NoSuchQp{Qpn{identity}}));
}

}  // namespace softhca::link
