// The two states of an InfiniBand port, with the values that PortInfo gives them.
#pragma once

#include <cstdint>

namespace softhca::wire {

/// From Init on a link carries subnet management, and in Active everything.
enum class PortState : std::uint8_t { unchanged, down, init, armed, active };
enum class PhysicalState : std::uint8_t { unchanged, sleep, polling, disabled, training, link_up };

inline constexpr std::uint64_t link_local_prefix = 0xfe80ULL << 48;

/// Bits of a port's capability mask.
namespace capability {
inline constexpr std::uint32_t subnet_manager = 1U << 1;
inline constexpr std::uint32_t traps = 1U << 3;
inline constexpr std::uint32_t automatic_migration = 1U << 5;
inline constexpr std::uint32_t lane_mapping = 1U << 6;
inline constexpr std::uint32_t system_image_guid = 1U << 11;
inline constexpr std::uint32_t extended_speeds = 1U << 14;
inline constexpr std::uint32_t communication_management = 1U << 16;
inline constexpr std::uint32_t capability_notices = 1U << 22;
inline constexpr std::uint32_t client_reregistration = 1U << 25;
inline constexpr std::uint32_t ip_based_gids = 1U << 26;
}  // namespace capability

}  // namespace softhca::wire
