#include "queues/faults.hpp"

#include "fabric/tap_state.hpp"

namespace softhca::queues {

fabric::Occasion occasion_of(fabric::Tap tap, const AdapterState& adapter, const QpRecord& qp,
                             fabric::OpcodeClass opcode) {
  const transport::Parameters& parameters = qp.connection.parameters;
  return {.tap = tap,
          .place = place_of(adapter, qp.port()),
          .qp = raw(parameters.number),
          .type = fabric::class_of(parameters.type),
          .opcode = opcode};
}

[[gnu::noinline]] Result<> refuse_if_struck(const Environment& environment,
                                            const fabric::Occasion& occasion) {
  const adapter::SharedFabric& shared = environment.fabric();
  Result<> outcome;
  fabric::tap_state_of(shared).faults.strike(occasion, environment.surroundings().now(),
                                             shared.state().seed,
                                             [&](const fabric::Rule& rule, Chance) {
                                               if (outcome) outcome = refuse(rule.reason());
                                             });
  return outcome;
}

Result<> check_receive(const Environment& environment, AdapterState& adapter, const QpRecord& qp) {
  using fabric::Tap;
  if (!is_tapped(environment.fabric(), Tap::receives) ||
      is_special(qp.connection.parameters.type)) {
    return {};
  }
  return refuse_if_struck(environment,
                          occasion_of(Tap::receives, adapter, qp, fabric::OpcodeClass::recv));
}

}  // namespace softhca::queues
