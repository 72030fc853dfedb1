#include "adapter/qp_transitions.hpp"

#include <array>

namespace softhca::adapter {
namespace attribute {
namespace {

struct Attributes {
  std::uint32_t required = 0;
  std::uint32_t optional = 0;
};

struct Transition {
  QpState from, to;
  Attributes special, ud, uc, rc, xrc_initiator, xrc_target, raw_packet;

  [[nodiscard]] constexpr Attributes of(QpType type) const {
    switch (type) {
      case QpType::ud: return ud;
      case QpType::srd:
        return {ud.required, ud.optional | (from == QpState::rtr ? rnr_retry_count : 0)};
      case QpType::uc: return uc;
      case QpType::rc: return rc;
      case QpType::xrc_initiator: return xrc_initiator;
      case QpType::xrc_target: return xrc_target;
      case QpType::raw_packet: return raw_packet;
      default: return special;
    }
  }
};

// Sets that recur.
constexpr std::uint32_t keys = pkey_index | qkey;
constexpr std::uint32_t placement = pkey_index | port | access;
constexpr std::uint32_t peer = address | mtu | destination | receive_psn;
constexpr std::uint32_t responding = responder_depth | min_rnr_timer;
constexpr std::uint32_t requesting = timeout | retry_count | rnr_retry_count | initiator_depth;
constexpr std::uint32_t at_rtr = alternate_path | access | pkey_index;
constexpr std::uint32_t live_datagram = current_state | qkey;
constexpr std::uint32_t live = current_state | alternate_path | access | migration;
constexpr std::uint32_t drained = address | at_rtr | migration;

constexpr Transition to_rts_again(QpState from) {
  return {.from = from,
          .to = QpState::rts,
          .special = {0, live_datagram},
          .ud = {0, live_datagram},
          .uc = {0, live},
          .rc = {0, live | min_rnr_timer},
          .xrc_initiator = {0, live},
          .xrc_target = {0, live | min_rnr_timer}};
}

constexpr Attributes may_notify{0, notify_when_drained};

constexpr std::array transitions{
    Transition{.from = QpState::reset,
               .to = QpState::init,
               .special = {keys},
               .ud = {keys | port},
               .uc = {placement},
               .rc = {placement},
               .xrc_initiator = {placement},
               .xrc_target = {placement},
               .raw_packet = {port}},
    Transition{.from = QpState::init,
               .to = QpState::init,
               .special = {0, keys},
               .ud = {0, keys | port},
               .uc = {0, placement},
               .rc = {0, placement},
               .xrc_initiator = {0, placement},
               .xrc_target = {0, placement}},
    Transition{.from = QpState::init,
               .to = QpState::rtr,
               .special = {0, keys},
               .ud = {0, keys},
               .uc = {peer, at_rtr},
               .rc = {peer | responding, at_rtr},
               .xrc_initiator = {peer, at_rtr},
               .xrc_target = {peer | responding, at_rtr}},
    Transition{.from = QpState::rtr,
               .to = QpState::rts,
               .special = {send_psn, live_datagram},
               .ud = {send_psn, live_datagram},
               .uc = {send_psn, live},
               .rc = {send_psn | requesting, live | min_rnr_timer},
               .xrc_initiator = {send_psn | requesting, live},
               .xrc_target = {send_psn | timeout, live | min_rnr_timer}},
    to_rts_again(QpState::rts),
    Transition{QpState::rts, QpState::sqd, may_notify, may_notify, may_notify, may_notify,
               may_notify, may_notify},
    Transition{.from = QpState::sqd,
               .to = QpState::sqd,
               .special = {0, keys},
               .ud = {0, keys},
               .uc = {0, drained},
               .rc = {0, drained | port | requesting | responding},
               .xrc_initiator = {0, drained | port | requesting},
               .xrc_target = {0, drained | port | timeout | responding}},
    to_rts_again(QpState::sqd),
    Transition{.from = QpState::sqe,
               .to = QpState::rts,
               .special = {0, live_datagram},
               .ud = {0, live_datagram},
               .uc = {0, current_state | access}},
};

/// DC has far fewer, and a target ends at RTR.
struct DcTransition {
  QpType type;
  QpState from, to;
  Attributes attributes;
};

constexpr std::array<DcTransition, 7> dc_transitions{{
    {QpType::dc_initiator, QpState::reset, QpState::init, {pkey_index | port}},
    {QpType::dc_initiator, QpState::init, QpState::init, {0, pkey_index | port}},
    {QpType::dc_initiator, QpState::init, QpState::rtr, {mtu, pkey_index | address}},
    {QpType::dc_initiator, QpState::rtr, QpState::rts, {send_psn | requesting, min_rnr_timer}},
    {QpType::dc_initiator, QpState::rts, QpState::rts, {0, min_rnr_timer}},
    {QpType::dc_target, QpState::reset, QpState::init, {placement}},
    {QpType::dc_target, QpState::init, QpState::rtr, {min_rnr_timer | address | mtu}},
}};

/// Empty if the type has no such transition.
std::optional<Attributes> attributes_of(QpType type, QpState from, QpState to) {
  for (const DcTransition& row : dc_transitions) {
    if (row.type == type && row.from == from && row.to == to) return row.attributes;
  }
  for (const Transition& row : transitions) {
    if (!is_dc(type) && row.from == from && row.to == to) return row.of(type);
  }
  return std::nullopt;
}

}  // namespace
}  // namespace attribute

std::uint32_t mask_of(const QpChange& change) {
  using namespace attribute;
  const auto bit = [](const auto& field, std::uint32_t value) { return field ? value : 0; };
  return bit(change.state, state) | bit(change.current_state, current_state) |
         bit(change.notify_when_drained, notify_when_drained) | bit(change.access, access) |
         bit(change.pkey_index, pkey_index) | bit(change.port, port) | bit(change.qkey, qkey) |
         bit(change.address, address) | bit(change.mtu, mtu) | bit(change.timeout, timeout) |
         bit(change.retry_count, retry_count) | bit(change.rnr_retry_count, rnr_retry_count) |
         bit(change.receive_psn, receive_psn) | bit(change.initiator_depth, initiator_depth) |
         bit(change.alternate_path, alternate_path) | bit(change.min_rnr_timer, min_rnr_timer) |
         bit(change.send_psn, send_psn) | bit(change.responder_depth, responder_depth) |
         bit(change.migration, migration) | bit(change.destination, destination);
}

Result<> check_transition(QpType type, QpState from, QpState to, std::uint32_t mask,
                          bool privileged) {
  using namespace attribute;
  const std::optional<Attributes> row = attributes_of(type, from, to);
  const bool always_open =
      to == QpState::reset || (to == QpState::error && (from != QpState::reset || privileged));
  if (!row && !always_open) return refuse(reasons::BadTransition{type, from, to});

  const auto [required, optional] = always_open ? Attributes{} : *row;
  const std::uint32_t missing = required & ~mask;
  const std::uint32_t surplus = mask & ~(required | optional | state);
  if (missing != 0 || surplus != 0) {
    return refuse(reasons::WrongAttributes{type, from, to, missing, surplus});
  }
  return {};
}

}  // namespace softhca::adapter
