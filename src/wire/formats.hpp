// Packet headers as they lie on the wire.
#pragma once

#include "base/big_endian.hpp"
#include "wire/headers.hpp"

namespace softhca::wire {

struct Lrh {
  static constexpr std::uint8_t management_lane = 15;
  static constexpr std::uint8_t next_is_bth = 2;
  static constexpr std::uint8_t next_is_grh = 3;

  /// 4 bits each.
  std::uint8_t lane_and_version;
  /// 4 bits, and the low 2.
  std::uint8_t level_and_next;
  Be16 destination;
  /// From here to the ICRC.
  Be16 length_in_words;
  Be16 source;
};

struct EthernetHeader {
  static constexpr std::uint16_t roce_v1 = 0x8915;

  Mac destination;
  Mac source;
  Be16 type;
};

struct VlanTag {
  /// 3 bits, and the low 12.
  Be16 priority_and_id;
  Be16 type;
};

/// A GRH has the same layout.
struct Ipv6Header {
  Be32 version_class_flow;
  Be16 payload_length;
  std::uint8_t next_header;
  std::uint8_t hop_limit;
  Gid source;
  Gid destination;
};

struct Ipv4Header {
  std::uint8_t version_and_length;
  std::uint8_t type_of_service;
  Be16 total_length;
  Be16 id;
  Be16 flags_and_offset;
  std::uint8_t time_to_live;
  std::uint8_t protocol;
  Be16 checksum;
  Be32 source;
  Be32 destination;
};

struct UdpHeader {
  static constexpr std::uint16_t roce_v2_port = 4791;

  Be16 source_port;
  Be16 destination_port;
  Be16 length;
  Be16 checksum;
};

struct Bth {
  static constexpr std::uint8_t solicited = 0x80;
  static constexpr std::uint8_t migrated = 0x40;
  static constexpr unsigned pad_shift = 4;
  static constexpr std::uint8_t version_mask = 0x0f;
  /// Above the PSN.
  static constexpr std::uint32_t wants_ack = 1U << 31;

  std::uint8_t opcode;
  std::uint8_t flags;
  Be16 pkey;
  /// The low 24 bits of each.
  Be32 destination_qp;
  Be32 psn;
};

struct Deth {
  Be32 qkey;
  /// The low 24 bits.
  Be32 source_qp;
};

static_assert(sizeof(Lrh) == lrh_size && sizeof(EthernetHeader) == ethernet_header_size);
static_assert(sizeof(Ipv6Header) == grh_size && sizeof(Ipv4Header) == ipv4_header_size);
static_assert(sizeof(UdpHeader) == udp_header_size);
static_assert(sizeof(Bth) == bth_size && sizeof(Deth) == deth_size);

}  // namespace softhca::wire
