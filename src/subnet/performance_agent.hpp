// The performance management agent of every adapter and switch: it reads and clears counters.
#pragma once

#include "engine/core.hpp"
#include "wire/mad.hpp"

namespace softhca::subnet {

/// Turns a Get or a Set that has come in by the port `entry` into its response.
void answer_performance_request(engine::Core& core, adapter::PortAddress entry, wire::Mad& mad);

}  // namespace softhca::subnet
