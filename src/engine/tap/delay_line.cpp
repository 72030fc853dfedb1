#include "engine/tap/delay_line.hpp"

#include <set>

#include "engine/local_link.hpp"
#include "engine/wire.hpp"

namespace softhca::engine {
namespace {

constexpr Duration lock_retry_delay = std::chrono::microseconds(200);

/// Packets that must keep their order.
using Stream = std::pair<ParcelKind, QpName>;

Stream stream_of(ParcelKind kind, ByteView bytes) {
  static_assert(offsetof(HeldRequest, sender) == 0 && offsetof(HeldAnswer, requester) == 0);
  const bool local = kind == ParcelKind::request || kind == ParcelKind::answer;
  return {kind, local ? load_prefix<QpName>(bytes) : QpName{}};
}

bool is_still_sender(const QpRecord& qp, const HeldRequest& held) {
  return qp.identity.load() == held.sender.identity && qp.destination == held.destination &&
         qp.connection.state.load() >= QpState::rts &&
         qp.connection.parameters.type == held.parameters.type && qp.path() == held.path;
}

}  // namespace

void DelayLine::add(const fabric::ParcelLabel& label, ByteView bytes) {
  if (packets_.size() >= fabric::TapState::max_held) return;
  packets_.emplace(std::pair(label.when, label.ticket),
                   Packet{label.kind, {bytes.begin(), bytes.end()}});
}

Instant DelayLine::release(Instant now) {
  fabric::TapState& state = fabric::tap_state_of(engine_.site().fabric);
  std::set<Stream> blocked;
  auto at = packets_.begin();
  while (at != packets_.end() && at->first.first <= now && !state.parcels.crowded()) {
    const Stream stream = stream_of(at->second.kind, at->second.bytes);
    if (!blocked.contains(stream) && release(at->second, now)) {
      at = packets_.erase(at);
    } else {
      blocked.insert(stream);
      ++at;
    }
  }
  state.held.store(static_cast<std::uint32_t>(packets_.size()));
  return std::min(at == packets_.end() ? never : std::max(at->first.first, now),
                  blocked.empty() ? never : now + lock_retry_delay);
}

bool DelayLine::release(const Packet& packet, Instant now) {
  const ByteView bytes = packet.bytes;
  if (packet.kind == ParcelKind::request) {
    return release(load<HeldRequest>(bytes.data()), bytes.subspan(sizeof(HeldRequest)));
  }
  if (packet.kind == ParcelKind::answer) {
    return release(load<HeldAnswer>(bytes.data()), bytes.subspan(sizeof(HeldAnswer)));
  }
  const auto crossing = load<WireCrossing>(bytes.data());
  const ByteView rest = bytes.subspan(sizeof crossing);
  if (packet.kind == ParcelKind::arrival) {
    engine_.surroundings().wake_owner();
    return engine_.wire()->arrive_untapped(crossing, rest, now);
  }
  engine_.wire()->send_untapped(crossing, rest);
  return true;
}

template <class Action>
bool DelayLine::with_tap(AdapterState& adapter, QpRecord& qp, Action action) {
  const adapter::Site& site = engine_.site();
  const Locked locked(qp.sending.lock, site.locker);
  if (!locked) return false;
  memory::Commons& commons = site.fabric.state().commons;
  memory::Lease lease(commons.leases[ProcessTable::slot_of(site.locker.self)]);
  memory::Executor executor{commons, site.spaces, site.locker, lease};
  memory::Reach reach(executor, adapter.keys, adapter.index);
  SendSide queue(engine_, adapter, qp);
  transport::Requester requester(qp.connection, qp.sending.state, queue, reach);
  LocalLink link(engine_, executor, adapter, qp, requester);
  LinkTap tap(link);
  return action(tap);
}

bool DelayLine::release(const HeldRequest& held, ByteView payload) {
  AdapterState& adapter = engine_.site().fabric.adapters()[held.sender.adapter];
  QpRecord& qp = adapter.qp(held.sender.identity);
  const auto send = [&](LinkTap& tap) { return tap.release(held, payload); };
  if (is_still_sender(qp, held)) {
    // The answer may leave it something to do.
    if (is_reliable(held.parameters.type)) engine_.delegate(adapter, qp);
    return with_tap(adapter, qp, send);
  }
  if (is_reliable(held.parameters.type)) return true;
  const auto stand_in = std::make_unique<QpRecord>();
  stand_in->identity = held.sender.identity;
  stand_in->connection.parameters = held.parameters;
  stand_in->paths[0] = held.path;
  stand_in->destination = held.destination;
  return with_tap(adapter, *stand_in, send);
}

bool DelayLine::release(const HeldAnswer& held, ByteView payload) {
  AdapterState& adapter = engine_.site().fabric.adapters()[held.requester.adapter];
  QpRecord& qp = adapter.qp(held.requester.identity);
  if (qp.identity.load() != held.requester.identity || !adapter.port(held.back.to_port).up) {
    return true;
  }
  engine_.delegate(adapter, qp);
  return with_tap(adapter, qp, [&](LinkTap& tap) {
    tap.release(held, payload);
    return true;
  });
}

}  // namespace softhca::engine
