// Strict mode, as commands and hooks see it; verbs.hpp has its posts and polls.
// docs/reference/strict.md says what it checks.
#pragma once

#include <atomic>
#include <functional>

#include "abi/uverbs/requests.hpp"
#include "preload/descriptors.hpp"

struct ibv_cq;

namespace softhca::preload::strict {

/// Set when the process joins a strict fabric. It outlasts a fork.
inline constinit std::atomic<bool> is_on{false};

// Only if it is on, and without the session's mutex.

/// Checks a uverbs command, has `execute` carry it out, and takes note of its result.
Result<> oversee_command(int fd, const OpenFile& file, const uverbs::Command& command,
                         const std::function<Result<>()>& execute);
/// A file is about to be closed.
void forget(control::FileId file);
/// The program has asked for this many entries, which the provider may have rounded up.
void note_cq_size(const ibv_cq& cq, int entries);
/// The poller has found a direct post that has yet to start.
void found_direct_posts(adapter::AdapterState& adapter, adapter::QpRecord& qp);
/// The poller has made its round, which counts as a poll.
void polled_directly();
/// The program is about to destroy this ibv_ah.
void destroying_address(const void* handle);
/// The pages that lay at these addresses no longer do.
void discarded(memory::AddressRange range);

}  // namespace softhca::preload::strict
