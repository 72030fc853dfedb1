// Integer fields in network order, for hardware and wire formats.
#pragma once

#include <bit>
#include <concepts>
#include <cstdint>

namespace softhca {

template <std::unsigned_integral Int>
constexpr Int to_big_endian(Int value) {
  if constexpr (std::endian::native == std::endian::big || sizeof(Int) == 1) {
    return value;
  } else if constexpr (sizeof(Int) == 2) {
    return __builtin_bswap16(value);
  } else if constexpr (sizeof(Int) == 4) {
    return __builtin_bswap32(value);
  } else {
    return __builtin_bswap64(value);
  }
}

template <std::unsigned_integral Int>
class BigEndian {
 public:
  BigEndian() = default;
  constexpr BigEndian(Int value)  // NOLINT(google-explicit-constructor)
      : stored_(to_big_endian(value)) {}

  [[nodiscard]] constexpr Int get() const { return to_big_endian(stored_); }

 private:
  Int stored_;
};

using Be16 = BigEndian<std::uint16_t>;
using Be32 = BigEndian<std::uint32_t>;
using Be64 = BigEndian<std::uint64_t>;

}  // namespace softhca
