// An SRD request between its WQE and its CQE. Requests complete in any order, and a provider reuses
// a WQE as soon as any of them has, so the adapter works from a copy.
#pragma once

#include <bit>

#include "base/tally.hpp"
#include "transport/work.hpp"

namespace softhca::transport::srd {

inline constexpr std::uint32_t max_send_segments = 2;
inline constexpr std::uint32_t max_inline_bytes = 32;

/// A set of a message's packets: all before `base`, and some of the next `width`.
struct PacketSet {
  static constexpr std::uint32_t width = 64;

  std::uint32_t base;
  std::uint64_t beyond;

  [[nodiscard]] bool has(std::uint32_t packet) const {
    return packet < base || (packet - base < width && (beyond >> (packet - base) & 1) != 0);
  }
  void add(std::uint32_t first, std::uint32_t count) {
    if (first <= base) {
      skip(std::max(first + count, base) - base);
    } else {
      for (std::uint32_t bit = first - base; count != 0 && bit < width; --count, ++bit) {
        beyond |= 1ULL << bit;
      }
    }
    skip(static_cast<std::uint32_t>(std::countr_one(beyond)));
  }

 private:
  void skip(std::uint32_t count) {
    base += count;
    beyond = count < width ? beyond >> count : 0;
  }
};

/// It lies in its program's memory, so it is as hostile as a WQE.
struct alignas(64) Flight {
  enum class Stage : std::uint8_t { sending, not_ready, done, reported };

  Stage stage;
  /// Once it is done.
  Status status;
  /// Timeouts since its last progress, and RNR NAKs. Both stop at 255.
  std::uint8_t silences, rnr_naks;
  /// Its WQE's position, by which packets and answers name it.
  std::uint32_t index;
  Psn psn;
  /// Packets: all of them, the one to send next, and the first that has never been sent.
  std::uint32_t packets, next, unsent;
  /// When its wait ends; zero until that has been set.
  Instant due;
  PacketSet acknowledged;

  // What the responder remembers, so that it carries nothing out twice. It is kept here because
  // both ends are always in one fabric, and it then ends with the request.
  PacketSet arrived;
  Reason refusal;

  struct Request {
    Opcode opcode;
    /// More than there can be if the WQE was malformed.
    std::uint8_t segments;
    std::uint8_t inline_bytes;
    std::uint8_t service_level;
    std::uint32_t immediate;
    std::uint64_t id;
    Gid gid;
    Qpn qp;
    Qkey qkey;
    Rkey rkey;
    RemoteAddress address;
    union {
      std::array<memory::Segment, max_send_segments> list;
      std::array<std::byte, max_inline_bytes> bytes;
    };
  } request;
};

/// What the requester keeps beside its flights.
struct Recovery {
  /// The flights in use, which come first.
  std::uint32_t flights;
  /// The peers that have ever answered, by the last byte of their GID.
  std::array<std::uint64_t, 4> answered;
  Tally resent_packets, resent_bytes;

  void note_answer(const Gid& peer) {
    answered[peer.bytes[15] / 64] |= 1ULL << peer.bytes[15] % 64;
  }
  [[nodiscard]] bool has_answered(const Gid& peer) const {
    return (answered[peer.bytes[15] / 64] >> peer.bytes[15] % 64 & 1) != 0;
  }
  void reset() {
    flights = 0;
    answered = {};
  }
};

}  // namespace softhca::transport::srd
