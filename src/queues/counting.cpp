#include "queues/counting.hpp"

#include "transport/verdict.hpp"

namespace softhca::queues {

using adapter::Count;

[[gnu::cold, gnu::noinline]] void count_send_error(adapter::PortRecord& port, Status status) {
  switch (status) {
    case Status::local_length_error: return port.count(Count::sq_local_length);
    case Status::local_qp_operation_error: return port.count(Count::sq_local_qp_operation);
    case Status::local_protection_error: return port.count(Count::sq_local_protection);
    case Status::flushed: return port.count(Count::sq_flushed);
    case Status::window_bind_error: return port.count(Count::sq_window_bind);
    case Status::bad_response: return port.count(Count::sq_bad_response);
    case Status::no_remote_qp:
    case Status::remote_invalid_request: return port.count(Count::sq_remote_invalid_request);
    case Status::remote_access_error: return port.count(Count::sq_remote_access);
    case Status::remote_operation_error: return port.count(Count::sq_remote_operation);
    case Status::response_timeout:
    case Status::retries_exceeded: return port.count(Count::sq_retries_exceeded);
    case Status::rnr_retries_exceeded: return port.count(Count::sq_rnr_retries_exceeded);
    case Status::success:
    case Status::local_access_error: return;
  }
}

[[gnu::cold, gnu::noinline]] void count_refusal(adapter::PortRecord& port, QpType type,
                                                const Reason& reason, transport::Answer::Kind nak) {
  using namespace reasons;
  if (reason.is<PkeyMismatch>()) return port.count(Count::bad_pkey);
  if (reason.is<QkeyMismatch>()) return port.count(Count::bad_qkey);
  if (reason.is<PeerNotReady>() || reason.is<ServiceMismatch>() || reason.is<PeerOnOtherPort>() ||
      reason.is<WrongSender>()) {
    return;
  }
  if (reason.is<NoReceive>()) {
    return port.count(is_acknowledged(type) ? Count::rq_rnr : Count::rq_datagram_dropped);
  }
  if (reason.is<OutOfSequence>()) {
    // A gap counts once, however many packets follow it.
    if (nak != transport::Answer::Kind::none || !is_reliable(type))
      port.count(Count::rq_out_of_sequence);
    return;
  }
  switch (transport::responder_verdict(reason).status) {
    case Status::local_length_error: return port.count(Count::rq_local_length);
    case Status::local_protection_error: return port.count(Count::rq_local_protection);
    case Status::local_access_error: return port.count(Count::rq_access);
    default: return port.count(Count::rq_invalid_request);
  }
}

}  // namespace softhca::queues
