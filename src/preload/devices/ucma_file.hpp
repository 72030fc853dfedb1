// The program's side of /dev/infiniband/rdma_cm.
#pragma once

#include "preload/descriptors.hpp"

namespace softhca::preload {

class Session;

/// Whether the bytes have the form of a command.
bool is_cm_command(ByteView written);

/// Whether the command is GET_EVENT, whose writer must first take a token from the descriptor.
bool asks_for_cm_event(ByteView written);

bool destroys_cm_id(ByteView written);

/// What destroying an id does if it has some: `refuse` fails with EBUSY.
enum class UnreadEvents : std::uint8_t { purge, refuse };

/// Carries out a command and fills its response. With the session's mutex held.
Result<> write_ucma(Session& session, const OpenFile& file, ByteView written, UnreadEvents unread);

}  // namespace softhca::preload
