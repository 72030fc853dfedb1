// What an adapter does to a QP that is about to be destroyed.
#pragma once

#include "adapter/qp_core.hpp"
#include "engine/core.hpp"

namespace softhca::engine {

/// If the model's driver does so. It may be repeated.
void pass_through_error(Core& core, adapter::Adapter& adapter, adapter::QpCore& qp);

}  // namespace softhca::engine
