// From a Reason and the whole fabric to its cause, and what to change. The lines name each process,
// so that both ends of a connection can be given the same ones.
#pragma once

#include "diagnose/scene.hpp"

namespace softhca::daemon {

// key_causes.cpp

/// `bearer` is the QP at whose adapter the key was checked.
Lines key_cause(const Scene& scene, const Qp& bearer, const reasons::KeyRefused& refused);

// address_causes.cpp

std::string silent_host_cause(const Scene& scene, reasons::HostSilent silent);
/// Empty unless the reason is about the address. `target` is the QP that it is meant for, or 0.
Lines address_cause(const Scene& scene, adapter::Adapter& adapter, const Address& address,
                    const Reason& reason, Qpn target = {});

// transfer_causes.cpp

/// Why the QP's responder has refused a packet. `sender` is known if it is in this fabric.
Lines refusal_cause(const Scene& scene, const Qp& responder, const std::optional<Qp>& sender,
                    const Reason& reason, const RequestFacts& request);
/// Why a request has failed at the QP that it was posted to.
Lines failure_cause(const Scene& scene, const Qp& qp, const Reason& reason,
                    const RequestFacts& request);
/// Empty unless a fault is behind it.
Lines injected_cause(const Scene& scene, const Reason& reason);
/// Why a reliable QP gets no other answer than "receiver not ready".
Lines not_ready_cause(const Scene& scene, const Qp& qp);
Lines overrun_cause(adapter::Adapter& adapter, adapter::Cqn cq);
/// As in "is in ERR: its program called rdma_disconnect 3 ms earlier".
std::string condition_of(const Scene& scene, const Qp& qp);

// silence_causes.cpp

/// Why a reliable QP gets no answer.
Lines silence_cause(const Scene& scene, const Qp& qp);
/// What keeps the peer's answers from coming back, if anything.
Lines way_back_cause(const Scene& scene, const Qp& qp, const Qp& peer);
/// Why there is no QP of that number.
Lines absence_cause(const Scene& scene, Qpn number);
/// Whether the two ends were given different first PSNs.
bool psns_differ(const Qp& sender, const Qp& receiver);
/// Whether the QP was in use, and its program has then taken it out of use.
bool has_left(const Scene& scene, Qpn number);

}  // namespace softhca::daemon
