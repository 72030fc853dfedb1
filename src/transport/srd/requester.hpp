// The sending half of an SRD QP: reliable datagrams, in no order. Each request is sent, repeated
// and completed by itself, so one that waits holds up no other, and one that fails spares the QP.
// requester.cpp turns WQEs into bursts, and completer.cpp answers and timeouts into completions.
#pragma once

#include "base/chance.hpp"
#include "transport/rc/requester.hpp"
#include "transport/srd/flight.hpp"

namespace softhca::transport::srd {

// The steps for one WQE. They change nothing.

/// A send is one packet. A read or a write is cut into packets of this size, each complete in
/// itself.
inline std::uint32_t piece_size(const Parameters& parameters) {
  return std::bit_floor(parameters.mtu);
}

inline std::uint32_t packets_of(const Parameters& parameters, const SendWqe& wqe) {
  return traits(wqe.opcode).sends ? 1 : packets_for(wqe.sges.length, piece_size(parameters));
}

/// `count` packets of a checked WQE, from `first` on. `psn` is that of its first packet. For a
/// read, `extents` is where the whole response goes. All of the local buffers are checked, so that
/// a request's status does not depend on how it is cut.
inline Result<> build_burst(const Connection& connection, const SendWqe& wqe, Psn psn,
                            std::uint32_t first, std::uint32_t count, memory::Reach& reach,
                            Extents& extents, Burst& burst) {
  const Parameters& parameters = connection.parameters;
  fill_headers(connection, wqe, psn + first, burst);
  burst.qkey = qkey_for(parameters, wqe.target.datagram);
  burst.offset = 0;
  const std::uint32_t length = burst.total_length;
  if (!traits(wqe.opcode).sends) {
    burst.mtu = piece_size(parameters);
    burst.offset = first * burst.mtu;
    burst.total_length = std::min(length - burst.offset, count * burst.mtu);
    burst.address = RemoteAddress{raw(wqe.remote_address) + burst.offset};
    burst.rkey = wqe.rkey;
    burst.packets = count;
    if (wqe.opcode == Opcode::read) {
      return rc::check_scatter(parameters, wqe, 0, length, reach, extents);
    }
    if (first + count != packets_of(parameters, wqe)) burst.opcode = Opcode::write;
  }
  burst.payload = {extents.data(), burst.offset, burst.total_length};
  return gather(parameters, wqe, reach, 0, length, extents.data());
}

/// Makes a flight of a request that has succeeded, and whose CQE has met a busy CQ.
void keep_done(Flight& flight, const SendWqe& wqe, std::uint32_t index);

/// The status of a request that its responder refuses for good.
Status status_for_refusal(const Reason& refusal);

class Requester final : public transport::Requester {
 public:
  /// `table` has room for as many flights as the send queue has WQEs. With `shuffle`, requests
  /// leave and complete in the order that it picks.
  Requester(Connection& connection, RequesterState& state, Recovery& recovery,
            std::span<Flight> table, PortNumber port, std::optional<Chance> shuffle,
            SendQueue& queue, memory::Reach& reach)
      : transport::Requester(connection, state, queue, reach),
        recovery_(recovery),
        table_(table),
        port_(port),
        shuffle_(shuffle) {}

  Step next_step(Burst& burst, std::uint32_t max_packets) override;
  [[nodiscard]] std::optional<std::uint32_t> unsent_position() const override;
  void sent(const Burst& burst) override;
  void fail_unsent(const Reason& reason) override;
  void receive(const Answer& answer) override;
  void settle() override;
  Instant deadline(Instant now) override;

  /// For the link, which keeps the responder's memory there. Null once the request is done.
  Flight* find(std::uint32_t index, Psn psn);

 private:
  [[nodiscard]] std::uint32_t count_psns() const override { return 1; }
  Result<> build(Burst& burst, std::uint32_t max_packets) override;
  void timed_out(Timer timer) override;

  [[nodiscard]] std::span<Flight> flights() const {
    return table_.first(std::min<std::size_t>(recovery_.flights, table_.size()));
  }
  Flight* pick();
  bool admit();
  void load(const Flight& flight);
  void shuffle();

  Result<> place(const Flight& flight, const Answer& answer);
  void receive_not_ready(Flight& flight);
  void note_silence(Flight& flight);
  void fail(Flight& flight, const Reason& reason);
  void finish(Flight& flight, Status status);
  bool report(Flight& flight);
  void drop_reported();

  Recovery& recovery_;
  std::span<Flight> table_;
  PortNumber port_;
  std::optional<Chance> shuffle_;
  /// The flight in hand. None before it has a packet to send.
  std::uint32_t cursor_ = 0;
  /// All that could be sent has been.
  bool exhausted_ = false;
  /// This run began with a timer, and not with a doorbell.
  bool has_waited_ = false;
};

}  // namespace softhca::transport::srd
