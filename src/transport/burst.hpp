// The transport's unit: consecutive packets of one message. A wire packet is a burst of one.
#pragma once

#include <bit>
#include <cstdint>

#include "memory/reach.hpp"
#include "softhca/types.hpp"

namespace softhca::transport {

/// An empty message still takes a packet. `mtu` is a power of two.
constexpr std::uint32_t packets_for(std::uint64_t length, std::uint32_t mtu) {
  return length == 0 ? 1 : static_cast<std::uint32_t>((length - 1) >> std::countr_zero(mtu)) + 1;
}

/// One table of what each opcode does.
struct OpcodeTraits {
  bool sends = false;    ///< Its payload goes to a receive.
  bool writes = false;   ///< Its payload goes to an rkey.
  bool fetches = false;  ///< Its answer is a response of its own, usually with data.
  bool consumes_receive = false;
  bool on_uc = false;
  bool on_datagram = false;
  Access needs = Access::none;

  [[nodiscard]] constexpr bool local() const { return !sends && !writes && !fetches; }
};

inline constexpr auto opcode_traits = [] {
  std::array<OpcodeTraits, raw(Opcode::copy) + 1> table{};
  const OpcodeTraits send{
      .sends = true, .consumes_receive = true, .on_uc = true, .on_datagram = true};
  const OpcodeTraits atomic{.fetches = true, .needs = Access::remote_atomic};
  table[raw(Opcode::write)] = {.writes = true, .on_uc = true, .needs = Access::remote_write};
  table[raw(Opcode::write_with_immediate)] = {
      .writes = true, .consumes_receive = true, .on_uc = true, .needs = Access::remote_write};
  table[raw(Opcode::send)] = send;
  table[raw(Opcode::send_with_immediate)] = send;
  table[raw(Opcode::read)] = {.fetches = true, .needs = Access::remote_read};
  table[raw(Opcode::compare_and_swap)] = atomic;
  table[raw(Opcode::fetch_and_add)] = atomic;
  table[raw(Opcode::local_invalidate)] = {.on_uc = true};
  table[raw(Opcode::bind_window)] = {.on_uc = true};
  table[raw(Opcode::send_with_invalidate)] = {.sends = true, .consumes_receive = true};
  table[raw(Opcode::large_send)] = {.sends = true, .consumes_receive = true, .on_datagram = true};
  table[raw(Opcode::no_op)] = {.on_uc = true, .on_datagram = true};
  table[raw(Opcode::atomic_write)] = {.fetches = true, .needs = Access::remote_write};
  table[raw(Opcode::flush)] = {.fetches = true};
  table[raw(Opcode::masked_compare_and_swap)] = atomic;
  table[raw(Opcode::masked_fetch_and_add)] = atomic;
  return table;
}();

constexpr const OpcodeTraits& traits(Opcode opcode) { return opcode_traits[raw(opcode)]; }
constexpr bool is_atomic(Opcode opcode) { return traits(opcode).needs == Access::remote_atomic; }
/// These are answered by a read response without data.
constexpr bool is_placement(Opcode opcode) {
  return opcode == Opcode::atomic_write || opcode == Opcode::flush;
}
/// Its burst's payload is its two masks, big-endian, each as long as its word.
constexpr bool is_masked(Opcode opcode) {
  return opcode == Opcode::masked_compare_and_swap || opcode == Opcode::masked_fetch_and_add;
}
constexpr bool compares(Opcode opcode) {
  return opcode == Opcode::compare_and_swap || opcode == Opcode::masked_compare_and_swap;
}

constexpr bool allowed_on(QpType type, Opcode opcode) {
  if (type == QpType::srd) return opcode <= Opcode::read;
  if (is_reliable(type)) return opcode != Opcode::large_send;
  if (type == QpType::uc) return traits(opcode).on_uc;
  if (type == QpType::raw_packet) return opcode == Opcode::send || opcode == Opcode::no_op;
  return traits(opcode).on_datagram && (type == QpType::ud || opcode != Opcode::large_send);
}

/// In place of a sender's LID on a closed network, if the receiver has no address handle for it.
inline constexpr Lid no_address_handle{0xffff};

struct Burst {
  /// As on the wire, only the last packet tells of an immediate or an invalidation.
  Opcode opcode;
  bool first;
  bool last;
  bool solicited;
  bool wants_ack;
  /// The MigReq bit.
  bool migrated;
  Psn psn;
  /// A read request is one packet, however many PSNs it takes.
  std::uint32_t packets;
  std::uint32_t mtu;
  std::uint32_t immediate;
  /// With `first`: the range of a whole write or read, or the word of an atomic.
  RemoteAddress address;
  Rkey rkey;
  std::uint32_t total_length;
  memory::AtomicOperation atomic;
  memory::Flush flush;
  Srqn srq;
  Qkey qkey;
  /// On SRD: names its request, and says how many bytes of that come before it.
  std::uint32_t message, offset;
  memory::Payload payload;

  /// `count` of its packets, after skipping `skipped`.
  [[nodiscard]] Burst slice(std::uint32_t skipped, std::uint32_t count) const;
};

struct Answer {
  enum class Kind : std::uint8_t {
    none,
    ack,
    read_data,
    atomic_data,
    receiver_not_ready,
    sequence_error,
    invalid_request,
    access_error,
    operation_error,
  };

  Kind kind = Kind::none;
  bool migrated;
  /// Whether read data begins and ends its response.
  bool first;
  bool last;
  /// The link has taken no more of a long response, so the rest has to be asked for.
  bool cut_short;
  std::uint8_t rnr_timer;
  Psn psn;
  std::uint32_t packets;
  std::uint32_t mtu;
  std::uint32_t msn;
  std::uint64_t original;
  memory::Payload payload;

  /// A NAK or an ACK in its place.
  [[nodiscard]] Answer without_data(Kind other, Psn at) const {
    return {other, migrated, true, true, false, rnr_timer, at, 1, mtu, msn};
  }
  [[nodiscard]] Answer slice(std::uint32_t skipped, std::uint32_t count) const;
};

}  // namespace softhca::transport
