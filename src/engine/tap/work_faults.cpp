#include "engine/tap/work_faults.hpp"

#include "link/tap/notices.hpp"
#include "queues/faults.hpp"

namespace softhca::engine {

using fabric::Tap;

bool may_leave(const link::Sender& sender, const transport::Burst& burst) {
  const adapter::SharedFabric& shared = sender.environment.fabric();
  fabric::TapState& taps = fabric::tap_state_of(shared);
  QpRecord& qp = sender.qp;
  if (is_tapped(shared, Tap::capture | Tap::packets) && taps.crowded()) {
    sender.requester.postpone();
    return false;
  }
  const std::optional<std::uint32_t> position = sender.requester.unsent_position();
  if (!is_tapped(shared, Tap::requests) || !position || is_special(qp.connection.parameters.type)) {
    return true;
  }
  adapter::TapNotes& notes = qp.sending.tapped;
  bool waits_for_owner = false;
  const auto strike = [&](const fabric::Rule& rule, Chance /*chance*/) {
    if (rule.spec.kind == fabric::FaultKind::status) {
      notes.failing_fault = raw(rule.id.load());
      return;
    }
    const link::Strike notice{rule.id.load(), name_of(sender.adapter, qp), qp.port()};
    waits_for_owner |=
        link::post_notice(sender.environment, {link::NoticeKind::strike}, bytes_in(notice));
  };
  if (std::exchange(notes.requests_judged, *position + 1) != *position + 1) {
    notes.failing_fault = 0;
    taps.faults.strike(queues::occasion_of(Tap::requests, sender.adapter, qp,
                                           fabric::class_of(burst.opcode), *position),
                       sender.environment.surroundings().now(), shared.state().seed, strike);
  }
  if (waits_for_owner) {
    // The owner reads its notices before it runs this timer.
    sender.requester.postpone();
    return false;
  }
  const fabric::Rule* failing = taps.faults.find(FaultId{notes.failing_fault});
  if (failing != nullptr) sender.requester.fail_unsent(failing->reason());
  return failing == nullptr;
}

Result<> check_verb(const Engine& engine, fabric::Verb verb, const AdapterState* adapter,
                    std::optional<Qpn> qp, std::uint16_t command) {
  if (!is_tapped(engine.fabric(), Tap::verbs)) return {};
  fabric::Occasion occasion{.tap = Tap::verbs, .verb = verb, .command = command};
  if (adapter != nullptr) occasion.place = queues::place_of(*adapter, 0);
  // These calls are a host's, and no device's.
  if (name_of(verb).starts_with("rdma_")) occasion.place.host_adapters = 1;
  if (qp) occasion.qp = raw(*qp);
  occasion.process = engine.site().locker.self;
  return queues::refuse_if_struck(engine, occasion);
}

}  // namespace softhca::engine
