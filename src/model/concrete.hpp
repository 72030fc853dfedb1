// The models by their own types, for code that is compiled for each codec. The order is ModelId's.
#pragma once

#include <tuple>

#include "model/efa/device.hpp"
#include "model/mlx4/device.hpp"
#include "model/mlx5/device.hpp"
#include "model/mthca/device.hpp"
#include "model/qedr/device.hpp"
#include "model/rxe/device.hpp"

namespace softhca::model {

inline constexpr std::tuple<mlx4::Device, qedr::Device, mthca::Device, rxe::Device, mlx5::Device,
                            efa::Device>
    concrete;

}  // namespace softhca::model
