#include "engine/core.hpp"

#include <fcntl.h>

#include "adapter/completion_ring.hpp"
#include "adapter/qp_core.hpp"
#include "engine/tap/tap_keeper.hpp"
#include "engine/wire.hpp"
#include "model/catalog.hpp"

namespace softhca::engine {

static_assert(model::max_adapters == adapter::max_adapters);

SharedPages::~SharedPages() {
  if (mapping_.data() != nullptr) punch_hole(file_, address_of(mapping_.data()), mapping_.size());
}

Core::Core(adapter::SharedFabric fabric, Options options)
    : options_(std::move(options)),
      fabric_(std::move(fabric)),
      files_(fabric_.state().commons),
      spaces_(fabric_.state().commons, {&fabric_.processes(), *fabric_.processes().add()}, *this),
      site_{fabric_, spaces_, spaces_.locker()} {}

// Whoever explained things has gone before.
Core::~Core() { witness = nullptr; }

TapKeeper& Core::taps() {
  if (!taps_) taps_ = std::make_unique<TapKeeper>(*this);
  return *taps_;
}

Result<std::unique_ptr<Core>> Core::create(Options options) {
  SOFTHCA_TRY(at_most(Quantity::adapters, options.adapters.size(), adapter::max_adapters));
  const std::size_t devices = model::functions_of(options.adapters).size();
  SOFTHCA_LET(fabric, adapter::SharedFabric::create(static_cast<std::uint32_t>(devices)));
  auto core = std::make_unique<Core>(std::move(fabric), std::move(options));
  SOFTHCA_TRY(core->start());
  return core;
}

Result<> Core::start() {
  fabric_.state().seed = options_.seed;
  SOFTHCA_LET(file, make_shared_file("softhca-memory", memory::shared_file_size));
  SOFTHCA_TRY(spaces_.add(self(), {std::move(file), open_file("/proc/self/mem", O_RDWR)}));

  if (options_.uplink != nullptr) fabric_.state().network.open();
  for (const model::Function& function : model::functions_of(options_.adapters)) {
    SOFTHCA_LET(spec, model::complete(*function.adapter));
    AdapterState& state = fabric_.adapters()[adapters_.size()];
    state.index = static_cast<std::uint8_t>(adapters_.size());
    state.host = function.host;
    state.model = *model::find(spec.model);
    state.physical = static_cast<std::uint8_t>(state.index - function.number);
    state.virtual_functions = static_cast<std::uint8_t>(spec.functions() - 1);
    adapters_.emplace_back(site_, state, model::get(state.model), function.name, spec.ports);
    adapters_.back().kernel_index = state.index;
    adapters_.back().takes_firmware_commands = spec.firmware_commands;
    if (state.is_virtual()) {
      adapters_.back().physical_function = &adapters_[state.physical];
      adapters_[state.physical].virtual_functions.push_back(&adapters_.back());
      if (function.number > spec.virtual_functions) adapters_.back().remove();
    }
  }
  SOFTHCA_LET(subnet, fabric::Subnet::create(fabric_, adapters_, options_.topology));
  subnet_ = std::move(subnet);
  engine_.emplace(site_, static_cast<Surroundings&>(*this), options_.tuning);
  if (options_.uplink != nullptr) wire_ = std::make_unique<Wire>(*engine_, *options_.uplink);
  return {};
}

Instant Core::step(Instant now) {
  spaces_.drop_closed_files();
  const Instant wire_due = wire_ ? wire_->step(now) : never;
  woken_ = false;
  const Instant taps_due = taps_ ? taps_->step(now) : never;
  attend_flagged(now);
  // Those that are set meanwhile lie in the future.
  while (!timers_.empty() && timers_.begin()->first <= now) attend(timers_.begin()->second, now);
  run_chores(now);
  const Instant slots_due = slot_watch_.step(*engine_, now);
  if (woken_) return now;
  return std::min({wire_due, taps_due, slots_due, timers_.empty() ? never : timers_.begin()->first,
                   chores_.empty() ? never : chores_.begin()->first});
}

void Core::set_host_state(std::uint8_t host, adapter::HostState state) {
  for (adapter::Adapter& adapter : adapters_) {
    if (adapter.state().host != host) continue;
    if (adapter.state().host_state.exchange(state) != adapter::HostState::frozen) continue;
    for (const auto& [index, qp] : adapter.qps) site_.attend(adapter.state(), qp->record());
    woken_ = true;
  }
  ++fabric_.state().topology;
}

void Core::schedule(Instant when, std::function<void()> chore) {
  chores_.emplace(when, std::move(chore));
  woken_ = true;
}

/// No more than there were at first, so that chores which beget chores cannot hold a step up.
void Core::run_chores(Instant now) {
  for (std::size_t left = chores_.size(); left != 0 && chores_.begin()->first <= now; --left) {
    chores_.extract(chores_.begin()).mapped()();
  }
}

void Core::attend_flagged(Instant now) {
  fabric_.state().adapters_to_attend.drain([&](std::uint32_t index) {
    if (index >= adapters_.size()) return;
    adapter::Adapter& adapter = adapters_[index];
    adapter.state().cqs_to_attend.drain([&](std::uint32_t number) {
      const adapter::Cqn cq{number};
      if (adapter.state().cq(cq).overrun.load()) return adapter.report_overrun(cq);
      time_event(adapter, cq, now);
    });
    adapter.state().srqs_to_attend.drain(
        [&](std::uint32_t srq) { adapter.report_limit_reached(Srqn{srq}); });
    adapter.state().qps_to_attend.drain([&](std::uint32_t qp) { attend({index, qp}, now); });
  });
}

void Core::time_event(adapter::Adapter& adapter, adapter::Cqn number, Instant now) {
  if (!adapter.cqs.contains(number)) return;
  adapter::CqRecord& cq = adapter.state().cq(number);
  const Instant due = now + std::chrono::microseconds(cq.moderation.load().microseconds);
  schedule(due, [this, &adapter, &cq, number, due, round = cq.events_fired] {
    // Enough CQEs may have come meanwhile.
    if (!adapter.cqs.contains(number) || cq.events_fired != round) return;
    adapter::CqNews news{};
    {
      adapter::CompletionRing ring(site_, adapter.state(), adapter.model().codec(), cq);
      if (!ring) return time_event(adapter, number, due);
      news = ring.release_event();
    }
    engine_->announce(adapter.state(), cq, news);
  });
}

void Core::attend(QpAddress qp, Instant now) {
  const auto before = waits_.extract(qp);
  if (before) timers_.erase({before.mapped().deadline, qp});
  adapter::Adapter& adapter = adapters_[qp.first];
  if (!adapter.qps.contains(qp.second)) return;
  if (adapter.state().host_state.load() == adapter::HostState::frozen) return;
  ++activity_;
  const Instant deadline = engine_->attend(adapter.state(), adapter.state().qps[qp.second], now);
  adapter.report_qp_events(qp.second);
  if (deadline == never) return;
  if (witness != nullptr) witness->waits(name_of(adapter.state(), adapter.state().qps[qp.second]));
  // An RNR timer is only a least wait. The extra is too small to touch a limited retry count.
  const transport::RequesterState& state = adapter.state().qps[qp.second].sending.state;
  const bool goes_on = before && state.timer == transport::Timer::receiver_not_ready &&
                       state.oldest == before.mapped().position;
  const Instant since = goes_on ? before.mapped().since : now;
  const Duration rest = std::min<Duration>(
      (now - since) / 8, options_.tuning.idle_retry_interval * std::ssize(timers_));
  const Instant next = std::max(deadline, now + std::max(rest, Duration(1)));
  waits_.emplace(qp, Wait{next, since, state.oldest});
  timers_.emplace(next, qp);
}

Result<SharedPages> Core::allocate(std::size_t size) {
  const int file = spaces_.find(self())->handles().shared_file.get();
  SOFTHCA_LET(mapping, Mapping::at_own_offset(file, std::max<std::size_t>(size, 1)));
  return SharedPages(std::move(mapping), file);
}

adapter::ChannelId Core::open_channel(std::function<void()> listen) {
  const adapter::ChannelId channel{++last_channel_};
  channels_.emplace(channel, std::move(listen));
  return channel;
}

void Core::signal(adapter::ChannelId channel) {
  if (const auto found = channels_.find(channel); found != channels_.end()) found->second();
}

Result<ProcessId> Core::admit(memory::SpaceHandles handles) {
  const std::optional<ProcessId> process = fabric_.processes().add();
  if (!process) return refuse(reasons::Exhausted{ObjectKind::process, ProcessTable::capacity - 1});
  fabric_.state().commons.leases[ProcessTable::slot_of(*process)].clear();
  std::construct_at(&fabric_.state().commons.receive_slots[ProcessTable::slot_of(*process)]);
  std::construct_at(&fabric_.state().commons.offers[ProcessTable::slot_of(*process)]);
  if (const Result<> added = spaces_.add(*process, std::move(handles)); !added) {
    fabric_.processes().mark_dead(*process);
    fabric_.processes().remove(*process);
    return refuse(added.error());
  }
  return *process;
}

const memory::SpaceHandles* Core::handles_of(ProcessId process) {
  const memory::Space* space = process == ProcessId::none ? nullptr : spaces_.find(process);
  return space != nullptr ? &space->handles() : nullptr;
}

void Core::dismiss(ProcessId process) {
  // Peers keep the file open until they next look, but not its pages.
  if (const memory::SpaceHandles* handles = handles_of(process)) {
    punch_hole(handles->shared_file.get(), 0, memory::shared_file_size);
  }
  files_.close_all_of(process);
  fabric_.processes().remove(process);
  spaces_.drop_departed();
}

}  // namespace softhca::engine
