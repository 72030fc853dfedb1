// What an executor needs beyond its stack, which may have only 16 KiB.
#pragma once

#include "engine/fast_path.hpp"
#include "engine/send_side.hpp"

namespace softhca::engine {

struct Workspace {
  std::optional<SendSide> side;
  Batch batch;
};

}  // namespace softhca::engine
