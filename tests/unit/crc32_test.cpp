// CRC-32 against its definition.
#include "wire/crc32.hpp"

#include <gtest/gtest.h>

#include <random>

namespace softhca::wire::crc32_test {
namespace {

std::uint32_t bit_by_bit(std::uint32_t crc, ByteView bytes) {
  crc = ~crc;
  for (const std::byte byte : bytes) {
    crc ^= std::to_integer<std::uint32_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc & 1) != 0 ? crc >> 1 ^ 0xedb88320 : crc >> 1;
  }
  return ~crc;
}

TEST(Crc32, HasTheUsualCheckValue) {
  EXPECT_EQ(crc32::extend(0, std::as_bytes(std::span("123456789", 9))), 0xcbf43926);
}

TEST(Crc32, IsRightAtAnyLengthAlignmentAndStart) {
  std::mt19937 random{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  Bytes bytes(4400);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  for (std::size_t length = 0; length <= 4300; length += length < 700 ? 1 : 43) {
    const ByteView part = ByteView(bytes).subspan(random() % 64, length);
    const auto start = static_cast<std::uint32_t>(random());
    ASSERT_EQ(crc32::extend(start, part), bit_by_bit(start, part)) << length;
  }
}

}  // namespace
}  // namespace softhca::wire::crc32_test
