// Header prediction for the link to other machines: a lone RC send or write of one packet, as it
// leaves, as it arrives, and as its acknowledgement comes back. That is what a program waits for.
// Each leaves the QP as the transport would, or else leaves the work to the transport.
#pragma once

#include "engine/engine.hpp"
#include "wire/packet.hpp"

namespace softhca::engine::express {

/// With the sending lock. The transport has to run afterwards in any case, and start its timers.
void send_abroad(const Engine& engine, memory::Lease& lease, AdapterState& adapter, QpRecord& qp);

// The packet has passed the link's checks. False if it is left for the transport.

/// With the sending lock. Unless the requester is then idle, it has to be run.
bool take_acknowledgement(const Engine& engine, memory::Lease& lease, AdapterState& adapter,
                          QpRecord& qp, const wire::Packet& packet);
/// With the receiving lock. `lane` is the caller's own, and may have served any QP. The message is
/// still to be acknowledged.
bool take_message(const Engine& engine, memory::Lease& lease, AdapterState& adapter, QpRecord& qp,
                  Lane& lane, const wire::Packet& packet, ByteView payload);

}  // namespace softhca::engine::express
