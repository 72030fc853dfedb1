#include "preload/strict/pacer.hpp"

namespace softhca::preload::strict {
namespace {

using namespace std::chrono_literals;
using transport::RequesterState;
using transport::Timer;

constexpr Duration least_patience = 250us;
/// How long a completion or a read's response waits for the peer to act on what has passed it.
constexpr Duration reply_time = 1ms;
constexpr std::uint64_t least_polls = 2;
constexpr std::uint64_t most_polls = 6;
/// One expiry of the timer sends the requests, and the next one completes them.
constexpr std::uint8_t past_sending = 2;

/// Such a channel's events keep their usual order, for every program: on hardware a send's event
/// all but always comes before its reply's, and programs take the next event for it.
bool has_two_cqs_on_one_channel(const ShadowQp& qp) {
  if (qp.send_cq == nullptr || qp.receive_cq == nullptr || qp.send_cq == qp.receive_cq)
    return false;
  const adapter::ChannelId channel = qp.send_cq->record.channel.load();
  return channel != adapter::ChannelId::none && channel == qp.receive_cq->record.channel.load();
}

}  // namespace

std::uint64_t Pacer::draw_polls(ShadowQp& qp) {
  if (!checks_.has(Check::shuffle)) return least_polls;
  return least_polls + qp.chance.below(most_polls - least_polls + 1);
}

void Pacer::drop_expired(Instant now) {
  bool waited_in_vain = false;
  std::erase_if(held_, [&](const Held& held) {
    waited_in_vain = waited_in_vain || (now >= held.until && held.cue == Cue::polls);
    return now >= held.until;
  });
  if (waited_in_vain) patience_ = std::max(patience_ / 2, least_patience);
}

void Pacer::hold(ShadowQp& qp) {
  const Instant now = monotonic_now();
  drop_expired(now);
  const auto held = std::ranges::find(held_, &qp, &Held::qp);
  if (held != held_.end() && held->cue == Cue::receive) held->cue = Cue::polls;
  instruct(qp, [&](RequesterState& state) {
    // With another timer running, things take their time anyway.
    if (state.timer != Timer::none || qp.record.connection.state.load() != QpState::rts) return;
    state.timer = Timer::resume;
    state.timer_started = true;
    state.deadline = now + patience_;
    const bool completes_late =
        checks_.has(Check::shuffle) && qp.chance.below(2) == 0 && !has_two_cqs_on_one_channel(qp);
    state.unkindness.withheld_turns = completes_late ? past_sending : 0;
    forget(qp);
    held_.push_back({&qp, Cue::polls, draw_polls(qp), state.deadline});
  });
}

void Pacer::hurry(ShadowQp& qp) {
  if (std::ranges::find(held_, &qp, &Held::qp) == held_.end()) return;
  if (checks_.has(Check::delay) && !has_two_cqs_on_one_channel(qp)) {
    instruct(qp, [](RequesterState& state) { state.unkindness.withheld_turns = past_sending; });
  }
  release(qp);
}

void Pacer::release(ShadowQp& qp) {
  forget(qp);
  if (!qp.alive()) return;
  look_(qp);
  Cue cue = Cue::polls;
  if (load_shared(qp.record.sending.state.unkindness.delays_response)) {
    cue = Cue::nothing;
  } else if (checks_.has(Check::shuffle) && qp.expects_reply && qp.chance.below(2) == 0) {
    cue = Cue::receive;
  }
  const Instant until = monotonic_now() + (cue == Cue::polls ? patience_ : reply_time);
  engine_.resume(qp.adapter, qp.record, until);
  instruct(qp, [&](const RequesterState& state) {
    if (state.timer != Timer::resume || state.deadline != until) return;
    held_.push_back({&qp, cue, draw_polls(qp), until});
  });
}

void Pacer::tick(bool received) {
  if (held_.empty()) return;
  drop_expired(monotonic_now());
  std::vector<ShadowQp*> due;
  for (Held& held : held_) {
    if (held.cue == Cue::polls ? --held.polls_left == 0 : held.cue == Cue::receive && received)
      due.push_back(held.qp);
  }
  for (ShadowQp* qp : due) release(*qp);
}

void Pacer::finish(ShadowQp& qp) {
  forget(qp);
  if (!qp.alive()) return;
  look_(qp);
  instruct(qp, [](RequesterState& state) { state.unkindness.withheld_turns = 0; });
  // A read's response may take a turn of its own.
  for (int turn = 0; turn < 2; ++turn) engine_.resume(qp.adapter, qp.record, monotonic_now());
}

void Pacer::finish_all() {
  drop_expired(monotonic_now());
  for (const Held& held : std::exchange(held_, {})) finish(*held.qp);
}

void Pacer::forget(const ShadowQp& qp) {
  std::erase_if(held_, [&](const Held& held) { return held.qp == &qp; });
}

}  // namespace softhca::preload::strict
