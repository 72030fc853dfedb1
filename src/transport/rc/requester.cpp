// Turning WQEs into bursts.
#include "transport/rc/requester.hpp"

#include <algorithm>

namespace softhca::transport::rc {

bool Requester::must_wait() const {
  if (wqe_.fenced && recovery_.fetches != 0) return true;
  if (traits(wqe_.opcode).fetches &&
      recovery_.fetches >=
          std::clamp<std::uint32_t>(parameters_.initiator_depth, 1, max_responder_depth)) {
    return true;
  }
  return std::int64_t{state_.unsent_psn - state_.oldest_psn} + psns_ > max_outstanding_packets;
}

[[gnu::flatten]] Result<> Requester::build(Burst& burst, std::uint32_t max_packets) {
  const std::uint32_t done = state_.next_packet;
  SOFTHCA_TRY(build_message(connection_, wqe_, state_.next_psn - done, reach_, extents_, burst));
  if (traits(wqe_.opcode).fetches) {
    burst.psn += done;
    burst.address = RemoteAddress{raw(burst.address) + std::uint64_t{done} * parameters_.mtu};
    burst.total_length -= done * parameters_.mtu;
  } else if (done != 0 || psns_ > max_packets) {
    burst = burst.slice(done, std::min(max_packets, psns_ - done));
    burst.wants_ack = true;
  }
  return {};
}

void Requester::sent(const Burst& burst) {
  if (!begun(state_.next) && traits(wqe_.opcode).fetches) ++recovery_.fetches;
  // A link may have shortened a read.
  advance(burst.opcode == Opcode::read ? packets_for(burst.total_length, burst.mtu)
                                       : burst.packets);
  if (!is_reliable(parameters_.type)) progress_to(state_.next_psn);
}

}  // namespace softhca::transport::rc
