// Hearing doorbells: a context's post and notify calls run the provider's code, and then the
// engine.
#pragma once

#include "abi/control/protocol.hpp"
#include "engine/engine.hpp"

namespace softhca::preload::doorbells {

// With the session's mutex held.

/// `cq_handle` is the user handle of a CQ that `file` is creating; its context is the one to wrap.
void connect(std::uint64_t cq_handle, control::FileId file, engine::Engine& engine,
             adapter::AdapterState& adapter);
void disconnect(control::FileId file);
/// The contexts of a fork's parent go on working on the child's copies, and reach nothing.
void disconnect_all();

}  // namespace softhca::preload::doorbells
