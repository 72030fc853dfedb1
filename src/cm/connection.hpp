// One end of a connection, or of a look-up of a datagram service, and what follows for its QP.
#pragma once

#include <memory>

#include "mad/network.hpp"
#include "wire/cm_messages.hpp"

namespace softhca::cm {

using mad::MadRoute;
using mad::Network;
using mad::PortId;
using mad::PortInfo;

enum class CmState : std::uint8_t {
  idle,
  req_sent,
  req_received,
  rep_sent,
  rep_received,
  established,
  dreq_sent,
  dreq_received,
  time_wait,
  sidr_req_sent,
  sidr_req_received,
  sidr_rep_sent,
};

/// What one end offers the other. In an event, the two depths are from the receiver's side.
struct ConnectionOffer {
  Bytes private_data;
  Qpn qp{};
  Qkey qkey{};
  std::uint8_t responder_resources = 0;
  std::uint8_t initiator_depth = 0;
  std::uint8_t retry_count = 0;
  std::uint8_t rnr_retry_count = 0;
  bool flow_control = false;
  bool srq = false;
  /// Enhanced connection establishment: passed on, never looked at.
  std::uint32_t vendor = 0;
  std::uint32_t vendor_options = 0;
};

struct Connection {
  wire::CommId local_id{};
  wire::CommId remote_id{};
  CmState state = CmState::idle;
  /// The peer asked for it.
  bool passive = false;
  /// The consumer's name for it. Without one, it only finishes its disconnection.
  std::optional<std::uint32_t> owner;
  /// A request that the consumer has taken up: a repeated REQ gets an MRA.
  bool acknowledged = false;
  std::uint64_t transaction = 0;
  std::uint64_t service = 0;
  MadRoute route;
  Guid remote_guid{};

  QpType type{};
  Qpn local_qp{};
  Qpn remote_qp{};
  Psn receive_psn;
  Psn send_psn;
  Mtu mtu{};
  std::uint8_t responder_resources = 0;
  std::uint8_t initiator_depth = 0;
  std::uint8_t retry_count = 0;
  std::uint8_t rnr_retry_count = 0;
  std::uint8_t ack_timeout = 0;

  /// How long the peer may take to answer, and how often to ask again.
  Duration response_timeout{};
  std::uint8_t max_retries = 0;
  /// The last message, while it may have to be sent again.
  std::unique_ptr<wire::Mad> repeatable;
  Duration retry_interval{};
  std::uint8_t retries_left = 0;
  Instant deadline = never;
};

/// 4.096 µs × 2^exponent, the unit of every time in the protocol.
Duration protocol_time(std::uint8_t exponent);

/// The exponent nearest to the time for a packet's way there and back plus the peer's delay.
std::uint8_t ack_timeout_for(std::uint8_t packet_lifetime, std::uint8_t ack_delay);

/// The attributes that take the connection's QP to `state`: INIT, RTR or RTS.
Result<QpChange> qp_change_for(const Connection& connection, QpState state);

}  // namespace softhca::cm
