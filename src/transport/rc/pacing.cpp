#include "transport/rc/pacing.hpp"

#include <algorithm>
#include <utility>

namespace softhca::transport::rc {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t first_window = 32;
constexpr std::uint32_t growth_per_round_trip = 4;
/// The peer is software too, and may have to be woken first.
constexpr Duration least_probe_delay = 1ms;
/// Each deadline wakes the fabric's owner, which a link that loses nothing need not pay for.
constexpr Duration trusting_probe_delay = 8ms;
constexpr std::uint32_t packets_that_earn_trust = 2048;
constexpr Duration first_round_trip = 2ms;
constexpr Duration longest_round_trip = 1s;
constexpr std::uint8_t most_backoff = 10;

}  // namespace

void Pacing::observe(const RequesterState& state, const Recovery& recovery, Instant now,
                     std::uint32_t greatest_window) {
  if (window_ == 0) {
    window_ = std::min(first_window, greatest_window);
    threshold_ = greatest_window;
  }
  const std::int32_t acknowledged =
      state.unacknowledged_psn - std::exchange(seen_psn_, state.unacknowledged_psn);
  const bool progress = acknowledged > 0 && probe_at_ != Instant{};
  const bool was_recovering = std::exchange(seen_recovering_, recovery.recovering);
  if (timing_ && state.unacknowledged_psn > timed_psn_) {
    const Duration sample = std::clamp<Duration>(now - timed_at_, 1ns, longest_round_trip);
    round_trip_ = round_trip_ == Duration{} ? sample : (7 * round_trip_ + sample) / 8;
    backoff_ = 0;
    timing_ = false;
  }
  if (recovery.recovering && (progress || !was_recovering)) {
    shrink();
  } else if (progress) {
    grow(acknowledged, greatest_window);
  }
  if (state.next_psn <= timed_psn_) timing_ = false;
  if (progress || in_flight(state) == 0) probe_at_ = {};
}

void Pacing::grow(std::uint32_t acknowledged, std::uint32_t greatest_window) {
  unlost_ = std::min(unlost_ + acknowledged, packets_that_earn_trust);
  if (window_ < threshold_) {
    window_ = std::min(window_ + acknowledged, threshold_);
    return;
  }
  acknowledged_since_growth_ += acknowledged;
  if (acknowledged_since_growth_ < window_) return;
  acknowledged_since_growth_ = 0;
  window_ = std::min(window_ + growth_per_round_trip, greatest_window);
}

void Pacing::shrink() {
  window_ = threshold_ = std::max(window_ / 2, least_window);
  acknowledged_since_growth_ = unlost_ = 0;
}

bool Pacing::probe_is_due(Instant now) {
  if (probe_at_ == Instant{} || now < probe_at_) return false;
  // Silence after a probe says nothing new about the window.
  if (!std::exchange(seen_recovering_, true)) shrink();
  window_ = least_window;
  backoff_ = std::min<std::uint8_t>(backoff_ + 1, most_backoff);
  timing_ = false;
  probe_at_ = {};
  return true;
}

bool Pacing::admit_fetch(Burst& burst, const RequesterState& state, std::uint32_t free_depth) {
  // A piece always ends at the same place: a responder repeats only what it was once asked for.
  const std::uint32_t packets = read_piece_packets - state.next_packet % read_piece_packets;
  const bool cut = burst.opcode == Opcode::read && burst.total_length > packets * burst.mtu;
  const bool piece = cut || state.next_packet >= read_piece_packets;
  if (in_flight(state) != 0 && (piece || pieces_end_ > state.unacknowledged_psn)) {
    const std::uint32_t most_pieces = (in_flight(state) - 1) / read_piece_packets + 1;
    if (most_pieces >= free_depth) return false;
  }
  if (cut) burst.total_length = packets * burst.mtu;
  pieces_end_ = piece ? state.next_psn + packets : std::max(pieces_end_, state.unacknowledged_psn);
  return true;
}

void Pacing::note_sent(const RequesterState& state, Instant now) {
  if (timing_ || state.next_psn != state.unsent_psn) return;
  timing_ = true;
  timed_psn_ = state.next_psn;
  timed_at_ = now;
}

Instant Pacing::deadline(const RequesterState& state, Instant now) {
  if (in_flight(state) == 0) {
    probe_at_ = {};
    return never;
  }
  if (probe_at_ == Instant{}) {
    const Duration round_trip = round_trip_ == Duration{} ? first_round_trip : round_trip_;
    const Duration least =
        unlost_ < packets_that_earn_trust ? least_probe_delay : trusting_probe_delay;
    probe_at_ = now + std::max(3 * round_trip, least) * (1 << backoff_);
  }
  return probe_at_;
}

}  // namespace softhca::transport::rc
