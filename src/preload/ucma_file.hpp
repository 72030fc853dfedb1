// The program's side of /dev/infiniband/rdma_cm.
#pragma once

#include "preload/descriptors.hpp"

namespace softhca::preload {

class Session;

/// Whether the command is GET_EVENT, whose writer must first take a token from the descriptor.
bool asks_for_cm_event(ByteView written);

/// Carries out a command and fills its response. With the session's mutex held.
Result<> write_ucma(Session& session, const OpenFile& file, ByteView written);

}  // namespace softhca::preload
