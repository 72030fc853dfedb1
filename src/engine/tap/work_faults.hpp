// Faults that strike a request, a receive or a call, whichever link serves it.
#pragma once

#include "engine/engine.hpp"
#include "fabric/faults/table.hpp"

namespace softhca::engine {

/// False if a fault has failed the requester's burst in hand, or if the fabric's owner has to act
/// or to catch up first. The caller holds the sending lock.
bool may_leave(const Engine& engine, AdapterState& adapter, QpRecord& qp,
               transport::Requester& requester, const transport::Burst& burst);

/// Refuses if a fault fails the receive that is about to complete.
Result<> check_receive(const Engine& engine, AdapterState& adapter, const QpRecord& qp);

/// Refuses if a fault fails this call.
Result<> check_verb(const Engine& engine, fabric::Verb verb, const AdapterState* adapter,
                    std::optional<Qpn> qp = {});

}  // namespace softhca::engine
