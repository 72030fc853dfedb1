// CRC-32, as Ethernet and zlib have it, and the arithmetic of its polynomials.
#pragma once

#include <cstdint>

#include "base/bytes.hpp"

namespace softhca::wire::crc32 {

/// The CRC of what `crc` is the CRC of, followed by `bytes`. That of nothing is 0.
std::uint32_t extend(std::uint32_t crc, ByteView bytes);

// Polynomials modulo that of CRC-32, with the constant term in the top bit.
inline constexpr std::uint32_t modulus = 0xedb88320;
inline constexpr std::uint32_t unit = 0x80000000;

constexpr std::uint32_t times_x(std::uint32_t p) { return p >> 1 ^ (p & 1) * modulus; }
constexpr std::uint32_t over_x(std::uint32_t p) {
  return (p & unit) != 0 ? (p ^ modulus) << 1 | 1 : p << 1;
}

}  // namespace softhca::wire::crc32
