// Calls that libibverbs or the provider refuses by itself, and error completions. The daemon sees
// neither, so they are caught where they return to the program.
#pragma once

#include <infiniband/verbs.h>

#include "adapter/shared_fabric.hpp"

namespace softhca::preload::refusals {

// Each returns its `result`. `refused` may be null.
int of_post(int result, const adapter::AdapterState& adapter, ibv_qp* qp,
            const ibv_send_wr* refused);
int of_post(int result, const adapter::AdapterState& adapter, ibv_qp* qp,
            const ibv_recv_wr* refused);
int of_post(int result, const adapter::AdapterState& adapter, ibv_srq* srq,
            const ibv_recv_wr* refused);
int of_poll(int result, adapter::AdapterState& adapter, const ibv_wc* completions);

/// Hears the creations that verbs.h makes through the context, and not through a symbol.
void wrap_extended_calls(ibv_context* context);

}  // namespace softhca::preload::refusals
