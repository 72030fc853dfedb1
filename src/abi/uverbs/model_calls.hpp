// Executing a model's own method, with the descriptors that it takes and gives.
#pragma once

#include "abi/uverbs/handlers.hpp"

namespace softhca::uverbs {

Result<Response> call_model(const Call& call, const CallModel& request);

}  // namespace softhca::uverbs
