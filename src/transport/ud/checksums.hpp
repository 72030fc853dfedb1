// Checksum offload: writing and checking the IPv4, TCP and UDP checksums inside a datagram or
// frame.
#pragma once

#include <array>

#include "transport/work.hpp"
#include "wire/ip_headers.hpp"

namespace softhca::transport::ud {

/// A copy of a payload's first bytes, and the headers that are in them.
class PacketStart {
 public:
  PacketStart() = default;
  PacketStart(const PacketStart&) = delete;
  PacketStart& operator=(const PacketStart&) = delete;

  /// The payload has to last as long as the other calls are made.
  memory::Copied read(const memory::Payload& payload, LinkLayer link_layer);
  [[nodiscard]] ByteView bytes() const { return {bytes_.data(), size_}; }
  [[nodiscard]] const wire::IpHeaders& headers() const { return headers_; }

  /// Into the copy. It leaves alone what has no such checksum.
  memory::Copied write_checksums(Checksums wanted);
  memory::Copied inspect(Inspection& found) const;

 private:
  /// Where the TCP or UDP checksum is; 0 if the packet has none, or is not all there.
  [[nodiscard]] std::uint32_t transport_checksum_at() const;
  [[nodiscard]] std::uint16_t sum_of_ip_header() const;
  memory::Copied sum_transport(std::uint16_t& sum) const;

  memory::Payload payload_;
  std::array<std::byte, wire::max_ip_headers> bytes_;
  std::uint32_t size_ = 0;
  wire::IpHeaders headers_;
};

}  // namespace softhca::transport::ud
