// What a program does once the fabric's owner has died. No timer will run any more, so it puts the
// QPs into the error state and flushes them, as a driver does when its adapter fails.
#pragma once

#include "engine/engine.hpp"

namespace softhca::engine {

/// The first process of every fabric.
inline constexpr ProcessId fabric_owner{ProcessTable::capacity};

/// Whether an owner that has tied its life to its thread has ended. It takes no system call.
inline bool owner_has_died(const ProcessTable& processes) {
  return processes.may_have_ended(fabric_owner);
}

/// Once. It also flushes the QPs of the peers that it can reach, which may never look.
void fail_orphaned_qps(Engine& engine);
/// From then on: flushes those of this process's QPs that have been left to the owner.
void flush_delegated_qps(Engine& engine);

}  // namespace softhca::engine
