// A responder's answers to another machine. Another kind of adapter may ask for a gigabyte in one
// read; that response goes in paced parts, and the requests behind it are asked for again.
#pragma once

#include "link/receiver.hpp"
#include "link/udp/outbox.hpp"

namespace softhca::link {

class Responses {
 public:
  static constexpr std::uint32_t packets_per_part = 256;
  static constexpr Duration pause = std::chrono::microseconds(250);

  Responses(Outbox& outbox, Receiver& receiver, const Route& route)
      : outbox_(outbox), receiver_(receiver), qp_(receiver.qp), route_(route) {}

  /// False if the request has to be dropped, since its answer would overtake a response.
  bool make_way_for(const Burst& request);
  /// True if a part remains, for which the QP has to be run.
  bool send(const Burst& request, const Answer& answer, Instant now);
  /// Sends the next part. Returns when the one after is due.
  Instant resume(Instant now);

 private:
  memory::Copied emit(const Answer& answer);

  Outbox& outbox_;
  Receiver& receiver_;
  QpRecord& qp_;
  const Route& route_;
};

}  // namespace softhca::link
