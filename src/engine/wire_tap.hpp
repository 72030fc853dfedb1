// The two places that every packet to or from another machine passes.
#pragma once

#include "adapter/network_state.hpp"
#include "engine/engine.hpp"

namespace softhca::engine {

struct WireCrossing {
  adapter::IpPath path;
  /// The port that sends it, or the first that has the address which it is for.
  std::uint8_t adapter;
  PortNumber port;
  std::uint16_t source_port;
  /// Of an arrival it is its place in the train; `Icrc::recover_id` finds the true one.
  std::uint16_t ipv4_id;
};

// `packet` reaches from the BTH to the ICRC, and may be altered. False loses it. An arrival has not
// been checked in any way yet.
inline bool tapped(const Engine& /*engine*/) { return false; }
inline bool tap_departure(const Engine& /*engine*/, const WireCrossing& /*crossing*/,
                          std::span<std::byte> /*packet*/) {
  return true;
}
inline bool tap_arrival(const Engine& /*engine*/, const WireCrossing& /*crossing*/,
                        std::span<std::byte> /*packet*/) {
  return true;
}

}  // namespace softhca::engine
