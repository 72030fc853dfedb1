#include "engine/wire.hpp"

#include <sched.h>

namespace softhca::engine {
namespace {

using namespace std::chrono_literals;
using link::Inbox;

constexpr Duration reader_turn = 10ms;
/// When the owner comes back to a link or a QP that somebody else was using.
constexpr Duration retry_delay = 50us;
/// A program that waits for events polls once or twice for each.
constexpr unsigned polls_that_show_spinning = 4;
/// A program stops reading, which costs it a system call a poll, after this long without traffic.
constexpr Duration idle_time = 100ms;

/// While it stands aside, the owner looks whether the user has polled recently. A look can cost the
/// user several round trips, so the period grows by an eighth of the time that it has kept polling.
constexpr Duration least_look_period = 500us;
constexpr Duration most_look_period = 4ms;
constexpr Duration recently = 100us;
constexpr Duration least_distrust = 1ms;
constexpr Duration most_distrust = 256ms;

constexpr auto relaxed = std::memory_order_relaxed;

}  // namespace

Wire::Wire(Engine& engine, fabric::Uplink& uplink)
    : UdpEndpoint(engine, uplink), engine_(engine), inbox_(*this) {
  engine.set_wire(this);
}

Wire::~Wire() { engine_.set_wire(nullptr); }

void Wire::send_untapped(const link::UdpCrossing& crossing, ByteView packet) {
  static_cast<void>(
      uplink_.send(crossing.path, packet, static_cast<std::uint32_t>(packet.size()), {}));
}

bool Wire::arrive_untapped(const link::UdpCrossing& crossing, ByteView packet, Instant now) {
  const auto size = static_cast<std::uint32_t>(packet.size());
  if (!inbox_.offer({crossing.path, crossing.source_port, size, size}, packet)) return false;
  read(now, Inbox::Reader::owner);
  return true;
}

Inbox::Reading Wire::read(Instant now, Inbox::Reader reader) {
  if (reading_.test_and_set(std::memory_order_acquire)) return {.others_turn = true};
  Inbox::Reading reading{.others_turn = true};
  Instant until = state_.reader_until.load(relaxed);
  if ((until <= now || until == turn_until_) &&
      state_.reader_until.compare_exchange_strong(until, now + reader_turn)) {
    until = turn_until_ = now + reader_turn;
    reading = inbox_.read(now, reader);
    // A program may never come back, so it does not stop in mid-batch.
    while (reading.blocked && reader == Inbox::Reader::program) {
      ::sched_yield();
      reading.blocked = inbox_.read(engine_.surroundings().now(), reader).blocked;
    }
    if (!reading.blocked) state_.reader_until.compare_exchange_strong(until, Instant{});
  }
  reading_.clear(std::memory_order_release);
  return reading;
}

bool Wire::poll() {
  if (state_.user.load(relaxed) != self()) return false;
  if (const unsigned polls = polls_since_arming_.load(relaxed); polls < polls_that_show_spinning) {
    polls_since_arming_.store(polls + 1, relaxed);
    return false;
  }
  const Instant now = engine_.surroundings().now();
  if (now < state_.crowded_until.load(relaxed)) return false;
  if (now - state_.used_at.load(relaxed) > idle_time) {
    state_.user.store(ProcessId::none);
    return false;
  }
  state_.polled_at.store(now, relaxed);
  const std::uint32_t batches = read(now, Inbox::Reader::program).batches;
  if (batches == 0) return false;

  if (!state_.owner_aside.load(relaxed) && now >= state_.owner_stays_until.load(relaxed)) {
    // It may never notice by itself, if every packet is gone by the time that it is awake.
    state_.owner_stays_until.store(now + least_distrust);
    state_.owner_invited.store(true);
    engine_.surroundings().wake_owner();
  }
  if (batches > 1) note_presence();
  return true;
}

void Wire::hand_back() {
  polls_since_arming_.store(0, relaxed);
  if (state_.user.load(relaxed) != self() || state_.polled_at.exchange({}) == Instant{}) return;
  if (state_.owner_aside.load()) engine_.surroundings().wake_owner();
}

bool Wire::user_polls(Instant now) const {
  const Instant polled_at = state_.polled_at.load();
  return polled_at != Instant{} && now - polled_at <= recently;
}

Instant Wire::step(Instant now) {
  const bool invited = state_.owner_invited.exchange(false);
  const bool free = !inbox_.in_mid_batch() && !inbox_.has_offer();
  if ((invited || state_.owner_aside.load()) && free && user_polls(now)) {
    if (now >= next_look_) {
      const bool again = state_.owner_aside.load();
      look_period_ =
          again ? std::clamp(look_period_ + look_period_ / 8, least_look_period, most_look_period)
                : least_look_period;
      next_look_ = now + look_period_;
      if (again) distrust_ -= distrust_ / 8;
    }
    state_.owner_aside.store(true);
    wants_arrivals_ = false;
    return next_look_;
  }

  next_look_ = {};
  const bool abandoned = state_.owner_aside.exchange(false) && state_.polled_at.load() != Instant{};
  const Inbox::Reading reading = read(now, Inbox::Reader::owner);
  if (abandoned && reading.batches != 0) {
    // It computes, or spins on memory that a peer is to write.
    distrust_ = std::clamp(2 * distrust_, least_distrust, most_distrust);
    state_.owner_stays_until.store(now + distrust_);
  }
  wants_arrivals_ = !reading.blocked && !reading.others_turn;
  if (!wants_arrivals_) return now + retry_delay;
  return reading.more ? now : never;
}

}  // namespace softhca::engine
