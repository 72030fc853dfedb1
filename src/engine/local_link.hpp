// The link inside a fabric: the sender's thread runs the peer's responder, and has its answer at
// once. Connections are in local_link.cpp, datagrams and frames in local_datagrams.cpp.
#pragma once

#include "engine/counting.hpp"
#include "engine/queues.hpp"
#include "engine/tap/link_tap.hpp"
#include "fabric/routing.hpp"

namespace softhca::engine {

inline transport::Origin origin_of(const QpRecord& sender, const adapter::Route& route,
                                   const Address& address) {
  const bool ethernet = route.from_lid == Lid{};
  return {.qp = sender.connection.parameters.number,
          .lid = route.from_lid,
          // Only a VLAN tag could carry a priority.
          .service_level = ethernet ? std::uint8_t{0} : address.service_level,
          .ethernet = ethernet};
}

/// For the holder of the QP's sending lock.
class LocalLink {
 public:
  LocalLink(const Engine& engine, memory::Executor& executor, AdapterState& adapter, QpRecord& qp,
            transport::Requester& requester)
      : engine_(engine), executor_(executor), adapter_(adapter), qp_(qp), requester_(requester) {}

  /// Takes the requester's burst in hand, and tells it what became of it.
  void carry(const transport::Burst& burst, std::uint32_t max_packets) {
    if (is_connected(type())) [[likely]] {
      carry_connected(burst, max_packets);
    } else if (type() == QpType::raw_packet) {
      carry_frame(burst);
    } else {
      carry_datagram(burst);
    }
  }

 private:
  friend class LinkTap;
  using Outcome = transport::Outcome;
  using Route = adapter::Route;

  /// A datagram or frame on its way.
  struct Datagram {
    const transport::Burst& burst;
    transport::Origin origin;
    const wire::Grh* grh;
    Pkey pkey;
    Volume volume;
    bool multicast;
  };

  [[nodiscard]] QpType type() const { return qp_.connection.parameters.type; }

  const Route& refresh(Route& route, AdapterState& adapter, const QpRecord& qp);
  template <class Deliver>
  Outcome with_responder(AdapterState& there, std::uint32_t identity, Receiver& receiver,
                         Deliver deliver);
  [[nodiscard]] bool has_died(const QpRecord& peer) const;
  Outcome drop(const Reason& reason);
  /// The burst has reached a port, and no QP there.
  Outcome miss(QpName recipient, const Reason& reason) {
    missed_ = true;
    engine_.report_drop(adapter_, qp_, recipient, reason);
    return drop(reason);
  }
  static Outcome refuse_at(QpRecord& peer, const Reason& reason);
  void conclude(AdapterState& there, QpRecord& peer, Receiver& receiver, Outcome outcome,
                transport::Answer::Kind nak);
  /// False if the burst has not left.
  bool report(const transport::Burst& burst, Outcome outcome, const Route& route, Volume volume);

  void carry_connected(const transport::Burst& burst, std::uint32_t max_packets);
  Outcome arrive(const transport::Burst& burst, const Route& route, const Route& back,
                 QpRecord& peer, Receiver& receiver, transport::Answer& answer) const;
  void prove(QpRecord& peer);
  void hear(const transport::Answer& answer, const Route& back, Qpn addressee);

  void carry_datagram(const transport::Burst& burst);
  void send_datagram(const transport::Burst& burst);
  // For QP1 on an SR-IOV adapter: local_tunnel.cpp.
  void send_through_tunnel(const transport::Burst& burst);
  /// `addressed` is the function that the route leads to.
  Outcome deliver_through_tunnel(const Datagram& datagram, AdapterState& addressed,
                                 PortNumber port);
  void carry_frame(const transport::Burst& burst);
  Outcome deliver(const Datagram& datagram, const fabric::Recipient& recipient);
  Outcome deliver_copy(const Datagram& datagram, const fabric::Recipient& recipient,
                       Outcome so_far);

  const Engine& engine_;
  memory::Executor& executor_;
  AdapterState& adapter_;
  QpRecord& qp_;
  transport::Requester& requester_;
  bool missed_ = false;
  /// Null without capture and faults.
  LinkTap* tap_ = nullptr;
};

/// Runs `deliver(peer)` with the peer's responder locked, if there is such a QP.
template <class Deliver>
transport::Outcome LocalLink::with_responder(AdapterState& there, std::uint32_t identity,
                                             Receiver& receiver, Deliver deliver) {
  QpRecord& peer = there.qp(identity);
  const auto absent = [&] { return identity == 0 || peer.identity.load() != identity; };
  if (absent()) return miss({there.index, identity}, reasons::NoSuchQp{Qpn{identity}});
  if (peer.wanted.load(std::memory_order_relaxed)) return Outcome::busy;
  const Locked locked(peer.receiving.lock, executor_.locker);
  if (!locked) return Outcome::busy;
  if (absent() || has_died(peer))
    return miss({there.index, identity}, reasons::NoSuchQp{Qpn{identity}});
  if (locked.inherited() && !receiver.queue.catch_up()) return Outcome::busy;
  if (peer.connection.state.load() == QpState::error)
    return miss({there.index, identity}, reasons::PeerNotReady{QpState::error});
  return deliver(peer);
}

}  // namespace softhca::engine
