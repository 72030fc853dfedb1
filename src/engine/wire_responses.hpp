// A responder's answers to another machine. Another kind of adapter may ask for a gigabyte in one
// read; that response goes in paced parts, and the requests behind it are asked for again.
#pragma once

#include "engine/wire_outbox.hpp"

namespace softhca::engine {

/// For the holder of the QP's receiving lock.
class Responses {
 public:
  static constexpr std::uint32_t packets_per_part = 256;
  static constexpr Duration pause = std::chrono::microseconds(250);

  Responses(Outbox& outbox, AdapterState& adapter, QpRecord& qp, const adapter::Route& route)
      : outbox_(outbox), adapter_(adapter), qp_(qp), route_(route) {}

  /// False if the request has to be dropped, since its answer would overtake a response.
  bool make_way_for(const transport::Burst& request);
  /// True if a part remains, for which the QP has to be run.
  bool send(const transport::Burst& request, const transport::Answer& answer, Instant now);
  /// Sends the next part. Returns when the one after is due.
  Instant resume(transport::Responder& responder, Instant now);

 private:
  [[nodiscard]] adapter::Course course() const { return course_of(adapter_, qp_, route_); }

  Outbox& outbox_;
  AdapterState& adapter_;
  QpRecord& qp_;
  const adapter::Route& route_;
};

}  // namespace softhca::engine
