#include "engine/strict.hpp"

#include "engine/core.hpp"
#include "fabric/routing.hpp"

namespace softhca::engine {
namespace {

/// A region's rkey differs from its lkey in the top bit of the tag.
constexpr std::uint32_t remote_key_mask = 0x80;

void end_long_silences(Core& core) {
  const Instant now = core.now();
  for (adapter::Adapter& adapter : core.adapters()) {
    for (const auto& [number, object] : adapter.cqs) {
      adapter::CqRecord& cq = adapter.state().cq(number);
      const Instant since = cq.silent_since.load();
      if (since == Instant{} || now - since < longest_silence) continue;
      // The program looks at this as soon as it has the event.
      cq.overslept.store(true);
      if (!end_silence(core.engine(), adapter.state(), cq)) cq.overslept.store(false);
    }
  }
  core.schedule(now + longest_silence / 2, [&core] { end_long_silences(core); });
}

}  // namespace

void Engine::resume(AdapterState& adapter, QpRecord& qp, Instant hold_until) {
  const Locked locked(qp.sending.lock, site().locker);
  transport::RequesterState& state = qp.sending.state;
  // Whoever has set the timer has also told the fabric's owner.
  if (!locked || state.timer != transport::Timer::resume) return;
  state.timer_started = true;
  state.deadline = surroundings().now();
  Instant deadline = run(adapter, qp, state.deadline);
  if (state.timer == transport::Timer::resume && state.unkindness.holds_back()) {
    deadline = state.deadline = hold_until;
  }
  announce_deadline(adapter, qp, deadline);
  if (qp.connection.events.load() != 0) delegate(adapter, qp);
}

std::optional<Peer> peer_of(const Engine& engine, AdapterState& adapter, const QpRecord& qp) {
  if (!is_connected(qp.connection.parameters.type) || qp.connection.state.load() < QpState::rtr) {
    return std::nullopt;
  }
  const adapter::SharedFabric& shared = engine.site().fabric;
  Reason unused;
  const adapter::Route route = fabric::resolve(shared, adapter, qp.path(), qp.destination, unused);
  if (!route.reachable || route.to_adapter >= shared.adapters().size()) return std::nullopt;
  AdapterState& there = shared.adapters()[route.to_adapter];
  QpRecord& peer = there.qp(raw(qp.destination));
  if (peer.identity.load() != raw(qp.destination) ||
      peer.destination != qp.connection.parameters.number) {
    return std::nullopt;
  }
  return Peer{there, peer};
}

std::optional<std::uint32_t> receives_ready(const Engine& engine, AdapterState& adapter,
                                            QpRecord& qp) {
  const adapter::Site& site = engine.site();
  const Locked locked(qp.receiving.lock, site.locker);
  if (!locked || qp.identity.load() == 0 || qp.connection.parameters.type == QpType::xrc_target) {
    return std::nullopt;
  }
  memory::Lease lease(site.fabric.state().commons.leases[ProcessTable::slot_of(site.locker.self)]);
  const auto count = [&](ProcessId owner, const adapter::Ring& ring, std::uint32_t consumed) {
    const adapter::RingView view = site.view(owner, ring);
    return view ? std::optional(engine.codec_of(adapter).receives_posted(view, consumed))
                : std::nullopt;
  };
  if (!qp.connection.parameters.shared_receives) {
    return count(qp.owner, qp.receive_ring, qp.receiving.hold.load().position);
  }
  lease.claim(adapter::claim_on_srq(adapter.index, qp.srq));
  const adapter::SrqRecord& srq = adapter.srq(qp.srq);
  return srq.live.load() ? count(srq.owner, srq.ring, srq.cursor.load().consumed) : std::nullopt;
}

bool silence(const Engine& engine, AdapterState& adapter, adapter::CqRecord& cq) {
  const adapter::CompletionRing ring(engine.site(), adapter, engine.codec_of(adapter), cq);
  if (!ring || ring.unread() == 0 || cq.notified_until == cq.produced) return false;
  cq.notified_until = cq.produced;
  cq.silent_since.store(engine.surroundings().now());
  return true;
}

bool end_silence(const Engine& engine, AdapterState& adapter, adapter::CqRecord& cq) {
  adapter::CqNews news{};
  {
    adapter::CompletionRing ring(engine.site(), adapter, engine.codec_of(adapter), cq);
    if (!ring || cq.silent_since.exchange({}) == Instant{} || cq.armed == Notify::none) {
      return false;
    }
    cq.notified_until = cq.produced - ring.unread();
    news = ring.arm(cq.armed);
  }
  engine.announce(adapter, cq, news);
  return news == adapter::CqNews::event;
}

void start_strict_mode(Core& core, Checks checks) {
  adapter::FabricState& state = core.fabric().state();
  state.strict.checks = checks;
  state.commons.placement = Chance(state.seed);
  if (checks.has(Check::keys)) state.commons.remote_key_mask = remote_key_mask;
  if (checks.has(Check::notify)) end_long_silences(core);
}

}  // namespace softhca::engine
