// Why an SRD request fails or stalls. Each has a peer of its own, which the request names.
#pragma once

#include "diagnose/scene.hpp"

namespace softhca::daemon {

/// The QP that the request is for, if its address leads to one.
std::optional<Qp> target_of(const Scene& scene, const Qp& qp, const RequestFacts& request);

/// `reason` is the requester's own, or the one for which the target has refused the request.
Lines srd_cause(const Scene& scene, const Qp& qp, const Reason& reason,
                const RequestFacts& request);

}  // namespace softhca::daemon
