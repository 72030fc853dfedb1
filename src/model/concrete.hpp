// The models by their own types, for code that has a codec melt into it. The order is ModelId's.
#pragma once

#include <tuple>

#include "model/mlx4/model.hpp"
#include "model/mthca/model.hpp"
#include "model/qedr/model.hpp"
#include "model/rxe/model.hpp"

namespace softhca::model {

inline constexpr std::tuple<mlx4::Model, qedr::Model, mthca::Model, rxe::Model> concrete;

}  // namespace softhca::model
