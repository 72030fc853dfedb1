// The subnet administrator's header, and the records that a client fills in.
#pragma once

#include "softhca/types.hpp"
#include "wire/mad_classes.hpp"

namespace softhca::wire {

inline constexpr std::uint8_t administration_version = 2;
inline constexpr std::size_t record_offset = rmpp_data_offset(MadClass::administration);

enum class RecordKind : std::uint16_t {
  class_info = 0x01,
  node = 0x11,
  port = 0x12,
  lane_mapping = 0x13,
  switch_node = 0x14,
  unicast_table = 0x15,
  multicast_table = 0x17,
  manager = 0x18,
  link = 0x20,
  guids = 0x30,
  service = 0x31,
  pkey_table = 0x33,
  path = 0x35,
  lane_arbitration = 0x36,
  member = 0x38,
  subscription = 0xf3,
};

enum class AdministrationStatus : std::uint16_t {
  success = 0,
  bad_version = mad_status_bad_version,
  unsupported = mad_status_unsupported,
  no_resources = 0x100,
  invalid_request = 0x200,
  no_records = 0x300,
  too_many_records = 0x400,
  invalid_gid = 0x500,
  too_few_components = 0x600,
};

/// It follows the RMPP header.
struct AdministrationHeader {
  std::uint64_t key = 0;
  /// From one record to the next, in units of 8 bytes.
  std::uint16_t stride = 0;
  /// One bit for each of the record's components that the request means.
  std::uint64_t components = 0;

  void layout(auto&& io) {
    io.field(key, 64);
    io.field(stride, 16);
    io.reserved(16);
    io.field(components, 64);
  }
};

inline AdministrationHeader administration_header_of(const Mad& mad) {
  return unpack_from<AdministrationHeader>(ByteView(mad).subspan(RmppHeader::end));
}

inline void set_administration_header(Mad& mad, const AdministrationHeader& header) {
  pack_into(std::span(mad).first(record_offset).subspan(RmppHeader::end), header);
}

/// An MTU, a rate or a lifetime, and how it is meant.
struct Selected {
  enum class Selector : std::uint8_t { above, below, exactly, best };

  Selector selector = Selector::exactly;
  std::uint8_t value = 0;

  void layout(auto&& io) {
    io.field(selector, 2);
    io.field(value, 6);
  }
};

/// A path record as a query has it. The answer is a PathRecord.
struct PathQuery {
  /// Bits of the component mask. A `Selected` has two, its selector's and its value's.
  static constexpr std::uint64_t has_service = 3, has_destination = 1 << 2, has_source = 1 << 3,
                                 has_destination_lid = 1 << 4, has_source_lid = 1 << 5,
                                 has_flow_label = 1 << 8, has_traffic_class = 1 << 10,
                                 has_pkey = 1 << 13, has_service_level = 1 << 15, has_mtu = 3 << 16,
                                 has_rate = 3 << 18, has_lifetime = 3 << 20;

  std::uint64_t service = 0;
  Gid destination, source;
  Lid destination_lid{}, source_lid{};
  std::uint32_t flow_label = 0;
  std::uint8_t traffic_class = 0;
  Pkey pkey{};
  std::uint8_t service_level = 0;
  Selected mtu, rate, lifetime;

  void layout(auto&& io) {
    io.field(service, 64);
    io.field(destination);
    io.field(source);
    io.field(destination_lid, 16);
    io.field(source_lid, 16);
    io.reserved(4);
    io.field(flow_label, 20);
    io.reserved(8);
    io.field(traffic_class, 8);
    io.reserved(8);
    io.field(pkey, 16);
    io.reserved(12);
    io.field(service_level, 4);
    for (Selected* selected : {&mtu, &rate, &lifetime}) selected->layout(io);
  }
};

/// A port's membership of a multicast group.
struct MemberRecord {
  static constexpr std::uint64_t has_group = 1, has_port = 1 << 1, has_qkey = 1 << 2,
                                 has_lid = 1 << 3, has_mtu = 3 << 4, has_traffic_class = 1 << 6,
                                 has_pkey = 1 << 7, has_rate = 3 << 8, has_lifetime = 3 << 10,
                                 has_service_level = 1 << 12, has_flow_label = 1 << 13,
                                 has_hop_limit = 1 << 14, has_join_state = 1 << 16;
  /// What a request must have to name a membership, and to make a new group.
  static constexpr std::uint64_t to_name = has_group | has_port | has_join_state;
  static constexpr std::uint64_t to_create =
      has_qkey | has_traffic_class | has_pkey | has_service_level | has_flow_label;
  /// Bits of the join state. The other two are for those that keep no group alive.
  static constexpr std::uint8_t full_member = 1, full_sender = 8;

  Gid group, port;
  Qkey qkey{};
  Lid lid{};
  Selected mtu;
  std::uint8_t traffic_class = 0;
  Pkey pkey{};
  Selected rate, lifetime;
  std::uint8_t service_level = 0;
  std::uint32_t flow_label = 0;
  std::uint8_t hop_limit = 0, scope = 0, join_state = 0;

  void layout(auto&& io) {
    io.field(group);
    io.field(port);
    io.field(qkey, 32);
    io.field(lid, 16);
    mtu.layout(io);
    io.field(traffic_class, 8);
    io.field(pkey, 16);
    rate.layout(io);
    lifetime.layout(io);
    io.field(service_level, 4);
    io.field(flow_label, 20);
    io.field(hop_limit, 8);
    io.field(scope, 4);
    io.field(join_state, 4);
    io.reserved(1);  // A join by proxy.
    io.reserved(23);
  }
};

struct ServiceRecord {
  static constexpr std::uint64_t has_identity = 7, has_lease = 1 << 4;
  static constexpr std::uint32_t for_ever = UINT32_MAX;

  std::uint64_t id = 0;
  Gid port;
  Pkey pkey{};
  std::uint32_t lease_seconds = 0;
  std::array<std::byte, 64> name{}, data{};

  void layout(auto&& io) {
    io.field(id, 64);
    io.field(port);
    io.field(pkey, 16);
    io.reserved(16);
    io.field(lease_seconds, 32);
    io.reserved(128);  // The key, which is never shown.
    io.field(std::span<std::byte>(name));
    // Sixteen bytes each, as numbers of 1, 2, 4 and 8 bytes.
    for (std::size_t at = 0; at < data.size(); at += 1U << at / 16) {
      io.field(std::span(data).subspan(at, 1U << at / 16));
    }
  }
};

}  // namespace softhca::wire
