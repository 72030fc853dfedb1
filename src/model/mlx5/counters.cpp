// A port's hw_counters, under the names that Linux gives them on mlx5.
#include "adapter/shared_fabric.hpp"
#include "model/mlx5/device.hpp"

namespace softhca::model::mlx5 {

std::vector<adapter::NamedCount> Device::hw_counters(
    const adapter::AdapterState& adapter, PortNumber port,
    const adapter::TrafficTotals& /*traffic*/) const {
  using enum adapter::Count;
  const auto sum = [&](auto... what) {
    return (adapter.ports[port - 1].counts[raw(what)].load() + ...);
  };
  return {
      {"out_of_buffer", sum(rq_rnr, rq_datagram_dropped)},
      {"out_of_sequence", sum(rq_out_of_sequence)},
      {"duplicate_request", sum(rq_duplicate)},
      {"rnr_nak_retry_err", sum(sq_rnr)},
      {"packet_seq_err", sum(sq_out_of_sequence)},
      {"local_ack_timeout_err", sum(sq_timeout)},
      {"req_cqe_error",
       sum(sq_local_length, sq_local_qp_operation, sq_local_protection, sq_flushed, sq_window_bind,
           sq_bad_response, sq_remote_invalid_request, sq_remote_access, sq_remote_operation,
           sq_retries_exceeded, sq_rnr_retries_exceeded)},
      {"req_cqe_flush_error", sum(sq_flushed)},
      {"req_remote_access_errors", sum(sq_remote_access)},
      {"req_remote_invalid_request", sum(sq_remote_invalid_request)},
      {"req_rnr_retries_exceeded", sum(sq_rnr_retries_exceeded)},
      {"req_transport_retries_exceeded", sum(sq_retries_exceeded)},
      {"resp_cqe_error", sum(rq_local_length, rq_local_protection, rq_flushed)},
      {"resp_cqe_flush_error", sum(rq_flushed)},
      {"resp_local_length_error", sum(rq_local_length)},
      {"resp_remote_access_errors", sum(rq_access)},
  };
}

}  // namespace softhca::model::mlx5
