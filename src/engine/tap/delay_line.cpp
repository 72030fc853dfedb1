#include "engine/tap/delay_line.hpp"

#include <set>

#include "engine/send_side.hpp"
#include "engine/wire.hpp"

namespace softhca::engine {
namespace {

constexpr Duration release_retry_delay = std::chrono::microseconds(200);
constexpr std::size_t few_packets = 8;

using link::HeldAnswer;
using link::HeldRequest;
using link::NoticeKind;
using link::TapLink;

bool is_still_sender(const QpRecord& qp, const HeldRequest& held) {
  return qp.identity.load() == held.sender.identity && qp.destination == held.destination &&
         qp.connection.state.load() >= QpState::rts &&
         qp.connection.parameters.type == held.parameters.type && qp.path() == held.path;
}

}  // namespace

void DelayLine::add(const fabric::NoticeLabel& label, ByteView bytes) {
  if (packets_.size() >= fabric::TapState::max_held) return;
  packets_.emplace(std::pair(label.when, label.ticket),
                   Packet{label.kind, label.stream, {bytes.begin(), bytes.end()}});
}

Instant DelayLine::release(Instant now) {
  fabric::TapState& state = fabric::tap_state_of(engine_.site().fabric);
  std::set<fabric::Stream> blocked;
  auto at = packets_.begin();
  while (at != packets_.end() && at->first.first <= now && !state.notices.crowded()) {
    const fabric::Stream stream = at->second.stream;
    if (!blocked.contains(stream) && release(at->second, now)) {
      Instant due = at->first.first;
      state.last_answer_of(stream).compare_exchange_strong(due, {});
      at = packets_.erase(at);
    } else {
      blocked.insert(stream);
      ++at;
    }
  }
  state.held.store(static_cast<std::uint32_t>(packets_.size()));
  const bool urgent = at != packets_.end() && packets_.size() <= few_packets;
  urgent_deadline_ = urgent ? at->first.first : never;
  return std::min(at == packets_.end() ? never : std::max(at->first.first, now),
                  blocked.empty() ? never : now + release_retry_delay);
}

bool DelayLine::release(const Packet& packet, Instant now) {
  const ByteView bytes = packet.bytes;
  if (packet.kind == NoticeKind::request) {
    return release(load<HeldRequest>(bytes.data()), bytes.subspan(sizeof(HeldRequest)));
  }
  if (packet.kind == NoticeKind::answer) {
    return release(load<HeldAnswer>(bytes.data()), bytes.subspan(sizeof(HeldAnswer)));
  }
  const auto crossing = load<link::UdpCrossing>(bytes.data());
  const ByteView rest = bytes.subspan(sizeof crossing);
  if (packet.kind == NoticeKind::arrival) {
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
  queues::LeasedExecutor executor(engine_);
  SendSide side(engine_, executor, adapter, qp);
  TapLink tap(side.sender, nullptr);
  return action(tap);
}

bool DelayLine::release(const HeldRequest& held, ByteView payload) {
  AdapterState& adapter = engine_.site().fabric.adapters()[held.sender.adapter];
  QpRecord& qp = adapter.qp(held.sender.identity);
  const auto send = [&](TapLink& tap) { return tap.release(held, payload); };
  if (is_still_sender(qp, held)) {
    // The answer may leave it something to do.
    if (is_acknowledged(held.parameters.type)) engine_.delegate(adapter, qp);
    return with_tap(adapter, qp, send);
  }
  if (is_acknowledged(held.parameters.type)) return true;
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
  if (qp.identity.load() != held.requester.identity || !adapter.port(held.back.route.to_port).up) {
    return true;
  }
  engine_.delegate(adapter, qp);
  return with_tap(adapter, qp, [&](TapLink& tap) {
    tap.release(held, payload);
    return true;
  });
}

}  // namespace softhca::engine
