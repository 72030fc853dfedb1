// The engine's part in strict mode: what has to look at a peer, or at a CQ under its lock.
// The checks themselves are in preload/strict.
#pragma once

#include "engine/engine.hpp"

namespace softhca::engine {

class Core;

struct Peer {
  AdapterState& adapter;
  QpRecord& qp;
};

/// The QP of this fabric that is connected to `qp`, and `qp` to it.
std::optional<Peer> peer_of(const Engine& engine, AdapterState& adapter, const QpRecord& qp);

/// How many receives the QP could take now. Empty if that cannot be told.
std::optional<std::uint32_t> receives_ready(const Engine& engine, AdapterState& adapter,
                                            QpRecord& qp);

/// If nothing but RDMA writes wait in a QP that is held back, and all will succeed: places the last
/// one's bytes now, and not again in its turn. False if it has not.
bool write_ahead(const Engine& engine, AdapterState& adapter, QpRecord& qp, const Peer& peer);

/// Has the next arming pass over the entries that are there already, as the specification allows.
/// False if there are none.
bool silence(const Engine& engine, AdapterState& adapter, adapter::CqRecord& cq);
/// Lets those entries cause their event after all. True if they have.
bool end_silence(const Engine& engine, AdapterState& adapter, adapter::CqRecord& cq);

/// How long a program sleeps on such entries before it is woken, so that it reports and goes on.
inline constexpr Duration longest_silence = std::chrono::milliseconds(200);

/// Makes a fabric strict, before it has any program.
void start_strict_mode(Core& core, Checks checks);

}  // namespace softhca::engine
