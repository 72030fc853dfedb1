#include "abi/uverbs/doorbell_watch.hpp"

#include <sys/mman.h>

#include "abi/control/doorbell_alarms.hpp"

namespace softhca::uverbs {
namespace {

using namespace std::chrono_literals;
using adapter::Ringing;

/// How often it looks, and how many queues add as much again, so that looks stay a small load.
struct Pace {
  Duration period;
  std::size_t queues;

  [[nodiscard]] Duration after_walking(std::size_t walked) const {
    return period * static_cast<int>(1 + walked / queues);
  }
};

/// While it finds work, and for `eagerness` afterwards.
constexpr Pace eager{50us, 512};
/// While work may come, and no alarm would tell of it.
constexpr Pace watchful{1500us, 512};
constexpr Pace idle{100ms, 4096};
constexpr Duration eagerness = 10ms;
/// A hooked post whose doorbell has set off the alarm is held up in the kernel, and may lose its
/// core.
constexpr Duration time_for_hook = 20ms;
/// Strict mode sees a direct post only if the program's own poller comes first.
constexpr Duration time_for_checks = 2ms;

constexpr unsigned most_needless_looks = 4;
constexpr unsigned most_missed_alarms = 2;
constexpr std::size_t most_alarms = 64;

Duration patience_with(const adapter::QpRecord& qp) {
  if (qp.ringing.load() == Ringing::heard) return time_for_hook;
  return qp.connection.parameters.strict ? time_for_checks : Duration{};
}

}  // namespace

DoorbellWatch::~DoorbellWatch() {
  for (const UniqueFd& alarm : alarms_) control::DoorbellAlarms::of_daemon().remove(alarm.get());
}

void DoorbellWatch::add_alarm(UniqueFd alarm, std::uint64_t address) {
  const auto wake = [this] {
    if (!std::exchange(asleep_, false)) return;
    last_look_ = last_ring_ = monotonic_now();
    next_look_ = {};
    // The record is written before the page, so the work need not wait for the store.
    if (!context_.closing() && serve_sends()) eager_until_ = last_look_ + eagerness;
    owed_ = {true, true};
  };
  if (pages_.data() != nullptr && alarms_.size() < most_alarms &&
      control::DoorbellAlarms::of_daemon().add(alarm.get(), address, wake)) {
    alarms_.push_back(std::move(alarm));
  }
}

void DoorbellWatch::note_command() {
  active_ = true;
  if (!context_.adapter().limits().direct_verbs) return;
  needless_looks_ = 0;
  sends_ = std::max(sends_, Habit::unknown);
  if (!asleep_) next_look_ = std::min(next_look_, last_look_ + watchful.period);
}

void DoorbellWatch::catch_up(adapter::Handle qp) {
  const auto found = context_.find<adapter::QueuePair>(qp);
  if (!found || !context_.adapter().limits().direct_verbs) return;
  adapter::QpRecord& record = (*found)->core().record();
  if (record.send_ring.count == 0 || record.ringing.load() == Ringing::heard) return;
  if (waiting_request(record)) engine_.ring(context_.adapter().state(), record);
  // In strict mode, SRD's requests wait for others to change places with.
  engine_.resume(context_.adapter().state(), record, monotonic_now());
}

Instant DoorbellWatch::look(Instant now) {
  const std::size_t qps = context_.count(ObjectKind::queue_pair);
  if (qps + context_.count(ObjectKind::shared_receive_queue) == 0 || context_.closing()) {
    return never;
  }
  if (now < next_look_) return next_look_;
  last_look_ = now;

  if (asleep_ && page_is_back()) {
    asleep_ = false;
    ++missed_alarms_;
    owed_ = {true, true};
  }
  const adapter::Doorbells rung = asleep_ ? adapter::Doorbells{} : take_doorbells();
  if (rung.send || rung.arm) last_ring_ = now;
  // Before the walk, which then finds what was rung just before the page went.
  const bool may_sleep = !alarms_.empty() && missed_alarms_ < most_missed_alarms;
  const bool is_quiet = now >= last_ring_ + eagerness && now >= eager_until_;
  if (!asleep_ && may_sleep && is_quiet && expects_unheard()) fall_asleep();

  const adapter::Doorbells owed = std::exchange(owed_, {});
  std::size_t walked = 0;
  bool served = serve_suspects();
  if (rung.arm || owed.arm) {
    served = serve_arms() || served;
    walked += context_.count(ObjectKind::completion_queue);
  }
  if (rung.send || owed.send) {
    served = serve_sends() || served;
    walked += qps;
  }
  if (served) eager_until_ = now + eagerness;
  if (sends_ == Habit::unheard && now >= eager_until_) flush_late_receives();

  const bool is_owed = owed_.send || owed_.arm;
  Pace pace = expects_unheard() && (!asleep_ || is_owed) ? watchful : idle;
  if ((now < eager_until_ && !asleep_) || !suspects_.empty()) pace = eager;
  next_look_ = now + pace.after_walking(walked);
  return next_look_;
}

bool DoorbellWatch::expects_unheard() const {
  const Habit habit = std::max(sends_, arms_);
  return habit == Habit::unheard ||
         (habit == Habit::unknown && context_.adapter().limits().direct_verbs &&
          needless_looks_ < most_needless_looks);
}

adapter::Doorbells DoorbellWatch::take_doorbells() {
  const adapter::Model& model = context_.adapter().model();
  // Such a doorbell is always heard, but a stopped sender may have been holding the CQ.
  if (model.identity().rings_by_command) return {.arm = true};
  // The child of a fork has a context of its own, and still its parent's doorbell page.
  if (!context_.opened) return {true, true};
  return model.take_doorbells(pages_.data());
}

void DoorbellWatch::fall_asleep() {
  asleep_ = ::madvise(pages_.data(), page_size(), MADV_REMOVE) == 0;
  if (!asleep_) missed_alarms_ = most_missed_alarms;
  owed_ = {true, true};
}

bool DoorbellWatch::page_is_back() const {
  unsigned char resident = 1;
  ::mincore(pages_.data(), page_size(), &resident);
  return (resident & 1) != 0;
}

/// A long copy keeps a request in its place too. To join in would only get in its poster's way.
std::optional<std::uint32_t> DoorbellWatch::waiting_request(adapter::QpRecord& qp) {
  if (qp.sending.lock.held(engine_.fabric().processes())) {
    owed_.send = true;
    return std::nullopt;
  }
  return engine_.unrung_request(context_.adapter().state(), qp);
}

bool DoorbellWatch::serve_sends() {
  bool served = false;
  std::uint64_t packets = 0;
  sends_ = Habit::heard;
  context_.for_each<adapter::QueuePair>([&](const adapter::QueuePair& qp) {
    const adapter::QpRecord& record = qp.core().record();
    if (record.send_ring.count == 0) return;
    served = serve_send(qp) || served;
    const Ringing ringing = record.ringing.load();
    if (ringing != Ringing::heard) {
      sends_ = std::max(sends_, ringing == Ringing::unknown ? Habit::unknown : Habit::unheard);
    }
    for (const adapter::Traffic& traffic : record.sending.traffic) {
      packets += traffic.sent_packets.get();
    }
  });
  if (std::exchange(seen_packets_, packets) != packets) {
    active_ = true;
    if (!served) ++needless_looks_;
  }
  return served;
}

bool DoorbellWatch::serve_send(const adapter::QueuePair& qp) {
  adapter::QpRecord& record = qp.core().record();
  const auto position = waiting_request(record);
  if (!position) return false;
  // Read only now: a hook says so before it posts.
  Ringing ringing = record.ringing.load();
  if (ringing == Ringing::heard || ringing == Ringing::polled) {
    suspects_.push_back({qp.handle(), *position, last_look_});
    return false;
  }
  record.ringing.compare_exchange_strong(ringing, Ringing::unheard);
  engine_.ring(context_.adapter().state(), record);
  return record.sending.state.next != *position;
}

/// A request that has not moved since the last look is not on its way to anybody else.
bool DoorbellWatch::serve_suspects() {
  bool served = false;
  for (const Suspect& suspect : std::exchange(suspects_, {})) {
    const auto qp = context_.find<adapter::QueuePair>(suspect.qp);
    if (!qp || waiting_request((*qp)->core().record()) != suspect.position) continue;
    adapter::QpRecord& record = (*qp)->core().record();
    if (last_look_ < suspect.since + patience_with(record)) {
      suspects_.push_back(suspect);
      continue;
    }
    engine_.ring(context_.adapter().state(), record);
    // Otherwise looking more often would only take the core from a program that polls by itself.
    if (Ringing heard = Ringing::heard;
        record.sending.state.next != suspect.position &&
        record.ringing.compare_exchange_strong(heard, Ringing::unheard)) {
      served = true;
      owed_.send = true;
    }
  }
  return served;
}

bool DoorbellWatch::serve_arms() {
  const bool by_command = context_.adapter().model().identity().rings_by_command;
  bool served = false;
  arms_ = Habit::heard;
  context_.for_each<adapter::CompletionQueue>([&](const adapter::CompletionQueue& cq) {
    adapter::CqRecord& record = cq.record();
    if (record.channel == adapter::ChannelId::none ||
        (by_command && record.arm_owed.load() == Notify::none)) {
      return;
    }
    const auto state = [&] { return std::pair(record.armed, record.events_fired); };
    const auto before = state();
    if (!engine_.arm(context_.adapter().state(), record, Notify::none)) owed_.arm = true;
    if (record.arming_is_heard) return;
    served = served || state() != before;
    const bool has_been_armed = record.armed != Notify::none || record.events_fired != 0;
    arms_ = std::max(arms_, has_been_armed ? Habit::unheard : Habit::unknown);
  });
  return served;
}

/// A receive has no doorbell, and one that is posted in the error state has to be flushed.
void DoorbellWatch::flush_late_receives() {
  if (last_look_ < next_flush_) return;
  next_flush_ = last_look_ + idle.after_walking(context_.count(ObjectKind::queue_pair));
  adapter::AdapterState& state = context_.adapter().state();
  context_.for_each<adapter::QueuePair>([&](const adapter::QueuePair& qp) {
    adapter::QpRecord& record = qp.core().record();
    if (record.connection.state.load() != QpState::error || record.receive_ring.count == 0) return;
    const adapter::RingView ring = engine_.site().view(record.owner, record.receive_ring);
    const std::uint32_t flushed = record.receiving.hold.load().position;
    if (ring && !record.connection.parameters.shared_receives &&
        engine_.codec_of(state).receives_posted(ring, flushed) != 0) {
      engine_.delegate(state, record);
    }
  });
}

}  // namespace softhca::uverbs
