#include "daemon/death_recovery.hpp"

#include <sys/ioctl.h>

#include "adapter/qp_core.hpp"

namespace softhca::daemon {
namespace {

/// Long enough for a live process to write the token of an event that it has counted.
constexpr Duration look_interval = std::chrono::milliseconds(20);
/// With very many queues, looking must stay a small share of the time.
constexpr int rest_per_work = 20;
constexpr std::size_t qps_per_slice = 1024;
constexpr Duration slice_interval = std::chrono::milliseconds(2);

}  // namespace

bool DeathRecovery::sweep_cqs() {
  engine::Engine& engine = core_.engine();
  bool complete = true;
  for (adapter::Adapter& adapter : core_.adapters()) {
    adapter::AdapterState& state = adapter.state();
    for (const auto& [number, cq] : adapter.cqs) {
      // Taking the lock finishes a dead holder's step.
      if (cq->record().channel.load() != adapter::ChannelId::none &&
          !adapter::CompletionRing(engine.site(), state, adapter.model().codec(), cq->record())) {
        complete = false;
      }
      if (cq->record().held_back != 0 && !cq->record().overrun.load())
        engine.announce(state, cq->record(), adapter::CqNews::held_back);
    }
  }
  return complete;
}

bool DeathRecovery::sweep_qps() {
  if (next_qp_ == 0 && !std::exchange(qp_sweep_owed_, false)) return false;
  const std::size_t end = core_.adapters().size() * adapter::qp_capacity;
  for (std::size_t seen = 0; seen < qps_per_slice && next_qp_ < end; next_qp_ += 64) {
    adapter::AdapterState& state = core_.adapters()[next_qp_ / adapter::qp_capacity].state();
    const std::size_t first = next_qp_ % adapter::qp_capacity;
    for (auto bits = state.qp_records[first / 64].load(); bits != 0; bits &= bits - 1, ++seen) {
      const adapter::QpRecord& qp = state.qps[first + std::countr_zero(bits)];
      if (qp.connection.events.load() != 0 || qp.receiving.hold.load().parked ||
          qp.connection.state.load() == QpState::error) {
        core_.engine().delegate(state, qp);
      }
    }
  }
  if (next_qp_ == end) next_qp_ = 0;
  return next_qp_ != 0 || qp_sweep_owed_;
}

DeathRecovery::Balances DeathRecovery::balances() const {
  Balances all;
  for (adapter::Adapter& adapter : core_.adapters()) {
    for (const auto& [number, cq] : adapter.cqs) {
      const adapter::ChannelId channel = cq->record().channel.load();
      if (channel == adapter::ChannelId::none) continue;
      const adapter::CqEvents events = cq->record().events.load();
      all[channel].unannounced += events.waiting;
      all[channel].delivered += events.delivered;
    }
  }
  for (auto& [channel, balance] : all) {
    const auto writer = writers_.find(channel);
    int tokens = 0;
    if (balance.unannounced != 0 && writer != writers_.end()) {
      ::ioctl(writer->second, FIONREAD, &tokens);
    }
    balance.unannounced -= tokens;
  }
  std::erase_if(all, [](const auto& entry) { return entry.second.unannounced <= 0; });
  return all;
}

Instant DeathRecovery::step(Instant now) {
  if (now >= next_slice_) next_slice_ = sweep_qps() ? now + slice_interval : Instant{};
  return std::min(next_slice_ > now ? next_slice_ : never, mend_channels(now));
}

Instant DeathRecovery::mend_channels(Instant now) {
  if (!cq_sweep_owed_ && suspects_.empty()) return never;
  if (now < next_look_) return next_look_;
  const bool sweeps = cq_sweep_owed_;
  if (sweeps) cq_sweep_owed_ = !sweep_cqs();

  // A live process is also between the two steps at times, and a token too many would make a
  // channel readable for nothing. So only a lack that stays as it is counts.
  Balances lacking = balances();
  std::erase_if(lacking, [&](const auto& entry) {
    const auto& [channel, balance] = entry;
    const auto before = suspects_.find(channel);
    if (before == suspects_.end()) return !sweeps;
    if (before->second != balance) return false;
    for (std::int64_t token = 0; token < balance.unannounced; ++token) core_.signal(channel);
    return true;
  });
  suspects_ = std::move(lacking);
  next_look_ = now + std::max(look_interval, rest_per_work * (monotonic_now() - now));
  return cq_sweep_owed_ || !suspects_.empty() ? next_look_ : never;
}

}  // namespace softhca::daemon
