#include "engine/strict.hpp"

#include "engine/core.hpp"
#include "fabric/routing.hpp"
#include "queues/send_queue.hpp"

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
  // A DC initiator's is that of an earlier request.
  if (is_dc(qp.connection.parameters.type)) return std::nullopt;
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

bool write_ahead(const Engine& engine, AdapterState& adapter, QpRecord& qp, const Peer& peer) {
  constexpr std::size_t most_passed = 16;
  const Locked sending(qp.sending.lock, engine.site().locker);
  if (!sending) return false;
  const Locked receiving(peer.qp.receiving.lock, engine.site().locker);
  const transport::RequesterState& state = qp.sending.state;
  const transport::Parameters& own = qp.connection.parameters;
  const transport::Parameters& theirs = peer.qp.connection.parameters;
  transport::ResponderState& responder = peer.qp.receiving.state;
  if (!receiving || state.timer != transport::Timer::resume || state.oldest != state.unbegun ||
      responder.has_early_write || peer.qp.receiving.rc.expected_psn != state.next_psn ||
      own.mtu != theirs.mtu || !allows(theirs.enabled(), Access::remote_write) ||
      !transport::check_state(peer.qp.connection)) {
    return false;
  }
  queues::LeasedExecutor executor(engine);
  memory::Reach near = executor.reach(adapter);
  memory::Reach far = executor.reach(peer.adapter);
  // On the heap, since a program may post on a stack of 16 KiB.
  const auto room = std::make_unique<std::pair<transport::SendWqe, transport::Extents>>();
  auto& [wqe, source] = *room;
  memory::Extent target{};
  std::vector<memory::AddressRange> written;
  std::uint32_t index = state.next, last_index = index, packets = 0, last_packet = 0;
  const auto resolves = [&] {
    const auto length = static_cast<std::uint32_t>(room->first.sges.length);
    const transport::SendWqe& write = room->first;
    return write.opcode == Opcode::write && !write.fenced && length != 0 &&
           transport::check_wqe(own.type, own, write, 0) &&
           transport::gather(own, write, near, 0, length, room->second.data()) &&
           far.resolve({KeyUse::remote, theirs.domain, theirs.number}, raw(write.rkey),
                       Access::remote_write, raw(write.remote_address), length, target);
  };
  for (; queues::peek_wqe(engine, adapter, qp, index, wqe); index += wqe.span) {
    if (written.size() > most_passed || !resolves()) return false;
    written.push_back({raw(wqe.remote_address), raw(wqe.remote_address) + wqe.sges.length});
    last_index = index;
    last_packet = packets;
    packets += transport::packets_for(wqe.sges.length, own.mtu);
  }
  const auto overlaps_last = [&](memory::AddressRange range) {
    return range.overlaps(written.back());
  };
  if (written.size() < 2 || packets != last_packet + 1 || packets > UINT16_MAX ||
      std::ranges::count_if(written, overlaps_last) != 1 ||
      !queues::peek_wqe(engine, adapter, qp, last_index, wqe) || !resolves()) {
    return false;
  }
  const auto length = static_cast<std::uint32_t>(wqe.sges.length);
  if (memory::copy({&target, 0, length}, {source.data(), 0, length},
                   memory::Order::last_byte_last) != memory::Copied::yes) {
    return false;
  }
  responder.has_early_write = true;
  responder.early_write = static_cast<std::uint16_t>((state.next_psn + last_packet).value());
  return true;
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
