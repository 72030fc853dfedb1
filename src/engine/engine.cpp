// A doorbell's journey: lock, codec, transport, link, completion, timer.
#include "engine/engine.hpp"

#include "engine/local_link.hpp"
#include "engine/queues.hpp"
#include "engine/wire.hpp"
#include "engine/wire_express.hpp"
#include "engine/wire_link.hpp"
#include "model/catalog.hpp"

namespace softhca::engine {
namespace {

/// When the owner comes back to a QP whose lock it could not get.
constexpr Duration lock_retry_delay = std::chrono::milliseconds(1);
/// Small requests count as this fraction of a burst.
constexpr std::uint32_t requests_per_burst = 256;

}  // namespace

Engine::Engine(const adapter::Site& site, Surroundings& surroundings, const Tuning& tuning)
    : site_(site),
      surroundings_(surroundings),
      tuning_(tuning),
      topology_(site.fabric.state().topology),
      commons_(site.fabric.state().commons),
      leases_(commons_.leases[ProcessTable::slot_of(site.locker.self)]),
      lanes_(site.fabric.adapters().size()) {
  for (const AdapterState& adapter : site.fabric.adapters()) {
    doorbells_[models_.size()] = lanes_ ? express_doorbell(adapter.model) : ring_transport;
    models_.push_back(&model::get(adapter.model));
  }
}

[[gnu::cold, gnu::noinline]] void Engine::delegate(AdapterState& adapter,
                                                   const QpRecord& qp) const {
  site_.attend(adapter, qp);
  surroundings_.wake_owner();
}

[[gnu::noinline]] void Engine::announce(AdapterState& adapter, adapter::CqRecord& cq,
                                        adapter::CqNews news) const {
  if (news == adapter::CqNews::event) {
    surroundings_.signal(cq.channel.load());
  } else if (news == adapter::CqNews::overrun) {
    const auto number = static_cast<std::uint32_t>(&cq - adapter.cqs.data());
    surroundings_.report({.kind = Incident::Kind::overrun, .qp = {adapter.index}, .cq = number});
    adapter.cqs_to_attend.add(number);
    site_.attend(adapter);
    surroundings_.wake_owner();
  }
}

/// The caller holds the sending lock. Returns the requester's deadline.
[[gnu::flatten, gnu::noinline]] Instant Engine::run(memory::Executor& executor,
                                                    AdapterState& adapter, QpRecord& qp,
                                                    std::optional<Instant> timer_check) {
  memory::Reach reach(executor, adapter.keys, adapter.index);
  SendSide queue(*this, adapter, qp);
  transport::Requester requester(qp.connection, qp.sending.state, queue, reach);
  LocalLink link(*this, executor, adapter, qp, requester);
  if (timer_check) {
    // A timeout belongs to the port that it happened on, even if it makes the QP migrate.
    adapter::PortRecord& port = adapter.port(qp.port());
    if (requester.expire(*timer_check) == transport::Timer::acknowledgement) {
      port.count(adapter::Count::sq_timeout);
    }
  }

  const std::uint32_t mtu = std::max(qp.connection.parameters.mtu, 1U);
  std::uint32_t max_packets = std::max(tuning_.burst_bytes >> std::countr_zero(mtu), 1U);
  std::uint64_t work = 0;
  std::uint32_t turns_left = tuning_.bursts_per_turn;
  std::optional<LinkTap> tap;
  if (is_tapped(site_.fabric, fabric::traffic_taps)) tap.emplace(link);
  transport::Burst burst;
  const bool abroad = wire_ != nullptr && leads_abroad(*this, adapter, qp, qp.sending.route);
  const Instant link_due = abroad ? WireLink(*this, executor, adapter, qp, requester).run() : never;
  while (!abroad && requester.next_burst(burst, max_packets)) {
    if (tap && !tap->prepare(burst, max_packets)) break;
    link.carry(burst, max_packets);
    if (executor.lease.slot()->count > 8) executor.lease.renew();
    const std::uint32_t bytes =
        burst.payload.length != 0 ? burst.payload.length : burst.total_length;
    work +=
        std::max(std::min(bytes, tuning_.burst_bytes), tuning_.burst_bytes / requests_per_burst);
    if (work >= tuning_.burst_bytes) [[unlikely]] {
      work = 0;
      executor.lease.renew();
      if (--turns_left == 0 || qp.wanted.load()) requester.postpone();
    }
  }
  requester.settle();
  queue.release(qp.sending.state.oldest);
  if (qp.connection.events.load(std::memory_order_relaxed) != 0 && !timer_check) [[unlikely]] {
    if (qp.connection.state.load() == QpState::error) flush_receives(adapter, qp, executor);
    delegate(adapter, qp);
  }
  return std::min(link_due, requester.waiting() ? requester.deadline(surroundings_.now()) : never);
}

/// The caller holds the sending lock.
[[gnu::noinline]] void Engine::run_and_announce(memory::Lease& lease, AdapterState& adapter,
                                                QpRecord& qp) {
  if (wire_ != nullptr && qp.sending.route.foreign) express::send_abroad(*this, lease, adapter, qp);
  memory::Executor executor{commons_, site_.spaces, site_.locker, lease};
  const Instant deadline = run(executor, adapter, qp, std::nullopt);
  Instant& announced = qp.sending.announced;
  if (deadline == never || (announced != Instant{} && announced <= deadline)) return;
  announced = deadline;
  delegate(adapter, qp);
}

[[gnu::noinline]] void Engine::ring_transport(Engine& engine, AdapterState& adapter, QpRecord& qp,
                                              Lane& /*unused*/) {
  if (!qp.wanted.load(std::memory_order_relaxed)) {
    const Locked locked(qp.sending.lock, engine.site_.locker);
    if (locked) {
      memory::Lease lease(engine.leases_);
      engine.run_and_announce(lease, adapter, qp);
      return;
    }
  }
  engine.delegate(adapter, qp);
}

Instant Engine::attend(AdapterState& adapter, QpRecord& qp, Instant now) {
  if (qp.identity.load() == 0) return never;
  const Locked locked(qp.sending.lock, site_.locker);
  if (!locked) return now + lock_retry_delay;
  qp.connection.events.fetch_and(~transport::flush_owed);
  memory::Lease lease(leases_);
  memory::Executor executor{commons_, site_.spaces, site_.locker, lease};
  Instant deadline = run(executor, adapter, qp, now);
  if (qp.connection.state.load() == QpState::error) {
    if (!flush_receives(adapter, qp, executor))
      deadline = std::min(deadline, now + lock_retry_delay);
    qp.connection.events.fetch_and(~transport::flush_owed);
  } else if (qp.receiving.hold.load().parked) {
    const Locked receiving(qp.receiving.lock, site_.locker);
    if (!receiving || !ReceiveSide(*this, lease, adapter, qp).catch_up()) {
      deadline = std::min(deadline, now + lock_retry_delay);
    }
  }
  qp.sending.announced = deadline == never ? Instant{} : deadline;
  return deadline;
}

[[gnu::cold, gnu::noinline]] bool Engine::flush_receives(AdapterState& adapter, QpRecord& qp,
                                                         memory::Executor& executor) {
  const Locked locked(qp.receiving.lock, site_.locker);
  if (!locked) return false;
  return qp.connection.state.load() != QpState::error ||
         Receiver(*this, executor, adapter, qp).responder.flush();
}

void Engine::flush_receives_or_delegate(AdapterState& adapter, QpRecord& qp) {
  memory::Lease lease(leases_);
  memory::Executor executor{commons_, site_.spaces, site_.locker, lease};
  if (!flush_receives(adapter, qp, executor) || qp.connection.events.load() != 0) {
    delegate(adapter, qp);
  }
}

bool Engine::arm(AdapterState& adapter, adapter::CqRecord& cq, Notify notify) {
  if (wire_ != nullptr && notify != Notify::none) wire_->hand_back();
  adapter::CqNews news{};
  {
    adapter::CompletionRing ring(site_, adapter, model_of(adapter), cq);
    if (!ring) {
      // The owner's next look finds it.
      if (notify > cq.arm_owed.load()) cq.arm_owed.store(notify);
      return false;
    }
    news = notify == Notify::none ? ring.arm_as_asked(site_) : ring.arm(notify);
  }
  announce(adapter, cq, news);
  return true;
}

std::optional<std::uint32_t> Engine::unrung_request(AdapterState& adapter, QpRecord& qp) {
  const QpState state = qp.connection.state.load();
  if (state < QpState::rts || state == QpState::sqd || qp.sending.announced != Instant{}) {
    return std::nullopt;
  }
  const std::uint32_t next = qp.sending.state.next;
  transport::SendRequest request;
  return SendSide(*this, adapter, qp).peek(next, request) ? std::optional(next) : std::nullopt;
}

}  // namespace softhca::engine
