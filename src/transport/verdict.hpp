// What each reason means at each end: completion statuses, NAKs and events.
#pragma once

#include "softhca/reason.hpp"
#include "transport/burst.hpp"

namespace softhca::transport {

/// The status of a send request that fails for `reason`.
Status requester_status(const Reason& reason);
Status requester_status(Answer::Kind nak);

/// What a reliable responder does about a request that it refuses for good.
struct ResponderVerdict {
  Answer::Kind nak;
  /// For the receive that the request consumes, if there is one.
  Status status;
  /// Otherwise.
  EventType event;
};

ResponderVerdict responder_verdict(const Reason& reason);

Duration acknowledgement_timeout(std::uint8_t code);
Duration rnr_delay(std::uint8_t code);

}  // namespace softhca::transport
