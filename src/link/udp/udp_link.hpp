// The sending side of the link to other machines: a requester's bursts leave as packets, as far as
// its window lets them. inbox.hpp brings the answers.
#pragma once

#include "link/udp/outbox.hpp"

namespace softhca::link {

/// For a datagram whose address leaves the fabric.
class UdpLink : public Link {
 public:
  UdpLink(const Sender& sender, UdpEndpoint& endpoint)
      : Link(sender), endpoint_(endpoint), outbox_(endpoint) {}
  virtual ~UdpLink() = default;

  std::uint32_t room() override { return 1; }
  bool send(Burst& burst) override;

 protected:
  /// False if it has not left, and the requester knows.
  bool emit(const adapter::UdpRoute& to, const Route& route, const Burst& burst, Instant now);
  /// What cannot be sent is reported as the QP's. False if the socket was only full.
  bool flush();

  UdpEndpoint& endpoint_;
  Outbox outbox_;
};

/// For a connected QP whose route is `foreign`.
class UdpConnection final : public UdpLink {
 public:
  /// `requester` is the sender's.
  UdpConnection(const Sender& sender, transport::rc::Requester& requester, UdpEndpoint& endpoint);

  std::uint32_t room() override;
  bool send(Burst& burst) override;
  Instant finish() override;

 private:
  Instant continue_response();
  bool acknowledge_first();

  Instant now_;
  adapter::UdpRoute to_;
  Instant response_due_;
  /// Reliable: the packets between two requests for an ACK. Unreliable: those left of this turn.
  std::uint32_t allowed_;
};

}  // namespace softhca::link
