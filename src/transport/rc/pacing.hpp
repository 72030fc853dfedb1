// How much a reliable requester sends ahead on a link that loses packets, and when it sends again
// without waiting for its timeout. It has no clock and does no I/O.
#pragma once

#include "transport/rc/requester.hpp"

namespace softhca::transport::rc {

/// A longer read is asked for in pieces, since nothing else limits how fast its response comes.
inline constexpr std::uint32_t read_piece_packets = 64;

/// All zero is a new connection. Windows count packets.
class Pacing {
 public:
  static constexpr std::uint32_t least_window = 8;

  /// Learns from what the requester has heard since the last call.
  void observe(const RequesterState& state, const Recovery& recovery, Instant now,
               std::uint32_t greatest_window);
  /// True once the peer has been silent for several round trips: the last packets, or the answer to
  /// them, may be lost, and nothing follows that would show it. Have the requester go back.
  bool probe_is_due(Instant now);

  [[nodiscard]] std::uint32_t window() const { return window_; }
  [[nodiscard]] bool has_room(const RequesterState& state) const {
    return in_flight(state) < window_;
  }
  /// Shortens a read to its next piece. False if the responder could not hold one more request.
  /// `free_depth` is the initiator depth, less the reads and atomics that are under way.
  bool admit_fetch(Burst& burst, const RequesterState& state, std::uint32_t free_depth);
  /// Call it before the requester learns that the burst has been sent.
  void note_sent(const RequesterState& state, Instant now);
  /// When `probe_is_due` is to be asked next.
  Instant deadline(const RequesterState& state, Instant now);

 private:
  static std::uint32_t in_flight(const RequesterState& state) {
    return static_cast<std::uint32_t>(std::max(state.next_psn - state.unacknowledged_psn, 0));
  }
  void grow(std::uint32_t acknowledged, std::uint32_t greatest_window);
  void shrink();

  std::uint32_t window_;
  /// Below this the window doubles with each round trip, and above it creeps.
  std::uint32_t threshold_;
  std::uint32_t acknowledged_since_growth_;
  /// Packets acknowledged since the last loss, up to a limit.
  std::uint32_t unlost_;
  Psn seen_psn_;
  /// Where the latest piece of a long read ends.
  Psn pieces_end_;
  /// One packet at a time is timed, and never one that has been sent twice.
  Psn timed_psn_;
  bool timing_;
  bool seen_recovering_;
  /// Probes since the last round trip that was timed.
  std::uint8_t backoff_;
  Instant timed_at_;
  Duration round_trip_;
  /// Zero while nothing is in flight.
  Instant probe_at_;
};

}  // namespace softhca::transport::rc
