// An IPv4, IPv6 or InfiniBand socket address, in one form.
#pragma once

#include <string_view>

#include "softhca/ids.hpp"

namespace softhca::cm {

enum class Family : std::uint8_t { none, ipv4, ipv6, infiniband };

/// The values are the ABI's, and also bits 16 to 31 of a service id.
enum class PortSpace : std::uint16_t { ipoib = 0x0002, tcp = 0x0106, udp = 0x0111, ib = 0x013f };

std::string_view name_of(PortSpace space);

constexpr std::uint64_t service_id(PortSpace space, std::uint16_t port) {
  return std::uint64_t{raw(space)} << 16 | port;
}

struct Endpoint {
  Family family = Family::none;
  /// IPv4 addresses are mapped.
  Gid address;
  std::uint16_t port = 0;
  std::uint32_t flow_info = 0;
  std::uint64_t scope = 0;
  // InfiniBand only. The port is the service id's low 16 bits.
  Pkey pkey{};
  std::uint64_t service = 0;
  std::uint64_t service_mask = 0;

  bool operator==(const Endpoint&) const = default;

  [[nodiscard]] bool wildcard() const;
  [[nodiscard]] bool loopback() const;
  /// Neither names a port of an adapter.
  [[nodiscard]] bool wildcard_or_loopback() const { return wildcard() || loopback(); }
  [[nodiscard]] bool multicast() const;
  [[nodiscard]] bool link_local() const;
};

Gid wildcard_address(Family family);
Gid loopback_address(Family family);

/// An IP endpoint whose family follows from the address.
Endpoint ip_endpoint(const Gid& address);

}  // namespace softhca::cm
