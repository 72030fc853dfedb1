// Injected faults that strike a WQE or a call, whichever link serves it.
#pragma once

#include "fabric/faults/table.hpp"
#include "queues/environment.hpp"

namespace softhca::queues {

inline fabric::Place place_of(const AdapterState& adapter, PortNumber port) {
  return {adapter.index, port};
}

/// Of the request or the receive with that index.
fabric::Occasion occasion_of(fabric::Tap tap, const AdapterState& adapter, const QpRecord& qp,
                             fabric::OpcodeClass opcode, std::uint32_t index);
Result<> refuse_if_struck(const Environment& environment, const fabric::Occasion& occasion);

/// Refuses if a fault fails the receive that is about to complete.
Result<> check_receive(const Environment& environment, AdapterState& adapter, const QpRecord& qp);

}  // namespace softhca::queues
