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

enum class MadClass : std::uint8_t {
  lid_routed = 0x01,
  administration = 0x03,
  performance = 0x04,
  connection_management = 0x07,
  directed = 0x81,
};

enum class MadMethod : std::uint8_t {
  get = 0x01,
  set = 0x02,
  send = 0x03,
  trap = 0x05,
  trap_repress = 0x07,
  get_table = 0x12,
  remove = 0x15,
  get_response = 0x81,
};

/// The status of an answer to a method and attribute that nobody serves.
inline constexpr std::uint16_t mad_status_unsupported = 0x000c;
inline constexpr std::uint16_t mad_status_bad_version = 0x0004;
inline constexpr std::uint16_t mad_status_invalid_field = 0x001c;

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
