// The receiving half of a QP: bursts become memory accesses, completions and answers.
// It has no clock and does no I/O.
#pragma once

#include "transport/burst.hpp"
#include "transport/connection.hpp"
#include "transport/work.hpp"
#include "wire/headers.hpp"

namespace softhca::transport {

struct ResponderState {
  enum class Message : std::uint8_t { none, send, write };

  Psn expected_psn;
  std::uint32_t message_count;
  /// The message that has begun and not ended, and how much of it has arrived.
  Message message;
  /// After a NAK, later packets are dropped in silence until the expected one comes.
  bool nak_sent;
  bool established;
  bool last_wqe_reported;
  std::uint32_t received;
  RemoteAddress write_address;
  Rkey write_key;
  std::uint32_t write_length;

  // For a link that has placed a whole message by itself.
  [[nodiscard]] bool awaits_message_at(Psn psn) const {
    return expected_psn == psn && message == Message::none && !nak_sent;
  }
  void received_whole(std::uint32_t packets) {
    expected_psn += packets;
    ++message_count;
  }
};

struct AnsweredAtomic {
  Psn psn;
  std::uint64_t original;
};
/// A ring of the latest, for duplicates. It needs no clearing, so most QPs never touch theirs.
using AtomicHistory = std::array<AnsweredAtomic, max_responder_depth>;

/// The part that ordinary traffic leaves alone.
struct ResponderRecords {
  Reason last_refusal;
  /// The refusal that put the QP into the error state.
  Reason failure;
  std::uint64_t atomics_answered;
};

enum class Outcome : std::uint8_t {
  accepted,
  duplicate,
  /// `last_refusal` says why.
  refused,
  /// Nothing has happened: present the burst again later.
  busy,
  /// The burst's own payload could not be read.
  bad_source,
};

class Responder {
 public:
  Responder(Connection& connection, ResponderState& state, ResponderRecords& records,
            AtomicHistory& atomics, ReceiveQueue& queue, memory::Reach& reach)
      : connection_(connection),
        parameters_(connection.parameters),
        state_(state),
        records_(records),
        atomics_(atomics),
        queue_(queue),
        reach_(reach) {}

  /// On a connected QP. Read data in the answer is good while this object and the lease last.
  Outcome receive(const Burst& burst, const Origin& origin, Answer& answer);
  /// On a datagram or raw packet QP. `grh` is null if the packet had none.
  Outcome receive_datagram(const Burst& burst, const Origin& origin, const wire::Grh* grh);
  /// In the error state: ends the receives that are posted. False if it must be called again.
  bool flush();

 private:
  using Message = ResponderState::Message;

  [[nodiscard]] bool reliable() const { return is_reliable(parameters_.type); }
  [[nodiscard]] Result<> check_state() const;
  Outcome drop(const Reason& reason);
  void respond(Answer& answer, Answer::Kind kind, Psn psn) const;

  Outcome receive_unexpected(const Burst& burst, const Origin& origin, Answer& answer);
  Outcome replay(const Burst& burst, Answer& answer);
  Outcome receive_expected(const Burst& burst, const Origin& origin, Answer& answer);
  Outcome reject(const Burst& burst, const Reason& reason, Answer& answer);

  [[nodiscard]] Result<> check_packets(const Burst& burst) const;
  Result<> execute(const Burst& burst, const Origin& origin, Answer& answer);
  Result<> take_receive(const Burst& burst);
  Result<> scatter(std::uint64_t offset, const memory::Payload& payload);
  Result<> resolve_remote(const Burst& burst, Rkey key, RemoteAddress address,
                          std::uint32_t length);
  Result<> execute_send(const Burst& burst, const Origin& origin);
  Result<> execute_write(const Burst& burst, const Origin& origin);
  Result<> execute_read(const Burst& burst, Answer& answer);
  Result<> execute_atomic(const Burst& burst, Answer& answer);
  Result<> execute_placement(const Burst& burst, Answer& answer);
  void complete(const Burst& burst, const Origin& origin, std::uint32_t length);
  void advance(const Burst& burst, Message message, std::uint32_t packets);

  Connection& connection_;
  const Parameters& parameters_;
  ResponderState& state_;
  ResponderRecords& records_;
  AtomicHistory& atomics_;
  ReceiveQueue& queue_;
  memory::Reach& reach_;

  bool holds_receive_ = false;
  ReceiveRequest request_;
  std::array<memory::Extent, max_segments> extents_;
};

}  // namespace softhca::transport
