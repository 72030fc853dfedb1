// Capture and faults as the user asks for them: at the start, and with `softhca fault`.
#pragma once

#include "abi/control/protocol.hpp"
#include "config/description.hpp"
#include "engine/core.hpp"

namespace softhca::daemon {

Result<> start_taps(engine::Core& core, const config::Description& description);

control::Message serve_fault_request(engine::Core& core, ByteView body);

}  // namespace softhca::daemon
