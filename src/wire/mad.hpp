// Management datagrams: their size, and the header that all classes share.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "softhca/ids.hpp"

namespace softhca::wire {

inline constexpr std::size_t mad_size = 256;
inline constexpr std::size_t mad_header_size = 24;
inline constexpr std::uint8_t mad_base_version = 1;

inline constexpr Qpn gsi_qpn{1};
inline constexpr Qkey gsi_qkey{0x80010000};

using Mad = std::array<std::byte, mad_size>;

enum class MadClass : std::uint8_t { connection_management = 0x07 };

enum class MadMethod : std::uint8_t { get = 0x01, set = 0x02, send = 0x03, get_response = 0x81 };

/// The status of an answer to a method and attribute that nobody serves.
inline constexpr std::uint16_t mad_status_unsupported = 0x000c;

struct MadHeader {
  std::uint8_t base_version = mad_base_version;
  MadClass management_class{};
  std::uint8_t class_version = 0;
  MadMethod method{};
  std::uint16_t status = 0;
  std::uint16_t class_specific = 0;
  std::uint64_t transaction = 0;
  std::uint16_t attribute = 0;
  std::uint32_t modifier = 0;
};

MadHeader header_of(const Mad& mad);
void set_header(Mad& mad, MadHeader header);

}  // namespace softhca::wire
