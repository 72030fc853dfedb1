#include "queues/faults.hpp"

#include "fabric/tap_state.hpp"

namespace softhca::queues {

fabric::Occasion occasion_of(fabric::Tap tap, const AdapterState& adapter, const QpRecord& qp,
                             fabric::OpcodeClass opcode, std::uint32_t index) {
  using Sequence = fabric::Position::Sequence;
  const transport::Parameters& parameters = qp.connection.parameters;
  return {.tap = tap,
          .place = place_of(adapter, qp.port()),
          .qp = raw(parameters.number),
          .type = fabric::class_of(parameters.type),
          .opcode = opcode,
          .process = qp.owner,
          .position = fabric::Position{
              adapter.index, raw(parameters.number),
              tap == fabric::Tap::receives ? Sequence::receive : Sequence::request, index}};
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
  fabric::Flows::Qp* flow =
      fabric::tap_state_of(environment.fabric())
          .faults.flows.find(adapter.index, raw(qp.connection.parameters.number));
  fabric::Occasion occasion = occasion_of(Tap::receives, adapter, qp, fabric::OpcodeClass::recv,
                                          flow != nullptr ? flow->receives++ : 0);
  if (flow == nullptr) occasion.position.reset();
  return refuse_if_struck(environment, occasion);
}

}  // namespace softhca::queues
