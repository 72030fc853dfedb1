// The three kinds of block that a capture needs, in this machine's byte order.
#include "fabric/capture/pcapng.hpp"

#include "base/big_endian.hpp"
#include "wire/icrc.hpp"

namespace softhca::fabric {
namespace {

/// BlockFile reveals up to 1,024 words at once, and each page has at most 6.
constexpr std::size_t flush_size = std::size_t{256} << 10;

struct SectionHeader {
  static constexpr std::uint32_t type = 0x0a0d0d0a;
  static constexpr std::uint16_t application = 4;

  std::uint32_t byte_order = 0x1a2b3c4d;
  std::uint16_t major = 1, minor = 0;
  std::int64_t section_length = -1;
};

struct InterfaceDescription {
  static constexpr std::uint32_t type = 1;
  static constexpr std::uint16_t name = 2, time_resolution = 9;
  static constexpr std::uint16_t ethernet = 1, erf = 197;

  std::uint16_t link_type;
  std::uint16_t reserved = 0;
  std::uint32_t snap_length = 65535;
};

struct EnhancedPacket {
  static constexpr std::uint32_t type = 6;
  static constexpr std::uint16_t comment = 1, flags = 2, drop_count = 4;
  static constexpr std::uint32_t inbound = 1, outbound = 2;

  std::uint32_t interface;
  std::uint32_t time_high, time_low;
  std::uint32_t captured_length, length;
};

/// Wireshark 4.0 does not dissect InfiniBand's own link type, but does so inside this.
struct ErfHeader {
  /// Seconds, with 32 bits after the point. The least significant byte goes first.
  std::uint64_t time;
  std::uint8_t type = 21;
  /// The record's length varies.
  std::uint8_t flags = 4;
  Be16 record_length;
  Be16 lost = 0;
  Be16 wire_length;
};

ErfHeader erf_header_for(std::uint64_t nanoseconds, std::size_t size) {
  constexpr std::uint64_t second = std::nano::den;
  const std::uint64_t time = (nanoseconds / second << 32) + (nanoseconds % second << 32) / second;
  return {.time = __builtin_bswap64(to_big_endian(time)),
          .record_length = static_cast<std::uint16_t>(sizeof(ErfHeader) + size),
          .wire_length = static_cast<std::uint16_t>(size)};
}

ByteView bytes_of_text(std::string_view text) { return std::as_bytes(std::span(text)); }

void append_padded(Bytes& to, std::initializer_list<ByteView> parts) {
  for (const ByteView part : parts) to.insert(to.end(), part.begin(), part.end());
  to.resize(wire::padded(static_cast<std::uint32_t>(to.size())));
}

void add_option(Bytes& options, std::uint16_t code, ByteView value) {
  append_padded(options,
                {bytes_in(std::array{code, static_cast<std::uint16_t>(value.size())}), value});
}

}  // namespace

Result<Pcapng> Pcapng::create(const std::string& path) {
  SOFTHCA_LET(file, BlockFile::create(path));
  Bytes options;
  add_option(options, SectionHeader::application, bytes_of_text("softhca"));
  file.add(SectionHeader::type, bytes_in(SectionHeader{}), options);
  SOFTHCA_TRY(file.flush());
  return Pcapng(std::move(file));
}

/// Only ports that are used get one, since libpcap reads no file that has two kinds of link.
std::uint32_t Pcapng::interface_of(const CapturedPacket& packet) {
  const auto [entry, is_new] = interfaces_.try_emplace(packet.interface, interfaces_.size());
  if (is_new) {
    using Description = InterfaceDescription;
    constexpr std::uint8_t nanoseconds = 9;
    Bytes options;
    add_option(options, Description::name, bytes_of_text(packet.interface));
    add_option(options, Description::time_resolution, bytes_in(nanoseconds));
    const bool ethernet = packet.link_layer == LinkLayer::ethernet;
    file_.add(Description::type,
              bytes_in(Description{ethernet ? Description::ethernet : Description::erf}), options);
  }
  return entry->second;
}

Result<> Pcapng::add(const CapturedPacket& packet) {
  const auto time = static_cast<std::uint64_t>(packet.time.count());
  Bytes prefix, trailer;
  if (packet.link_layer == LinkLayer::infiniband) {
    trailer = to_bytes(wire::vcrc_of(packet.frame));
    prefix = to_bytes(erf_header_for(time, packet.frame.size() + trailer.size()));
  }
  const auto length =
      static_cast<std::uint32_t>(prefix.size() + packet.frame.size() + trailer.size());
  const EnhancedPacket header{interface_of(packet), static_cast<std::uint32_t>(time >> 32),
                              static_cast<std::uint32_t>(time), length, length};
  Bytes body;
  append_padded(body, {bytes_in(header), prefix, packet.frame, trailer});

  Bytes options;
  add_option(options, EnhancedPacket::flags,
             bytes_in(packet.inbound ? EnhancedPacket::inbound : EnhancedPacket::outbound));
  if (!packet.comment.empty()) {
    add_option(options, EnhancedPacket::comment, bytes_of_text(packet.comment));
  }
  if (packet.missing != 0)
    add_option(options, EnhancedPacket::drop_count, bytes_in(packet.missing));
  file_.add(EnhancedPacket::type, body, options);
  return file_.pending() >= flush_size ? flush() : Result<>{};
}

}  // namespace softhca::fabric
