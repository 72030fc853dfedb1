// The QP state machine: which transitions exist, and which attributes each takes.
#pragma once

#include <cstdint>

#include "softhca/reason.hpp"

namespace softhca::adapter {

/// The bits of ibv_qp_attr_mask.
namespace attribute {
inline constexpr std::uint32_t state = 1U << 0;
inline constexpr std::uint32_t current_state = 1U << 1;
inline constexpr std::uint32_t notify_when_drained = 1U << 2;
inline constexpr std::uint32_t access = 1U << 3;
inline constexpr std::uint32_t pkey_index = 1U << 4;
inline constexpr std::uint32_t port = 1U << 5;
inline constexpr std::uint32_t qkey = 1U << 6;
inline constexpr std::uint32_t address = 1U << 7;
inline constexpr std::uint32_t mtu = 1U << 8;
inline constexpr std::uint32_t timeout = 1U << 9;
inline constexpr std::uint32_t retry_count = 1U << 10;
inline constexpr std::uint32_t rnr_retry_count = 1U << 11;
inline constexpr std::uint32_t receive_psn = 1U << 12;
inline constexpr std::uint32_t initiator_depth = 1U << 13;
inline constexpr std::uint32_t alternate_path = 1U << 14;
inline constexpr std::uint32_t min_rnr_timer = 1U << 15;
inline constexpr std::uint32_t send_psn = 1U << 16;
inline constexpr std::uint32_t responder_depth = 1U << 17;
inline constexpr std::uint32_t migration = 1U << 18;
inline constexpr std::uint32_t capacity = 1U << 19;
inline constexpr std::uint32_t destination = 1U << 20;
}  // namespace attribute

std::uint32_t mask_of(const QpChange& change);

Result<> check_transition(QpType type, QpState from, QpState to, std::uint32_t mask,
                          bool privileged);

}  // namespace softhca::adapter
