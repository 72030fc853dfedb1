// The receiving half of an RC, XRC or UC QP. responder_checks.hpp has all of its checks, and
// responder_commit.hpp what follows from them. Refusals and duplicates are in responder.cpp.
#pragma once

#include "transport/responder.hpp"

namespace softhca::transport::rc {

/// Where the responder stands in its peer's packets.
struct Sequence {
  enum class Message : std::uint8_t { none, send, write };

  Psn expected_psn;
  /// The message that has begun and not ended, and how much of it has arrived.
  Message message;
  /// After a NAK, later packets are dropped in silence until the expected one comes.
  bool nak_sent;
  bool established;
  /// How many records of its AtomicHistory hold, and which is filled next.
  std::uint8_t atomics_kept, next_atomic;
  std::uint32_t received;
  std::uint32_t write_length;
  Rkey write_key;
  RemoteAddress write_address;
};

struct AnsweredAtomic {
  Psn psn;
  std::uint64_t original;
};
/// A ring of the latest, for duplicates. It needs no clearing, so most QPs never touch theirs.
using AtomicHistory = std::array<AnsweredAtomic, max_responder_depth>;

/// For the holder of the QP's receiving lock. `Queue` is a ReceiveQueue, or one whose type is
/// known.
class Responder {
 public:
  Responder(Mode mode, Connection& connection, ResponderState& state, Sequence& sequence,
            AtomicHistory& atomics, memory::Reach& reach)
      : mode_(mode),
        connection_(connection),
        parameters_(connection.parameters),
        state_(state),
        sequence_(sequence),
        atomics_(atomics),
        reach_(reach) {}

  /// Checks, and then commits or refuses. Read data in the answer lies in `plan`.
  Outcome receive(ResponderRecords& records, ReceiveQueue& queue, const Burst& burst,
                  const Origin& origin, Plan& plan, Answer& answer);

  template <class Queue>
  Result<> check(Queue& queue, const Burst& burst, Plan& plan) const;
  /// Only memory can make it refuse, and the QP is then as it was.
  template <class Queue>
  Result<> commit(Queue& queue, const Burst& burst, const Origin& origin, const Plan& plan,
                  Answer& answer);

  /// For a link that has had to drop packets: the NAK that asks for them again.
  Answer ask_to_resend();

 private:
  using Message = Sequence::Message;

  [[nodiscard]] bool reliable() const { return is_reliable(mode_.type); }
  [[nodiscard]] std::uint32_t offset_of(const Burst& burst) const {
    return burst.first ? 0 : sequence_.received;
  }

  [[nodiscard]] Result<> check_sequence(const Burst& burst) const;
  template <class Queue>
  Result<> check_request(Queue& queue, const Burst& burst, Plan& plan) const;
  template <class Queue>
  Result<> check_send(Queue& queue, const Burst& burst, Plan& plan) const;
  template <class Queue>
  Result<> check_write(Queue& queue, const Burst& burst, Plan& plan) const;
  template <class Queue>
  Result<> check_rkey(Queue& queue, const Burst& burst, Rkey key, RemoteAddress address,
                      std::uint32_t length, Plan& plan) const;

  Result<> execute(const Burst& burst, const Plan& plan, Answer& answer);
  Result<> write(const Burst& burst, const Plan& plan);
  void respond(Answer& answer, Answer::Kind kind, Psn psn) const;
  void respond_to_read(Answer& answer, const Burst& burst, const Plan& plan) const;

  Result<> replay(ReceiveQueue& queue, const Burst& burst, Plan& plan, Answer& answer) const;
  void answer_refusal(const Burst& burst, const Reason& reason, Outcome outcome, Answer& answer);

  Mode mode_;
  Connection& connection_;
  const Parameters& parameters_;
  ResponderState& state_;
  Sequence& sequence_;
  AtomicHistory& atomics_;
  memory::Reach& reach_;
};

}  // namespace softhca::transport::rc
