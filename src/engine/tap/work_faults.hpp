// Faults that strike a request or a call, whichever link serves it.
#pragma once

#include "engine/engine.hpp"
#include "fabric/faults/table.hpp"
#include "link/link.hpp"

namespace softhca::engine {

/// False if a fault has failed the requester's burst in hand, or if the fabric's owner has to act
/// or to catch up first.
bool may_leave(const link::Sender& sender, const transport::Burst& burst);

/// Refuses if a fault fails this call.
Result<> check_verb(const Engine& engine, fabric::Verb verb, const AdapterState* adapter,
                    std::optional<Qpn> qp = {}, std::uint16_t command = 0);

}  // namespace softhca::engine
