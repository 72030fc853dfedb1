// The sizes of queues. Provider and driver each work them out, and must agree.
#pragma once

#include "adapter/device.hpp"

namespace softhca::model::mthca {

// The layouts have no records yet, and their entries are offsets in the queue's buffer.
Result<adapter::CqLayout> size_cq(const adapter::Limits& limits, std::uint32_t entries);
Result<adapter::SrqLayout> size_srq(const adapter::Limits& limits, std::uint32_t requests,
                                    std::uint32_t segments);
Result<adapter::QpLayout> size_qp(const adapter::Limits& limits, const adapter::QpShape& shape);

}  // namespace softhca::model::mthca
