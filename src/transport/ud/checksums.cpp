#include "transport/ud/checksums.hpp"

#include <netinet/in.h>

#include <algorithm>

#include "base/big_endian.hpp"

namespace softhca::transport::ud {
namespace {

using memory::Copied;
using Version = wire::IpHeaders::Version;

/// What a sum is that includes its right checksum.
constexpr std::uint16_t all_ones = 0xffff;
constexpr std::uint32_t ip_checksum_offset = 10;

/// The ones' complement sum of RFC 1071. Only the last part of a packet may have an odd size.
std::uint16_t add_halves(std::uint32_t sum, ByteView bytes) {
  for (std::size_t at = 0; at < bytes.size(); ++at) {
    sum += std::to_integer<std::uint32_t>(bytes[at]) << (at % 2 == 0 ? 8 : 0);
  }
  while (sum > all_ones) sum = (sum & all_ones) + (sum >> 16);
  return static_cast<std::uint16_t>(sum);
}

Copied copy_out(std::byte* to, const memory::Payload& from) {
  const memory::Extent target = memory::extent_of(to, from.length);
  return memory::copy(memory::payload_of(target), from);
}

}  // namespace

Copied PacketStart::read(const memory::Payload& payload, LinkLayer link_layer) {
  payload_ = payload;
  size_ = std::min<std::uint32_t>(payload.length, wire::max_ip_headers);
  const Copied copied = copy_out(bytes_.data(), payload.slice(0, size_));
  if (copied == Copied::yes) headers_ = wire::find_ip_headers(bytes(), link_layer);
  return copied;
}

std::uint32_t PacketStart::transport_checksum_at() const {
  const std::uint32_t at = headers_.transport + (headers_.protocol == IPPROTO_TCP ? 16 : 6);
  return !headers_.ports.empty() && at + 2 <= headers_.end && headers_.end <= payload_.length ? at
                                                                                              : 0;
}

std::uint16_t PacketStart::sum_of_ip_header() const {
  return add_halves(0, bytes().first(headers_.transport).subspan(headers_.begin));
}

Copied PacketStart::sum_transport(std::uint16_t& sum) const {
  const std::uint32_t end = headers_.end;
  sum = add_halves(headers_.protocol + end - headers_.transport, headers_.addresses);
  sum = add_halves(sum, bytes().first(std::min(size_, end)).subspan(headers_.transport));
  std::array<std::byte, 1024> part;
  for (std::uint32_t at = size_; at < end; at += std::uint32_t{sizeof part}) {
    const std::uint32_t size = std::min<std::uint32_t>(part.size(), end - at);
    const Copied copied = copy_out(part.data(), payload_.slice(at, size));
    if (copied != Copied::yes) return copied;
    sum = add_halves(sum, {part.data(), size});
  }
  return Copied::yes;
}

Copied PacketStart::write_checksums(Checksums wanted) {
  const auto set = [&](std::uint32_t at, int value) {
    store(&bytes_[at], Be16(static_cast<std::uint16_t>(value)));
  };
  if (wanted.ip && headers_.version == Version::v4) {
    set(headers_.begin + ip_checksum_offset, 0);
    set(headers_.begin + ip_checksum_offset, ~sum_of_ip_header());
  }
  const std::uint32_t at = transport_checksum_at();
  if (!wanted.transport || at == 0) return Copied::yes;
  set(at, 0);
  std::uint16_t sum = 0;
  const Copied copied = sum_transport(sum);
  // To UDP, 0 means that there is none.
  set(at, sum == all_ones && headers_.protocol == IPPROTO_UDP ? all_ones : ~sum);
  return copied;
}

Copied PacketStart::inspect(Inspection& found) const {
  found = {};
  if (headers_.version == Version::none) return Copied::yes;
  found.ipv4 = headers_.version == Version::v4;
  found.ipv6 = !found.ipv4;
  found.ip_checksum_right = found.ipv6 || sum_of_ip_header() == all_ones;
  const std::uint32_t at = transport_checksum_at();
  if (at == 0) return Copied::yes;
  found.tcp = headers_.protocol == IPPROTO_TCP;
  found.udp = !found.tcp;
  const bool omitted = found.udp && found.ipv4 && load<Be16>(&bytes_[at]).get() == 0;
  std::uint16_t sum = all_ones;
  const Copied copied = omitted ? Copied::yes : sum_transport(sum);
  found.transport_checksum_right = sum == all_ones;
  return copied;
}

}  // namespace softhca::transport::ud
