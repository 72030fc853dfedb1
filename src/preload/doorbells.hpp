// Hearing doorbells: a context's post and notify calls run the provider's code, and then the
// engine.
#pragma once

#include "abi/control/protocol.hpp"
#include "engine/engine.hpp"

struct ibv_context;

namespace softhca::preload::doorbells {

/// Null unless the context has made a CQ in this process.
adapter::AdapterState* adapter_of(const ibv_context* context);

/// Serves a `write` that is a doorbell, without a lock or a system call. False if it is none.
bool hear_command(int fd, const void* bytes, std::size_t size);
/// The same through a copy of the context's descriptor.
bool hear_command(control::FileId file, const void* bytes, std::size_t size);

// With the session's mutex held.

/// `cq_handle` is the user handle of a CQ that `file` is creating; its context is the one to wrap.
void connect(std::uint64_t cq_handle, control::FileId file, engine::Engine& engine,
             adapter::AdapterState& adapter);
void disconnect(control::FileId file);
/// The contexts of a fork's parent go on working on the child's copies, and reach nothing.
void disconnect_all();

/// While this thread is inside a post whose wrapper rings by itself: the device file, to which the
/// provider writes nothing but that doorbell.
[[gnu::tls_model("initial-exec")]] inline thread_local constinit int muted_file = -1;

}  // namespace softhca::preload::doorbells
