// All the headers of a datagram, which the driver builds itself for a special QP.
#pragma once

#include <optional>

#include "base/bytes.hpp"
#include "wire/headers.hpp"

namespace softhca::wire {

struct DatagramHeaders {
  LinkLayer link_layer = LinkLayer::infiniband;
  /// On Ethernet it is the VLAN tag's priority.
  std::uint8_t service_level = 0;
  std::uint8_t virtual_lane = 0;
  Lid destination_lid{};
  Lid source_lid{};
  Mac destination_mac{};
  /// Its type chooses between a GRH, and IP with UDP.
  GidEntry source;
  /// Ethernet needs one. Its `source_gid_index` is not on the wire.
  std::optional<GlobalRoute> global;
  bool solicited = false;
  Pkey pkey{};
  Qpn destination_qp{};
  Psn psn;
  Qkey qkey{};
  Qpn source_qp{};
  std::optional<std::uint32_t> immediate;

  bool operator==(const DatagramHeaders&) const = default;
};

/// Ethernet with a VLAN tag, IPv6 and UDP, and an immediate.
inline constexpr std::uint32_t max_datagram_headers =
    ethernet_header_size + 4 + grh_size + udp_header_size + bth_size + deth_size + immediate_size;

/// Only the first `size` bytes are ever initialised.
struct PackedHeaders {
  std::uint32_t size;
  std::array<std::byte, max_datagram_headers> bytes;

  /// False if they do not fit.
  bool append(ByteView more);
  [[nodiscard]] ByteView view() const { return {bytes.data(), size}; }
};

PackedHeaders pack(const DatagramHeaders& headers, std::uint32_t payload_size);
/// Nothing, unless `bytes` is exactly the headers of a datagram.
std::optional<DatagramHeaders> unpack_datagram(ByteView bytes, LinkLayer link_layer);

}  // namespace softhca::wire
