// The sending half of an RC, XRC or UC QP: WQEs become bursts (requester.cpp), and answers and
// timeouts become completions and retries (completer.cpp). UC is RC without answers.
#pragma once

#include "transport/requester.hpp"

namespace softhca::transport::rc {

/// What a requester keeps in order to send again.
struct Recovery {
  /// Reads and atomics that have begun and lack their answer.
  std::uint8_t fetches;
  std::uint8_t retries, rnr_retries;
  /// The path on which `retries` were counted.
  std::uint8_t path;
  /// It went back once; more signs of the same loss cost nothing.
  bool recovering;
  std::uint8_t rnr_timer;
  /// The link's own lower bound on the acknowledgement timeout.
  std::uint8_t least_timeout;
  /// How often it has gone back since RESET, for whatever cause.
  std::uint32_t resends;
};

inline constexpr std::uint8_t retry_for_ever = 7;

// The steps for one WQE, which is no local operation.

inline std::uint32_t psns_of(const Parameters& parameters, const SendWqe& wqe) {
  return packets_for(wqe.sges.length, parameters.mtu);
}

/// The whole message of a checked WQE as one burst. It changes nothing.
inline Result<> build_message(const Connection& connection, const SendWqe& wqe, Psn psn,
                              memory::Reach& reach, Extents& extents, Burst& burst) {
  const OpcodeTraits& kind = traits(wqe.opcode);
  fill_headers(connection, wqe, psn, burst);
  if (!kind.sends) {
    burst.address = wqe.remote_address;
    burst.rkey = wqe.rkey;
  }
  if (burst.opcode == Opcode::flush) {
    burst.flush = wqe.flush;
  } else if (kind.fetches && burst.opcode != Opcode::read) {
    burst.atomic = wqe.atomic;
  }
  if (is_masked(burst.opcode)) {
    // No list of segments reaches the last extent.
    extents.back() = memory::extent_of(wqe.masks.data(), std::size_t{2} * burst.total_length);
    burst.payload = payload_of(extents.back());
  }
  if (kind.fetches) return {};
  burst.packets = psns_of(connection.parameters, wqe);
  burst.payload = {extents.data(), 0, burst.total_length};
  return gather(connection.parameters, wqe, reach, 0, burst.total_length, extents.data());
}

// For the data of a read or an atomic, from `offset` of the message on. Two checks, then the
// commit.

Result<> check_response(const Parameters& parameters, const SendWqe& wqe, const Answer& answer,
                        std::uint32_t offset);
inline Result<> check_scatter(const Parameters& parameters, const SendWqe& wqe,
                              std::uint32_t offset, std::uint32_t length, memory::Reach& reach,
                              Extents& extents) {
  return wqe.sges.resolve(reach, parameters.as_requester(), Access::local_write, offset, length,
                          extents.data());
}
/// Refuses with None if the responder has died half way.
Result<> place_response(const SendWqe& wqe, const Answer& answer, const Extents& extents);
inline std::uint32_t data_length(const SendWqe& wqe, const Answer& answer) {
  return answer.kind == Answer::Kind::atomic_data ? static_cast<std::uint32_t>(wqe.sges.length)
                                                  : answer.payload.length;
}

class Requester : public transport::Requester {
 public:
  Requester(Connection& connection, RequesterState& state, Recovery& recovery, SendQueue& queue,
            memory::Reach& reach)
      : transport::Requester(connection, state, queue, reach), recovery_(recovery) {}

  virtual ~Requester() = default;

  void sent(const Burst& burst) override;
  void receive(const Answer& answer) override;
  /// The link suspects a loss: sends again what is unacknowledged, which uses up no retry.
  void probe();

 protected:
  [[nodiscard]] bool must_wait() const override;
  Result<> build(Burst& burst, std::uint32_t max_packets) override;

 private:
  struct Position {
    std::uint32_t index;
    Psn psn;
  };

  [[nodiscard]] std::uint32_t count_psns() const override { return psns_of(parameters_, wqe_); }
  std::optional<Duration> timeout() override;
  void timed_out(Timer timer) override;

  Position locate(Psn psn);
  bool acknowledge_before(Psn psn);
  void progress_to(Psn psn);
  void receive_data(const Answer& answer);
  void receive_not_ready(const Answer& answer);
  void go_back();
  bool notice_migration();
  void retry();
  void retry_once();

  Recovery& recovery_;
};

}  // namespace softhca::transport::rc
