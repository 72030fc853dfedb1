// The codes that path and multicast records have for a link's rate.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace softhca::wire {

/// In units of 100 Mb/s, by code.
inline constexpr std::array<std::uint16_t, 22> rates{0,    0,    25,   100, 300, 50,   200,  400,
                                                     600,  800,  1200, 140, 560, 1120, 1680, 250,
                                                     1000, 2000, 3000, 280, 500, 4000};

/// Codes that came later than these are faster than any link here.
constexpr std::uint32_t rate_of(std::uint8_t code) {
  return code < rates.size() ? rates[code] : UINT16_MAX;
}

constexpr std::uint8_t slower_rate(std::uint8_t a, std::uint8_t b) {
  return rate_of(a) <= rate_of(b) ? a : b;
}

/// `speed` is that of a lane, as ibv_port_attr::active_speed codes it.
constexpr std::uint8_t rate_code(std::uint8_t lanes, std::uint8_t speed) {
  const int lane = speed <= 4    ? 25 * speed
                   : speed == 8  ? 100
                   : speed == 16 ? 140
                                 : 250 * (speed / 32);
  return static_cast<std::uint8_t>(std::ranges::find(rates, lane * lanes) - rates.begin());
}

}  // namespace softhca::wire
