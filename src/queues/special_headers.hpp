// What the adapter makes of the headers that a driver has built for a special QP.
#pragma once

#include "adapter/records.hpp"

namespace softhca::queues {

/// Fills in a request that a codec has fetched, if it carries headers; or marks it malformed.
void interpret_headers(const adapter::PortRecord& port, PortNumber number, transport::SendWqe& wqe);

}  // namespace softhca::queues
