#include "transport/verdict.hpp"

namespace softhca::transport {
namespace {

/// What goes with a receive that ends so.
Answer::Kind nak_for(Status status) {
  if (status == Status::local_access_error) return Answer::Kind::access_error;
  return status == Status::local_length_error || status == Status::remote_invalid_request
             ? Answer::Kind::invalid_request
             : Answer::Kind::operation_error;
}

}  // namespace

Status requester_status(const Reason& reason) {
  using namespace reasons;
  if (const auto refused = reason.as<RefusedByPeer>()) return refused->status;
  if (const auto injected = reason.as<Injected>()) return injected->status;
  if (reason.is<KeyRefused>() || reason.is<MemoryUnreachable>()) {
    return Status::local_protection_error;
  }
  if (const auto above = reason.as<AboveLimit>();
      above && above->what == Quantity::responder_depth) {
    return Status::remote_invalid_request;
  }
  if (reason.is<BadMessageLength>()) return Status::local_length_error;
  if (reason.is<WindowRefused>()) return Status::window_bind_error;
  if (reason.is<BadResponse>() || reason.is<MtuMismatch>()) return Status::bad_response;
  if (reason.is<NoResponse>()) return Status::response_timeout;
  if (reason.is<RetriesExceeded>()) return Status::retries_exceeded;
  if (reason.is<RnrRetriesExceeded>()) return Status::rnr_retries_exceeded;
  return Status::local_qp_operation_error;
}

Status requester_status(Answer::Kind nak) {
  if (nak == Answer::Kind::invalid_request) return Status::remote_invalid_request;
  return nak == Answer::Kind::access_error ? Status::remote_access_error
                                           : Status::remote_operation_error;
}

ResponderVerdict responder_verdict(const Reason& reason) {
  using namespace reasons;
  if (const auto injected = reason.as<Injected>()) {
    return {nak_for(injected->status), injected->status, EventType::qp_fatal};
  }
  std::optional<KeyUse> use;
  if (const auto refused = reason.as<KeyRefused>()) use = refused->use;
  if (const auto unreachable = reason.as<MemoryUnreachable>()) use = unreachable->use;

  if (use == KeyUse::receive) {
    return {Answer::Kind::operation_error, Status::local_protection_error, EventType::qp_fatal};
  }
  if (use == KeyUse::remote || reason.is<WindowRefused>() || reason.is<DcKeyMismatch>()) {
    return {Answer::Kind::access_error, Status::local_access_error, EventType::qp_access_error};
  }
  if (reason.is<ReceiveTooSmall>()) {
    return {Answer::Kind::invalid_request, Status::local_length_error,
            EventType::qp_invalid_request};
  }
  // The requester hears the same of both kinds, but the responder's events tell them apart.
  const bool violation = reason.is<MisalignedAtomic>() || reason.is<LengthMismatch>();
  return {Answer::Kind::invalid_request, Status::remote_invalid_request,
          violation ? EventType::qp_access_error : EventType::qp_invalid_request};
}

Duration acknowledgement_timeout(std::uint8_t code) { return Duration(4096LL << (code % 32)); }

Duration rnr_delay(std::uint8_t code) {
  // In 10 µs: 1, 2, 3, 4, 6, 8, 12, 16 and so on; code 0 is the longest.
  const unsigned step = code % 32 == 0 ? 32 : code % 32;
  const std::int64_t units = step == 1 ? 1 : (2LL + step % 2) << (step / 2 - 1);
  return units * std::chrono::microseconds(10);
}

}  // namespace softhca::transport
