// The words for calls that fail.
#pragma once

#include "abi/control/explaining.hpp"
#include "abi/ucma/device.hpp"
#include "diagnose/journal.hpp"
#include "diagnose/scene.hpp"

namespace softhca::daemon {

/// A note, where the failure is the answer to a question that correct programs ask.
struct Verdict {
  Explanation explanation;
  Tone tone = Tone::explanation;
};

// failed_verbs.cpp

/// `written` is the uverbs command.
Verdict explain_verb(const Scene& scene, ProcessId caller, adapter::Adapter& adapter,
                     ByteView written, const Reason& reason);
/// The limit, and where a program can look it up.
Lines limit_cause(const reasons::AboveLimit& above);
/// No call reports the largest inline size, so programs make QPs until one fails.
bool searches_inline_limit(const Scene& scene, ProcessId caller, const adapter::Limits& limits,
                           const QpCapacity& asked);

// refused_calls.cpp

Verdict explain_refusal(const Scene& scene, ProcessId caller, adapter::Adapter& adapter,
                        const control::RefusedCall& call);

// cm_failures.cpp

Verdict explain_cm_call(const Scene& scene, const ucma::Device& cm, ProcessId caller,
                        ByteView written, const Reason& reason);
Verdict explain_cm_event(const Scene& scene, const ucma::Device& cm,
                         const rdma_ucm_event_resp& event);
/// What each of the process's ids is waiting for.
Lines cm_conditions(const Scene& scene, const ucma::Device& cm, ProcessId process);

}  // namespace softhca::daemon
