#include "link/tap/rate_pacer.hpp"

#include <sched.h>

namespace softhca::link {
namespace {

using namespace std::chrono_literals;
using fabric::Rule;
using Pacing = queues::Tuning::Pacing;

constexpr std::uint64_t bursts_per_second = 10'000;
/// A post waits no longer than this in all. What is left goes on by a timer.
constexpr Duration longest_wait = 10ms;
/// A post that follows a delivery this soon would have been waiting in an adapter's queue.
constexpr Duration back_to_back = 20us;
/// A sender that has work and comes late may make up for this much.
constexpr Duration most_credit = 20ms;
/// One that has not had to wait for this long is measured.
constexpr Duration measuring_time = 10ms;

/// Whoever comes by a timer may be this early, or senders that wait would always be first.
constexpr Duration timer_lead = 500us;
/// Several senders share the port, and others may need the processor.
constexpr Duration long_wait = 150us;

}  // namespace

RatePacer::RatePacer(const queues::Environment& environment)
    : environment_(environment), faults_(fabric::tap_state_of(environment.fabric()).faults) {
  if (environment.tuning().pacing == Pacing::none) return;
  bool alone = !is_tapped(environment.fabric(), fabric::Tap::capture) &&
               fabric::tap_state_of(environment.fabric()).held.load() == 0;
  for (const Rule& rule : faults_.in_use()) {
    if (rule.id.load() == FaultId::none || !affects_packets(rule.spec.kind)) continue;
    if (!rule.spec.paces_senders()) {
      alone = false;
    } else if (slowest_ == 0 || rule.spec.bits_per_second < slowest_) {
      slowest_ = rule.spec.bits_per_second;
    }
  }
  allows_bursts_ = alone && active();
}

RatePacer::~RatePacer() {
  if (in_use_ != nullptr) end_turn(environment_.surroundings().now());
}

void RatePacer::end_turn(Instant now) {
  if (in_use_ != nullptr) std::exchange(in_use_, nullptr)->last_delivery.store(now);
}

std::uint32_t RatePacer::packets_per_burst(std::uint32_t mtu) const {
  return static_cast<std::uint32_t>(slowest_ / 8 / bursts_per_second / std::max(mtu, 1U) + 1);
}

template <class Visitor>
void RatePacer::for_each_limit(const fabric::Occasion& data, Instant now, Visitor visit) {
  for (Rule& rule : faults_.in_use()) {
    if (rule.spec.paces_senders() && rule.covers(data, now)) visit(rule, rule.link_of(data));
  }
}

bool RatePacer::await_turn(const fabric::Occasion& data, bool within_message) {
  const bool by_timer = environment_.tuning().pacing == Pacing::by_timer;
  const Duration longest_pause = by_timer || within_message ? most_credit : back_to_back;
  const Instant began = environment_.surroundings().now();
  end_turn(began);
  Instant free = began;
  for_each_limit(data, began, [&](Rule& /*rule*/, Rule::Link& link) {
    const Instant taken = link.taken_until.load();
    free = std::max(free, taken);
    in_use_ = &link;
    credit_ = began - link.last_delivery.load() <= longest_pause;
    if (!within_message) alone_ = !credit_;
    if (!credit_ || taken > began) link.unhindered_since.store({});
  });
  if (free - began <= (by_timer ? timer_lead : Duration{})) return true;
  waited_ += free - began;
  if (by_timer || waited_ > longest_wait) return false;
  for (Instant now = began; now < free; now = environment_.surroundings().now()) {
    if (free - now > long_wait) ::sched_yield();
  }
  return true;
}

void RatePacer::stamp(fabric::Occasion& packet, Instant now) const {
  if (active()) packet.paced_from = credit_ ? now - most_credit : now;
}

void RatePacer::sent(const fabric::Occasion& data, std::uint64_t bytes, ProcessId sender) {
  const Instant now = environment_.surroundings().now();
  for_each_limit(data, now, [&](Rule& rule, Rule::Link& link) {
    const Instant since = link.unhindered_since.load();
    const std::uint64_t bits = link.unhindered_bits += 8 * bytes;
    if (since != Instant{} && now - since < measuring_time) return;
    link.unhindered_since.store(now);
    link.unhindered_bits.store(0);
    if (since == Instant{}) return;
    const std::uint64_t megabits = bits * 1000 / static_cast<std::uint64_t>((now - since).count());
    // Once may be the scheduler's doing.
    const bool slow = megabits * 1'000'000 < rule.spec.bits_per_second / 10 * 9;
    if (!slow) return rule.slow_measurements.store(0);
    if (++rule.slow_measurements < 2 || rule.noted.exchange(true)) return;
    environment_.surroundings().tell(
        sender, engine::Tone::explanation,
        "fault " + std::to_string(raw(rule.id.load())) + " (" + rule.text.data() +
            ") asks for more than is reached\nthese messages are copied at about " +
            std::to_string(megabits) + " Mbit/s" +
            (allows_bursts_ ? "" : ", since another fault or a capture has to see each packet"));
  });
}

}  // namespace softhca::link
