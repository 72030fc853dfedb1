#include "engine/tap/work_faults.hpp"

#include "engine/tap/parcels.hpp"

namespace softhca::engine {
namespace {

using fabric::Occasion;
using fabric::Rule;
using fabric::Tap;

Occasion occasion_of(Tap tap, const AdapterState& adapter, const QpRecord& qp,
                     fabric::OpcodeClass opcode) {
  const transport::Parameters& parameters = qp.connection.parameters;
  return {.tap = tap,
          .place = place_of(adapter, qp.port()),
          .qp = raw(parameters.number),
          .type = fabric::class_of(parameters.type),
          .opcode = opcode};
}

template <class Visitor>
void strike(const Engine& engine, const Occasion& occasion, Visitor visit) {
  const adapter::SharedFabric& shared = engine.site().fabric;
  fabric::tap_state_of(shared).faults.strike(occasion, engine.surroundings().now(),
                                             shared.state().seed,
                                             [&](const Rule& rule, Chance) { visit(rule); });
}

Result<> refuse_if_struck(const Engine& engine, const Occasion& occasion) {
  Result<> outcome;
  strike(engine, occasion, [&](const Rule& rule) {
    if (outcome) outcome = refuse(rule.reason());
  });
  return outcome;
}

bool request_may_leave(const Engine& engine, AdapterState& adapter, QpRecord& qp,
                       transport::Requester& requester, const transport::Burst& burst) {
  const transport::RequesterState& state = qp.sending.state;
  if (!is_tapped(engine.site().fabric, Tap::requests) || state.next != state.unbegun ||
      is_special(qp.connection.parameters.type)) {
    return true;
  }
  adapter::TapNotes& notes = qp.sending.tapped;
  bool waits_for_owner = false;
  if (std::exchange(notes.requests_judged, state.next + 1) != state.next + 1) {
    notes.doom = 0;
    const Occasion occasion =
        occasion_of(Tap::requests, adapter, qp, fabric::class_of(burst.opcode));
    strike(engine, occasion, [&](const Rule& rule) {
      if (rule.spec.kind == fabric::FaultKind::status) {
        notes.doom = raw(rule.id.load());
        return;
      }
      const Strike parcel{rule.id.load(), name_of(adapter, qp), qp.port()};
      waits_for_owner |= post_parcel(engine, ParcelKind::strike, {}, bytes_in(parcel));
    });
  }
  if (waits_for_owner) {
    // The owner opens its parcels before it runs this timer.
    requester.postpone();
    return false;
  }
  const Rule* doom = fabric::tap_state_of(engine.site().fabric).faults.find(FaultId{notes.doom});
  if (doom != nullptr) requester.fail_unsent(doom->reason());
  return doom == nullptr;
}

}  // namespace

[[gnu::noinline]] bool may_leave(const Engine& engine, AdapterState& adapter, QpRecord& qp,
                                 transport::Requester& requester, const transport::Burst& burst) {
  const adapter::SharedFabric& shared = engine.site().fabric;
  if (is_tapped(shared, Tap::capture | Tap::packets) && fabric::tap_state_of(shared).crowded()) {
    requester.postpone();
    return false;
  }
  return request_may_leave(engine, adapter, qp, requester, burst);
}

[[gnu::noinline]] Result<> check_receive(const Engine& engine, AdapterState& adapter,
                                         const QpRecord& qp) {
  if (is_special(qp.connection.parameters.type)) {
    return {};
  }
  return refuse_if_struck(engine,
                          occasion_of(Tap::receives, adapter, qp, fabric::OpcodeClass::recv));
}

Result<> check_verb(const Engine& engine, fabric::Verb verb, const AdapterState* adapter,
                    std::optional<Qpn> qp) {
  if (!is_tapped(engine.site().fabric, Tap::verbs)) return {};
  Occasion occasion{.tap = Tap::verbs, .verb = verb};
  if (adapter != nullptr) occasion.place = place_of(*adapter, 0);
  if (qp) occasion.qp = raw(*qp);
  return refuse_if_struck(engine, occasion);
}

}  // namespace softhca::engine
