// `softhca port`: pulling and plugging the cable at a port of an adapter or of a switch.
#pragma once

#include "base/complaint.hpp"
#include "engine/core.hpp"

namespace softhca::daemon {

Outcome<> switch_port(engine::Core& core, std::string_view node_name, std::uint32_t number,
                      bool up);

}  // namespace softhca::daemon
