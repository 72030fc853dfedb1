// How many virtual functions an adapter has, as `softhca vfs` and `sriov_numvfs` ask for it,
// and which P_Keys each of them sees.
#pragma once

#include "abi/control/functions.hpp"
#include "base/complaint.hpp"
#include "daemon/stand_in_sockets.hpp"
#include "engine/core.hpp"

namespace softhca::daemon {

/// The adapter with this name, if it can be given so many.
Outcome<adapter::Adapter*> check_function_count(engine::Core& core, std::string_view name,
                                                std::uint32_t count);

Outcome<> map_pkey(engine::Core& core, std::string_view name, const control::PkeyMapping& mapping);

/// For one opening of `sriov_numvfs`. `set` gets each number that is written.
StandInSockets::Answerer function_count_writer(std::function<Result<>(std::uint32_t)> set);

}  // namespace softhca::daemon
