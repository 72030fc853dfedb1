// The embedded API: RDMA adapters inside this process. Start with `Fabric::create`.
#pragma once

#include "softhca/domains.hpp"
#include "softhca/fabric.hpp"
#include "softhca/memory.hpp"
#include "softhca/queues.hpp"
#include "softhca/reason.hpp"
#include "softhca/work.hpp"

namespace softhca {

/// For callers who prefer exceptions: what `value()` does, for a result that has no value.
inline void check(const Result<>& result) {
  if (!result) throw tl::bad_expected_access<Reason>(result.error());
}

}  // namespace softhca
