// The program's side of a uverbs command: its memory, its descriptors and its response.
#pragma once

#include "abi/uverbs/requests.hpp"
#include "preload/descriptors.hpp"
#include "preload/session.hpp"

namespace softhca::preload {

// With the session's mutex held.

Result<> write_uverbs(Session& session, int fd, const OpenFile& file,
                      const uverbs::Command& command);
/// Once the daemon has closed the file.
void release_uverbs(Session& session, control::FileId file);

}  // namespace softhca::preload
