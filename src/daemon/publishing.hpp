// Showing the fabric to people and programs: the sysfs tree and the status report.
#pragma once

#include <span>
#include <string>

#include "abi/sysfs/tree.hpp"
#include "daemon/management.hpp"
#include "daemon/process.hpp"
#include "engine/core.hpp"

namespace softhca::daemon {

class Cluster;
class Debugger;

/// One for each host.
using Trees = std::span<sysfs::Tree>;

/// As in "2.42.5000".
std::string firmware_text(const adapter::Identity& identity);

Result<> publish_devices(Trees trees, engine::Core& core);
/// Only the devices whose ports have changed since, and no counters.
Result<> publish_changed_ports(Trees trees, engine::Core& core);
/// After the devices.
Result<> publish_mad_devices(Trees trees, engine::Core& core);
Result<> publish_counters(Trees trees, engine::Core& core);

/// JSON. `cluster` is null in a fabric without hosts.
std::string status_report(engine::Core& core, Management& agents, const Debugger& debugger,
                          std::span<const Process* const> processes, const Cluster* cluster);

}  // namespace softhca::daemon
