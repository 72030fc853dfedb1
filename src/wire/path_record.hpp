// The subnet administrator's description of a path between two ports.
#pragma once

#include <array>
#include <cstddef>

#include "softhca/types.hpp"

namespace softhca::wire {

/// Always reversible, and its MTU, rate and lifetime are exact.
struct PathRecord {
  std::uint64_t service = 0;
  Gid destination;
  Gid source;
  Lid destination_lid{};
  Lid source_lid{};
  std::uint32_t flow_label = 0;
  std::uint8_t hop_limit = 0;
  std::uint8_t traffic_class = 0;
  Pkey pkey = default_pkey;
  std::uint8_t service_level = 0;
  Mtu mtu{};
  std::uint8_t rate = 0;
  /// A packet lives at most 4.096 µs × 2^packet_lifetime.
  std::uint8_t packet_lifetime = 0;

  bool operator==(const PathRecord&) const = default;
};

/// The selector that says "exactly this value".
inline constexpr std::uint8_t select_exactly = 2;

using PackedPathRecord = std::array<std::byte, 64>;

PackedPathRecord pack(PathRecord path);
PathRecord unpack(const PackedPathRecord& packed);

}  // namespace softhca::wire
