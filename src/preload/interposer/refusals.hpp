// Explaining calls that libibverbs or the provider refuses by itself, and error completions. The
// daemon sees neither, so they are caught where they return to the program.
#pragma once

#include "abi/control/explaining.hpp"
#include "preload/interposer/context.hpp"

namespace softhca::preload::interposer {

void explain(const control::RefusedCall& call);
QpCapacity capacity_of(const ibv_qp_cap& cap);

/// Not every refusal sets `bad`.
template <class Request>
[[gnu::cold, gnu::noinline]] const Request* first_refused(const Request* list,
                                                          Request* const* bad) {
  for (const Request* at = list; at != nullptr && bad != nullptr; at = at->next) {
    if (at == *bad) return at;
  }
  return list;
}

// Each returns its `result`. `refused` may be null.
[[gnu::cold]] int explain_post(int result, const Context& context, ibv_qp* qp,
                               const ibv_send_wr* refused);
[[gnu::cold]] int explain_post(int result, const Context& context, ibv_qp* qp,
                               const ibv_recv_wr* refused);
[[gnu::cold]] int explain_post(int result, const Context& context, ibv_srq* srq,
                               const ibv_recv_wr* refused);
[[gnu::cold]] int explain_wr_complete(int result, const Context& context, ibv_qp_ex* qp);
[[gnu::cold]] int explain_completions(int result, const Context& context,
                                      const ibv_wc* completions);

}  // namespace softhca::preload::interposer
