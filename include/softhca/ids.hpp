// Numbers that name things, each a type of its own so that they cannot be mixed up.
#pragma once

#include <array>
#include <bit>
#include <chrono>
#include <cstdint>
#include <type_traits>

namespace softhca {

enum class Qpn : std::uint32_t {};
enum class Srqn : std::uint32_t {};
enum class Lid : std::uint16_t {};
enum class Lkey : std::uint32_t {};
enum class Rkey : std::uint32_t {};
enum class Qkey : std::uint32_t {};
enum class Pkey : std::uint16_t {};
enum class Guid : std::uint64_t {};
/// An address as the peer's region knows it.
enum class RemoteAddress : std::uint64_t {};

/// Ports count from 1.
using PortNumber = std::uint8_t;

/// The plain number inside an id or an enumerator.
template <class Enum>
requires std::is_enum_v<Enum>
constexpr std::underlying_type_t<Enum> raw(Enum id) {
  return static_cast<std::underlying_type_t<Enum>>(id);
}

inline constexpr Qpn multicast_qpn{0xffffff};
inline constexpr Lid first_multicast_lid{0xc000};
inline constexpr Lid permissive_lid{0xffff};
inline constexpr Pkey default_pkey{0xffff};

/// A packet sequence number: 24 bits, ordered on a circle.
class Psn {
 public:
  constexpr Psn() = default;
  constexpr explicit Psn(std::uint32_t value) : value_(value & mask) {}

  [[nodiscard]] constexpr std::uint32_t value() const { return value_; }
  constexpr Psn operator+(std::uint32_t packets) const { return Psn(value_ + packets); }
  constexpr Psn operator-(std::uint32_t packets) const { return Psn(value_ - packets); }
  constexpr Psn& operator+=(std::uint32_t packets) { return *this = *this + packets; }
  /// The shorter way round from `other` to here; negative if this one is earlier.
  constexpr std::int32_t operator-(Psn other) const {
    return static_cast<std::int32_t>((value_ - other.value_) << 8) >> 8;
  }
  constexpr bool operator==(const Psn&) const = default;
  constexpr auto operator<=>(Psn other) const { return (*this - other) <=> 0; }

 private:
  static constexpr std::uint32_t mask = 0xffffff;
  std::uint32_t value_ = 0;
};

/// A global identifier, in network order. On RoCE it is an IPv6 or IPv4-mapped address.
struct Gid {
  std::array<std::uint8_t, 16> bytes{};

  [[nodiscard]] constexpr bool empty() const { return *this == Gid{}; }
  [[nodiscard]] constexpr bool multicast() const { return bytes[0] == 0xff; }
  [[nodiscard]] constexpr bool ipv4() const {
    constexpr std::array<std::uint8_t, 4> mapped{0, 0, 0xff, 0xff};
    const auto words = std::bit_cast<std::array<std::uint32_t, 4>>(bytes);
    return (words[0] | words[1]) == 0 && words[2] == std::bit_cast<std::uint32_t>(mapped);
  }
  /// Each packet is worth several of these, and the default would call memcmp.
  constexpr bool operator==(const Gid& other) const {
    const auto ours = std::bit_cast<std::array<std::uint64_t, 2>>(bytes);
    const auto theirs = std::bit_cast<std::array<std::uint64_t, 2>>(other.bytes);
    return ours[0] == theirs[0] && ours[1] == theirs[1];
  }
  constexpr auto operator<=>(const Gid&) const = default;
};

using Mac = std::array<std::uint8_t, 6>;

using Duration = std::chrono::nanoseconds;
/// A moment on the fabric's clock, which is CLOCK_MONOTONIC or virtual.
using Instant = std::chrono::time_point<std::chrono::steady_clock, Duration>;
inline constexpr Instant never = Instant::max();

}  // namespace softhca
