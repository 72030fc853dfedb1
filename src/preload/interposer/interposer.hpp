// The one layer between a program and its provider's posts and polls. It puts its own functions
// into a context's tables, an ibv_qp_ex and an ibv_cq_ex, and nothing else does. Each calls these:
//
//   strict mode    strict/verbs.hpp    only in a strict fabric
//   `fail` faults  verb_faults.hpp     only if one was there when the context made a CQ
//   the provider
//   the engine     doorbells.hpp
//   explanations   refusals.hpp        only after a failure
#pragma once

#include "abi/uverbs/requests.hpp"
#include "preload/descriptors.hpp"

namespace softhca::preload {

class Session;

namespace interposer {

/// After a command has succeeded, with the session's mutex held. No hook is sure to see a context,
/// but the command that creates a CQ has the CQ's address, and no queue can be used without one.
void follow(Session& session, const OpenFile& file, const uverbs::Request& request);

/// Serves a command that is a doorbell. False if it is none, or is to be refused.
bool serve_doorbell(const OpenFile& file, const uverbs::Request& request);

/// While this thread is inside a call whose wrapper rings by itself: the device file, to which the
/// provider writes nothing but that doorbell.
[[gnu::tls_model("initial-exec")]] inline thread_local constinit int muted_file = -1;

}  // namespace interposer
}  // namespace softhca::preload
