// Showing the fabric to people and programs: the sysfs tree and the status report.
#pragma once

#include <span>
#include <string>

#include "abi/sysfs/tree.hpp"
#include "daemon/management.hpp"
#include "daemon/process.hpp"
#include "engine/core.hpp"

namespace softhca::daemon {

class Debugger;

Result<> publish_devices(sysfs::Tree& tree, engine::Core& core);
/// Only the devices whose ports have changed since, and no counters.
Result<> publish_changed_ports(sysfs::Tree& tree, engine::Core& core);
/// After the devices.
Result<> publish_mad_devices(sysfs::Tree& tree, engine::Core& core);
Result<> publish_counters(sysfs::Tree& tree, engine::Core& core);

/// JSON.
std::string status_report(engine::Core& core, Management& agents, const Debugger& debugger,
                          std::span<const Process* const> processes);

}  // namespace softhca::daemon
