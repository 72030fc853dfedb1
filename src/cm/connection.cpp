// A connection's times, and its QP's attributes.
#include "cm/connection.hpp"

#include <algorithm>

namespace softhca::cm {
namespace {

constexpr std::uint8_t max_time_exponent = 31;

bool knows_peer(CmState state) {
  return state == CmState::req_received || state == CmState::rep_sent ||
         state == CmState::rep_received || state == CmState::established;
}

QpChange to_init(const Connection& connection) {
  Access access = Access::remote_write;
  if (connection.responder_resources > 0) access = remote_access;
  return {.state = QpState::init,
          .access = access,
          .pkey_index = connection.route.pkey_index,
          .port = connection.route.address.port};
}

QpChange to_ready_to_receive(const Connection& connection) {
  QpChange change{.state = QpState::rtr,
                  .address = connection.route.address,
                  .mtu = connection.mtu,
                  .receive_psn = connection.receive_psn,
                  .destination = connection.remote_qp};
  if (connection.type == QpType::rc || connection.type == QpType::xrc_target) {
    change.responder_depth = connection.responder_resources;
    change.min_rnr_timer = 0;
  }
  return change;
}

QpChange to_ready_to_send(const Connection& connection) {
  QpChange change{.state = QpState::rts, .send_psn = connection.send_psn};
  if (is_reliable(connection.type)) change.timeout = connection.ack_timeout;
  if (connection.type == QpType::rc || connection.type == QpType::xrc_initiator) {
    change.retry_count = connection.retry_count;
    change.rnr_retry_count = connection.rnr_retry_count;
    change.initiator_depth = connection.initiator_depth;
  }
  return change;
}

}  // namespace

Duration protocol_time(std::uint8_t exponent) {
  return Duration(std::int64_t{4096} << std::min(exponent, max_time_exponent));
}

std::uint8_t ack_timeout_for(std::uint8_t packet_lifetime, std::uint8_t ack_delay) {
  const int round_trip = packet_lifetime + 1;
  const int longer = std::max<int>(round_trip, ack_delay);
  const int shorter = std::min<int>(round_trip, ack_delay);
  const int sum = longer - shorter <= 1 ? longer + 1 : longer;
  return static_cast<std::uint8_t>(std::min<int>(sum, max_time_exponent));
}

Result<QpChange> qp_change_for(const Connection& connection, QpState state) {
  if (state != QpState::init && state != QpState::rtr && state != QpState::rts) {
    return refuse(reasons::InvalidValue{Quantity::qp_state, raw(state)});
  }
  const bool early_init = state == QpState::init && connection.state == CmState::req_sent;
  if (!knows_peer(connection.state) && !early_init) {
    return refuse(reasons::OutOfTurn{CmCall::init_qp_attributes});
  }
  if (state == QpState::init) return to_init(connection);
  return state == QpState::rtr ? to_ready_to_receive(connection) : to_ready_to_send(connection);
}

}  // namespace softhca::cm
