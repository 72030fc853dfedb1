// What follows the common header of a MAD, by class: directed routes, RMPP, the administrator's.
#pragma once

#include "wire/layout.hpp"
#include "wire/mad.hpp"

namespace softhca::wire {

constexpr bool is_smp(MadClass kind) {
  return kind == MadClass::lid_routed || kind == MadClass::directed;
}

/// The vendor classes whose MADs carry an OUI.
constexpr bool has_oui(MadClass kind) { return raw(kind) >= 0x30 && raw(kind) <= 0x4f; }

/// Where the data starts in a class that has RMPP; 0 in any other.
constexpr std::size_t rmpp_data_offset(MadClass kind) {
  constexpr std::uint8_t device_management = 0x06, device_administration = 0x10, boot = 0x12;
  if (kind == MadClass::administration) return 56;
  if (has_oui(kind)) return 40;
  const bool others =
      raw(kind) == device_management || raw(kind) == device_administration || raw(kind) == boot;
  return others ? 64 : 0;
}

inline constexpr std::uint8_t response_bit = 0x80;

constexpr bool is_response(const MadHeader& header) {
  constexpr MadClass baseboard{0x05};
  return (raw(header.method) & response_bit) != 0 || header.method == MadMethod::trap_repress ||
         (header.management_class == baseboard && (header.modifier & 1) != 0);
}

/// In a directed SMP's status: it is on its way back.
inline constexpr std::uint16_t returning_bit = 0x8000;

/// Makes a request's header that of its response.
inline void turn_round(Mad& mad, std::uint16_t status) {
  MadHeader header = header_of(mad);
  header.method = header.method == MadMethod::set
                      ? MadMethod::get_response
                      : static_cast<MadMethod>(raw(header.method) | response_bit);
  header.status = status | (header.management_class == MadClass::directed ? returning_bit : 0);
  set_header(mad, header);
}

/// Of an SMP, and of a performance MAD.
inline constexpr std::size_t smp_data_offset = 64;

/// An SMP from its hop pointer on, but for its data.
struct DirectedRoute {
  static constexpr std::size_t max_hops = 63;
  static constexpr std::size_t hop_pointer = 6, hop_count = 7;
  static constexpr std::size_t key = 24, source_lid = 32, destination_lid = 34;
  static constexpr std::size_t initial_path = 128, return_path = 192;
};

/// It follows the common header.
struct RmppHeader {
  enum class Type : std::uint8_t { none, data, acknowledgement, stop, abort };
  static constexpr std::size_t end = 36;

  std::uint8_t version = 1;
  Type type{};
  bool last = false, first = false, active = false;
  std::uint8_t status = 0;
  std::uint32_t segment = 0;
  /// In an acknowledgement: the last segment that may be sent.
  std::uint32_t payload_length = 0;

  void layout(auto&& io) {
    std::uint8_t no_response_time = 0x1f;
    io.field(version, 8);
    io.field(type, 8);
    io.field(no_response_time, 5);
    io.field(last, 1);
    io.field(first, 1);
    io.field(active, 1);
    io.field(status, 8);
    io.field(segment, 32);
    io.field(payload_length, 32);
  }
};

/// Not active, if the class has no RMPP.
inline RmppHeader rmpp_header_of(const Mad& mad) {
  if (rmpp_data_offset(header_of(mad).management_class) == 0) return {};
  return unpack_from<RmppHeader>(ByteView(mad).subspan(mad_header_size));
}

inline void set_rmpp_header(Mad& mad, const RmppHeader& header) {
  pack_into(std::span(mad).first(RmppHeader::end).subspan(mad_header_size), header);
}

/// For a class that has one.
inline std::uint32_t oui_of(const Mad& mad) {
  std::uint32_t oui = 0;
  FieldReader(ByteView(mad).subspan(RmppHeader::end + 1)).field(oui, 24);
  return oui;
}

}  // namespace softhca::wire
