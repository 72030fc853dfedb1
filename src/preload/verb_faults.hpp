// Failing the calls that a `fail` fault names, before they have changed anything.
#pragma once

#include "abi/uverbs/requests.hpp"
#include "preload/descriptors.hpp"
#include "preload/session.hpp"

namespace softhca::preload::verb_faults {

Result<> check(Session& session, const OpenFile& file, const uverbs::Request& request);
/// `command` is one of RDMA_USER_CM_CMD_*.
Result<> check_cm(Session& session, std::uint32_t command);

/// Posts and polls never come here, and must not pay for a look. So a context gets wrappers for
/// them only if such a fault is there when it creates a CQ. The caller holds the session's mutex.
void wrap_data_path(Session& session, const OpenFile& file, std::uint64_t cq_handle);

}  // namespace softhca::preload::verb_faults
