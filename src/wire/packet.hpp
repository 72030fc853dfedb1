// A packet's transport layer, from the BTH to the ICRC, for every RC, UC, UD and XRC opcode.
// It is the same on every link, and on RoCE v2 it is the UDP payload. frame.hpp has what comes
// before it, and icrc.hpp the checksum.
#pragma once

#include <string_view>
#include <tl/expected.hpp>

#include "base/bytes.hpp"
#include "wire/headers.hpp"

namespace softhca::wire {

/// The upper three bits of an opcode. SRD's own packets are not public, so captures show those of
/// RD, which are never decoded.
enum class Service : std::uint8_t { rc = 0x00, uc = 0x20, rd = 0x40, ud = 0x60, xrc = 0xa0 };

/// The lower five.
enum class Operation : std::uint8_t {
  send_first,
  send_middle,
  send_last,
  send_last_with_immediate,
  send_only,
  send_only_with_immediate,
  write_first,
  write_middle,
  write_last,
  write_last_with_immediate,
  write_only,
  write_only_with_immediate,
  read_request,
  read_response_first,
  read_response_middle,
  read_response_last,
  read_response_only,
  acknowledge,
  atomic_acknowledge,
  compare_and_swap,
  fetch_and_add,
  send_last_with_invalidate = 0x16,
  send_only_with_invalidate,
  flush = 0x1c,
  atomic_write,
  /// Ours: the vendor's format is not public. The payload is the two masks.
  masked_compare_and_swap,
  masked_fetch_and_add,
};

constexpr bool is_response(Operation operation) {
  return operation >= Operation::read_response_first && operation <= Operation::atomic_acknowledge;
}

/// Whether the service has such an opcode.
bool exists(Service service, Operation operation);

/// The fields of all transport headers. Those that the opcode lacks are ignored, and decode as 0.
struct Packet {
  Service service{};
  Operation operation{};
  bool solicited = false;
  /// The MigReq bit.
  bool migrated = false;
  bool wants_ack = false;
  /// The FECN and BECN bits.
  std::uint8_t congestion = 0;
  Pkey pkey{};
  Qpn destination_qp{};
  Psn psn;

  Qkey qkey{};
  Qpn source_qp{};
  Srqn srq{};

  RemoteAddress address{};
  Rkey rkey{};
  /// Of the whole write, read or flush.
  std::uint32_t length = 0;
  /// Or the key to invalidate.
  std::uint32_t immediate = 0;
  /// For an atomic write: its eight bytes as they lie in memory.
  std::uint64_t swap_or_add = 0;
  std::uint64_t compare = 0;
  /// A flush's placement type in bits 0 to 3, and its selectivity in bits 4 and 5.
  std::uint8_t flush = 0;

  std::uint8_t syndrome = 0;
  std::uint32_t message_count = 0;
  std::uint64_t original = 0;

  /// Without the pad.
  std::uint32_t payload_size = 0;

  [[nodiscard]] std::uint8_t opcode() const { return raw(service) | raw(operation); }
  bool operator==(const Packet&) const = default;
};

inline constexpr std::uint32_t max_payload_size = 4096;
inline constexpr std::uint32_t max_transport_headers = bth_size + xrceth_size + atomic_eth_size;
inline constexpr std::uint32_t max_packet_size =
    max_transport_headers + max_payload_size + icrc_size;

/// Of the BTH and the extended headers. The payload begins there.
std::uint32_t headers_size(const Packet& packet);
/// From the BTH to the ICRC, both included.
inline std::uint32_t packet_size(const Packet& packet) {
  return headers_size(packet) + padded(packet.payload_size) + icrc_size;
}

/// Writes `headers_size` bytes, and returns that. The opcode must exist.
std::uint32_t encode_headers(const Packet& packet, std::byte* to);

/// Why bytes are not a packet.
enum class Defect : std::uint8_t {
  truncated,
  /// Of another protocol.
  foreign,
  bad_length,
  bad_version,
  unknown_opcode,
  bad_icrc,
};

std::string_view name_of(Defect defect);

template <class Value>
using Decoded = tl::expected<Value, Defect>;

/// `bytes` ends with the ICRC, which is not checked here.
Decoded<Packet> decode_packet(ByteView bytes);
/// The same in place. It leaves `packet` alone if it fails.
Decoded<void> decode_packet(ByteView bytes, Packet& packet);

/// The payload in the `bytes` that `packet` was decoded from.
inline ByteView payload_in(ByteView bytes, const Packet& packet) {
  return bytes.subspan(headers_size(packet), packet.payload_size);
}

}  // namespace softhca::wire
