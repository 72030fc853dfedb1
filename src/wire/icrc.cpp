// Masking the variant fields, and running a CRC backwards.
#include "wire/icrc.hpp"

#include "wire/crc32.hpp"
#include "wire/formats.hpp"

namespace softhca::wire {
namespace {

using crc32::extend, crc32::over_x, crc32::times_x;

constexpr std::byte ones{0xff};
/// The byte of the BTH with the congestion bits.
constexpr std::size_t variant_bth_byte = 4;
/// A packet of at most this size is copied, and then takes one pass.
constexpr std::size_t longest_start = 256;

/// The least significant byte goes first.
std::uint32_t in_wire_order(std::uint32_t crc) { return __builtin_bswap32(to_big_endian(crc)); }

std::uint32_t icrc_in(ByteView packet) {
  return in_wire_order(load<std::uint32_t>(packet.last(icrc_size).data()));
}

bool plausible(ByteView packet) {
  return packet.size() >= bth_size + icrc_size && packet.size() <= max_packet_size &&
         packet.size() % 4 == 0;
}

std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) product ^= (a >> 31) * b;
  return product;
}

/// Entry n undoes n words of zeros.
constexpr auto rewinders = [] {
  std::array<std::uint32_t, (ipv4_header_size + udp_header_size + max_packet_size) / 4> table{};
  std::uint32_t factor = crc32::unit;
  for (std::uint32_t& entry : table) {
    entry = factor;
    for (int bit = 0; bit < 32; ++bit) factor = over_x(factor);
  }
  return table;
}();

/// A CRC is linear. This is what a 16-bit field adds to its register, `Distance` bytes from the
/// field's start.
template <std::size_t Distance>
std::uint32_t share_of(std::size_t field) {
  static constexpr auto shares = [] {
    std::array<std::array<std::uint32_t, 256>, 2> table{};
    for (std::size_t byte = 0; byte < table.size(); ++byte) {
      for (std::uint32_t value = 1; value < 256; ++value) {
        const std::uint32_t rest = value & (value - 1);
        std::uint32_t share = rest != 0 ? table[byte][value - rest] : value;
        for (std::size_t bit = 0; rest == 0 && bit < 8 * (Distance - byte); ++bit) {
          share = times_x(share);
        }
        table[byte][value] = share ^ table[byte][rest];
      }
    }
    return table;
  }();
  return shares[0][field >> 8 & 0xff] ^ shares[1][field & 0xff];
}

/// Row n is for a byte that n more follow, so that eight bytes take one step.
constexpr auto vcrc_steps = [] {
  constexpr unsigned reflected_polynomial = 0xd008;
  std::array<std::array<std::uint16_t, 256>, 8> rows{};
  for (unsigned byte = 0; byte < rows[0].size(); ++byte) {
    unsigned crc = byte;
    for (auto& row : rows) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * reflected_polynomial;
      row[byte] = static_cast<std::uint16_t>(crc);
    }
  }
  return rows;
}();

}  // namespace

Icrc Icrc::after(After kind, ByteView network) {
  std::array<std::byte, lrh_size + grh_size + udp_header_size> masked;
  // Ones stand for an LRH that a router would replace, or that Ethernet does not have.
  const std::size_t start = kind == After::lrh ? 0 : lrh_size;
  std::byte* const header = std::fill_n(masked.data(), start, ones);
  std::ranges::copy(network, header);
  const auto mask = [&](std::size_t offset, std::size_t size) {
    std::fill_n(header + offset, size, ones);
  };
  const auto clear = [&](std::size_t offset) { store(header + offset, Be16(0)); };
  if (kind == After::lrh) {
    header[0] |= std::byte{0xf0};
  } else if (kind == After::ipv4) {
    mask(offsetof(Ipv4Header, type_of_service), 1);
    mask(offsetof(Ipv4Header, time_to_live), 1);
    mask(offsetof(Ipv4Header, checksum), 2);
    clear(offsetof(Ipv4Header, total_length));
    clear(offsetof(Ipv4Header, id));
  } else {
    header[0] |= std::byte{0x0f};
    mask(1, 3);
    mask(offsetof(Ipv6Header, hop_limit), 1);
    if (kind == After::ipv6) clear(offsetof(Ipv6Header, payload_length));
  }
  if (kind >= After::ipv4) {
    const std::size_t udp = network.size() - udp_header_size;
    mask(udp + offsetof(UdpHeader, checksum), 2);
    clear(udp + offsetof(UdpHeader, length));
  }
  Icrc icrc;
  icrc.kind_ = kind;
  icrc.after_bare_headers_ = ~extend(0, {masked.data(), start + network.size()});
  return icrc;
}

Icrc Icrc::over_udp(const Gid& source, const Gid& destination, std::uint16_t source_port) {
  const struct {
    Grh ip;
    UdpHeader udp;
  } headers{make_grh({.gid = source, .type = GidType::roce_v2}, {.destination = destination}, 0),
            {source_port, UdpHeader::roce_v2_port, 0, 0}};
  return source.ipv4()
             ? after(After::ipv4, bytes_in(headers).last(ipv4_header_size + udp_header_size))
             : after(After::ipv6, bytes_in(headers));
}

std::uint32_t Icrc::after_headers(std::size_t packet_size, std::uint16_t ipv4_id) const {
  constexpr std::size_t ipv4_size = ipv4_header_size + udp_header_size;
  constexpr std::size_t ipv6_size = grh_size + udp_header_size;
  if (kind_ < After::ipv4) return after_bare_headers_;
  const std::size_t udp_length = udp_header_size + packet_size;
  const std::uint32_t ip =
      kind_ == After::ipv6
          ? share_of<ipv6_size - offsetof(Ipv6Header, payload_length)>(udp_length)
          : share_of<ipv4_size - offsetof(Ipv4Header, total_length)>(ipv4_size + packet_size) ^
                share_of<ipv4_size - offsetof(Ipv4Header, id)>(ipv4_id);
  return after_bare_headers_ ^ ip ^
         share_of<udp_header_size - offsetof(UdpHeader, length)>(udp_length);
}

/// libdeflate is quick only on whole aligned blocks. So zeros go in front, which a CRC that starts
/// from zero passes over, and the register so far is added to the first word.
std::uint32_t Icrc::begin(ByteView start, std::size_t packet_size, std::uint16_t ipv4_id) const {
  constexpr std::size_t block = 16;
  alignas(block) std::array<std::byte, block + longest_start> bytes;
  const std::size_t lead = -start.size() % block;
  std::memset(bytes.data(), 0, block);
  std::byte* const copy = &bytes[lead];
  std::memcpy(copy, start.data(), start.size());
  store(copy,
        load<std::uint32_t>(start.data()) ^ in_wire_order(after_headers(packet_size, ipv4_id)));
  copy[variant_bth_byte] = ones;
  return extend(UINT32_MAX, {bytes.data(), lead + start.size()});
}

[[gnu::flatten]] std::uint32_t Icrc::compute(ByteView packet, std::uint16_t ipv4_id) const {
  const ByteView covered = packet.first(packet.size() - icrc_size);
  const std::size_t start = covered.size() <= longest_start ? covered.size() : bth_size;
  return extend(begin(covered.first(start), packet.size(), ipv4_id), covered.subspan(start));
}

Trailer Icrc::trailer(ByteView headers, ByteView payload, std::uint16_t ipv4_id) const {
  const std::size_t pad = -payload.size() % 4;
  Trailer trailer{.size = static_cast<std::uint8_t>(pad + icrc_size), .bytes = {}};
  std::uint32_t crc =
      begin(headers.first(bth_size), headers.size() + payload.size() + trailer.size, ipv4_id);
  crc = extend(extend(crc, headers.subspan(bth_size)), payload);
  store(&trailer.bytes[pad], in_wire_order(extend(crc, {trailer.bytes.data(), pad})));
  return trailer;
}

void Icrc::seal(std::span<std::byte> packet, std::uint16_t ipv4_id) const {
  std::byte* const end = packet.last(icrc_size).data();
  const unsigned pad = load<Bth>(packet.data()).flags >> Bth::pad_shift & 3;
  std::fill(end - pad, end, std::byte{});
  store(end, in_wire_order(compute(packet, ipv4_id)));
}

bool Icrc::matches(ByteView packet, std::uint16_t ipv4_id) const {
  return plausible(packet) && compute(packet, ipv4_id) == icrc_in(packet);
}

std::optional<std::uint16_t> Icrc::recover_id(ByteView packet, std::uint16_t likely) const {
  if (!plausible(packet)) return std::nullopt;
  const std::uint32_t difference = compute(packet, likely) ^ icrc_in(packet);
  if (difference == 0) return kind_ == After::ipv4 ? likely : 0;
  if (kind_ != After::ipv4) return std::nullopt;
  // A CRC is linear, so the difference is that of the word with the ID and the flags, moved on by
  // all the words from there to the ICRC. Only the ID may differ.
  const std::size_t distance =
      ipv4_header_size - offsetof(Ipv4Header, id) + udp_header_size + packet.size() - icrc_size;
  const std::uint32_t word = multiply(difference, rewinders[distance / 4]);
  if (word > UINT16_MAX) return std::nullopt;
  return likely ^ __builtin_bswap16(static_cast<std::uint16_t>(word));
}

std::array<std::byte, vcrc_size> vcrc_of(ByteView bytes) {
  unsigned crc = 0xffff;
  for (; bytes.size() >= vcrc_steps.size(); bytes = bytes.subspan(vcrc_steps.size())) {
    const unsigned before = std::exchange(crc, 0);
#pragma GCC unroll 8
    for (std::size_t at = 0; at < vcrc_steps.size(); ++at) {
      const unsigned byte = std::to_integer<unsigned>(bytes[at]) ^ (at < 2 ? before >> 8 * at : 0);
      crc ^= vcrc_steps[vcrc_steps.size() - 1 - at][byte & 0xff];
    }
  }
  for (const std::byte byte : bytes) {
    crc = crc >> 8 ^ vcrc_steps[0][(crc ^ std::to_integer<unsigned>(byte)) & 0xff];
  }
  return {static_cast<std::byte>(~crc), static_cast<std::byte>(~crc >> 8)};
}

}  // namespace softhca::wire
