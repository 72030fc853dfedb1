// A doorbell's general way: lock, requester, link, timer.
#include "engine/engine.hpp"

#include "engine/tap/work_faults.hpp"
#include "engine/wire.hpp"
#include "engine/workspace.hpp"
#include "link/tap/tap_link.hpp"
#include "link/udp/udp_link.hpp"
#include "queues/slots.hpp"

namespace softhca::engine {
namespace {

/// When the owner comes back to a QP whose lock it could not get.
constexpr Duration lock_retry_delay = std::chrono::milliseconds(1);

/// Returns the link's deadline.
Instant send_all(const link::Sender& sender, link::Link& link) {
  using Step = transport::Requester::Step;
  const Tuning& tuning = sender.environment.tuning();
  const bool tapped = is_tapped(sender.environment.fabric(), fabric::traffic_taps);
  std::uint64_t work = 0;
  std::uint32_t turns_left = tuning.bursts_per_turn;
  transport::Burst burst;
  while (const std::uint32_t room = link.room()) {
    const Step step = sender.requester.next_step(burst, room);
    if (step == Step::none) break;
    if (step == Step::burst) {
      if ((tapped && !may_leave(sender, burst)) || !link.send(burst)) break;
      work += tuning.work_of(burst.payload.length != 0 ? burst.payload.length : burst.total_length);
    }
    sender.executor.renew_if_crowded();
    if (work >= tuning.burst_bytes) {
      work = 0;
      sender.executor.lease.renew();
      if (--turns_left == 0 || sender.qp.wanted.load()) sender.requester.postpone();
    }
  }
  return link.finish();
}

Instant send_on_its_link(SendSide& side, Wire* wire) {
  const link::Sender& sender = side.sender;
  QpRecord& qp = sender.qp;
  if (Reason unused;
      wire != nullptr && side.rc && qp.port() != 0 &&
      link::refresh(qp.sending.route, sender.environment, sender.adapter, qp, unused).foreign) {
    link::UdpConnection link(sender, *side.rc, *wire);
    return send_all(sender, link);
  }
  std::optional<link::UdpLink> udp;
  link::Link* remote = wire != nullptr && side.ud ? &udp.emplace(sender, *wire) : nullptr;
  if (is_tapped(sender.environment.fabric(), fabric::Tap::capture | fabric::Tap::packets)) {
    link::TapLink link(sender, remote);
    return send_all(sender, link);
  }
  link::LocalLink link(sender, remote);
  return send_all(sender, link);
}

}  // namespace

Engine::Engine(const adapter::Site& site, Surroundings& surroundings, const Tuning& tuning)
    : Environment(site, surroundings, tuning),
      known_connections_(Mapping::anonymous(site.fabric.adapters().size() * adapter::qp_capacity *
                                            sizeof(KnownConnection))
                             .value_or(Mapping())) {
  auto* known = reinterpret_cast<KnownConnection*>(known_connections_.data());
  for (const AdapterState& adapter : site.fabric.adapters()) {
    // Without address space for that table, every doorbell goes the general way.
    doorbells_[adapter.index] =
        known == nullptr ? Doorbell{ring_in_general}
                         : Doorbell{ring_for(adapter.model),
                                    known + std::size_t{adapter.index} * adapter::qp_capacity};
  }
}

Engine::~Engine() = default;

Workspace& Engine::workspace_of(const queues::LeasedExecutor& executor) {
  std::unique_ptr<Workspace>& workspace = workspaces_[executor.number(*this)];
  if (!workspace) workspace = std::make_unique_for_overwrite<Workspace>();
  return *workspace;
}

/// The caller holds the sending lock. Returns the QP's deadline.
Instant Engine::run(AdapterState& adapter, QpRecord& qp, std::optional<Instant> timer_check) {
  queues::LeasedExecutor executor(*this);
  SendSide& side = workspace_of(executor).side.emplace(*this, executor, adapter, qp);
  transport::Requester& requester = side.sender.requester;
  if (timer_check) {
    // A timeout belongs to the port that it happened on, even if it makes the QP migrate.
    adapter::PortRecord& port = adapter.port(qp.port());
    if (requester.expire(*timer_check) == transport::Timer::acknowledgement) {
      port.count(adapter::Count::sq_timeout);
    }
  }
  const Instant link_due = send_on_its_link(side, wire_);
  requester.settle();
  side.queue.release(qp.sending.state.oldest);
  if (qp.send_cqe_owed.load() && qp.sending.owed_index != qp.sending.state.oldest) {
    qp.send_cqe_owed.store(false);
  }
  if (qp.connection.events.load(std::memory_order_relaxed) != 0 && !timer_check) {
    if (qp.connection.state.load() == QpState::error) flush_receives(executor, adapter, qp);
    delegate(adapter, qp);
  }
  return std::min(link_due, requester.waiting() ? requester.deadline(surroundings().now()) : never);
}

void Engine::announce_deadline(AdapterState& adapter, QpRecord& qp, Instant deadline) {
  Instant& announced = qp.sending.announced;
  if (deadline == never || (announced != Instant{} && announced <= deadline)) return;
  announced = deadline;
  delegate(adapter, qp);
}

[[gnu::noinline]] void Engine::ring_in_general(Engine& engine, AdapterState& adapter, QpRecord& qp,
                                               KnownConnection* known) {
  if (!qp.wanted.load(std::memory_order_relaxed)) {
    if (const Locked locked(qp.sending.lock, engine.site().locker); locked) {
      engine.announce_deadline(adapter, qp, engine.run(adapter, qp, std::nullopt));
      if (known != nullptr) known->learn(engine, adapter, qp);
      return;
    }
  }
  engine.delegate(adapter, qp);
}

Instant Engine::attend(AdapterState& adapter, QpRecord& qp, Instant now) {
  if (qp.identity.load() == 0) return never;
  const Locked locked(qp.sending.lock, site().locker);
  if (!locked) return now + lock_retry_delay;
  if (now < qp.sending.held_until && qp.sending.state.idle() &&
      qp.connection.state.load() == QpState::rts && !qp.receiving.hold.load().parked) {
    return qp.sending.announced = qp.sending.held_until;
  }
  qp.connection.events.fetch_and(~transport::flush_owed);
  Instant deadline = run(adapter, qp, now);
  const bool failed = qp.connection.state.load() == QpState::error;
  if (failed || qp.receiving.hold.load().parked) {
    queues::LeasedExecutor executor(*this);
    if (!flush_receives(executor, adapter, qp)) {
      deadline = std::min(deadline, now + lock_retry_delay);
    }
    if (failed) qp.connection.events.fetch_and(~transport::flush_owed);
  }
  qp.sending.announced = deadline == never ? Instant{} : deadline;
  return deadline;
}

/// Outside the error state it only writes a parked CQE. False if it must be called again.
[[gnu::cold]] bool Engine::flush_receives(queues::LeasedExecutor& executor, AdapterState& adapter,
                                          QpRecord& qp) {
  const Locked locked(qp.receiving.lock, site().locker);
  if (!locked) return false;
  link::Receiver receiver(*this, executor, adapter, qp);
  return qp.connection.state.load() == QpState::error ? receiver.flush() : receiver.catch_up();
}

[[gnu::cold, gnu::noinline]] void Engine::attend_receives(AdapterState& adapter, QpRecord& qp) {
  if (!qp.allowances.load().known) {
    adapter.cq(qp.receive_cq).takes_receives.store(true);
    const bool ud = qp.connection.parameters.type == QpType::ud;
    qp.allowances.store(ud ? adapter::allowances_of_this_process() : adapter::Allowances{true});
  }
  if (qp.connection.state.load() != QpState::error) return;
  queues::LeasedExecutor executor(*this);
  if (!flush_receives(executor, adapter, qp) || qp.connection.events.load() != 0) {
    delegate(adapter, qp);
  }
}

bool Engine::arm(AdapterState& adapter, adapter::CqRecord& cq, Notify notify) {
  release_posts();
  if (wire_ != nullptr && notify != Notify::none) wire_->hand_back();
  adapter::CqNews news{};
  bool took_slots = false;
  {
    adapter::CompletionRing ring(site(), adapter, codec_of(adapter), cq);
    if (!ring) {
      // The owner's next look finds it.
      if (notify > cq.arm_owed.load()) cq.arm_owed.store(notify);
      return false;
    }
    news = notify == Notify::none ? ring.arm_as_asked(site()) : ring.arm(notify);
    took_slots =
        cq.armed != Notify::none && cq.takes_slots.load() && cq.takes_slots.exchange(false);
  }
  announce(adapter, cq, news);
  if (took_slots) queues::withdraw_slots(*this, cq);
  return true;
}

std::optional<std::uint32_t> Engine::unrung_request(AdapterState& adapter, QpRecord& qp) {
  const QpState state = qp.connection.state.load();
  // What a hook has left behind waits for a timer. What no hook hears must not wait with it.
  const bool is_timed =
      qp.sending.announced != Instant{} && qp.ringing.load() == adapter::Ringing::heard;
  if (state < QpState::rts || state == QpState::sqd || is_timed) return std::nullopt;
  const std::uint32_t next = qp.sending.state.next;
  transport::SendWqe wqe;
  return queues::peek_wqe(*this, adapter, qp, next, wqe) ? std::optional(next) : std::nullopt;
}

}  // namespace softhca::engine
