// The receiving half of DC. A target is an RC responder for each initiator that has its key. What
// it would have to remember of each connection lies with the initiator, which has only one.
#pragma once

#include "transport/rc/responder.hpp"

namespace softhca::transport::dc {

/// What comes before RC's checks.
struct Gate {
  std::uint64_t key;
  std::uint64_t presented_key;
  /// A target holds one receive at a time, and another initiator's send is still filling it.
  bool taken;
};

/// False if the burst may not go on to the RC responder that has `sequence`. `answer` is then its
/// NAK.
bool lets_in(const Gate& gate, rc::Sequence& sequence, ResponderRecords& records,
             const Burst& burst, Answer& answer);

}  // namespace softhca::transport::dc
