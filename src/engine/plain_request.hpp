// Plain requests in the shapes that a model's own short decoder leaves alone.
#pragma once

#include "adapter/model.hpp"

namespace softhca::engine {

/// Decodes the whole request, and gives it in brief if it can.
adapter::Model::Fetched fetch_and_condense(const adapter::Model& model,
                                           const adapter::RingView& ring, std::uint32_t index,
                                           transport::PlainRequest& plain,
                                           transport::InlineRoom& room);

}  // namespace softhca::engine
