// The receiving half of a UD, special or raw packet QP. It keeps no state of its own.
#pragma once

#include "transport/responder.hpp"
#include "wire/headers.hpp"

namespace softhca::transport::ud {

/// `grh` is null if the packet had none.
Outcome receive(Connection& connection, ResponderRecords& records, ReceiveQueue& queue,
                memory::Reach& reach, const Burst& burst, const Origin& origin,
                const wire::Grh* grh);

}  // namespace softhca::transport::ud
