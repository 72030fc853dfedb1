// The two places that every packet to or from another machine passes.
#pragma once

#include "adapter/network_state.hpp"
#include "fabric/faults/table.hpp"
#include "queues/environment.hpp"

namespace softhca::link {

struct UdpCrossing {
  adapter::IpPath path;
  /// The port that sends it, or the first that has the address which it is for.
  std::uint8_t adapter;
  PortNumber port;
  std::uint16_t source_port;
  /// Of an arrival it is its place in the batch; `Icrc::recover_id` finds the true one.
  std::uint16_t ipv4_id;
  /// Of a departure.
  Qpn sender{};
};

inline bool tapped(const queues::Environment& environment) {
  return is_tapped(environment.fabric(), fabric::Tap::capture | fabric::Tap::packets);
}

// `packet` reaches from the BTH to the ICRC, and may be altered. False if it is lost or held up. An
// arrival has not been checked in any way yet. Both are in udp_tap.cpp.
bool tap_departure(const queues::Environment& environment, const UdpCrossing& crossing,
                   std::span<std::byte> packet);
bool tap_arrival(const queues::Environment& environment, const UdpCrossing& crossing,
                 std::span<std::byte> packet);

}  // namespace softhca::link
