// The sending half of a QP: requests become bursts (requester.cpp), and answers and timeouts
// become completions (completer.cpp). It has no clock and does no I/O.
#pragma once

#include "transport/burst.hpp"
#include "transport/connection.hpp"
#include "transport/work.hpp"

namespace softhca::transport {

enum class Timer : std::uint8_t {
  none,
  acknowledgement,
  receiver_not_ready,
  /// Something on this machine was busy. Waiting for it uses up no retry.
  resume,
};

/// What strict mode asks of a requester, and learns from it. All zero without it.
struct Unkindness {
  /// Successful completions wait until the timer has run out this many times.
  std::uint8_t withheld_turns;
  /// The response to `delayed_read` is to be dropped, or has been. It is asked for again once the
  /// requests behind it have gone out.
  bool delays_response, response_delayed;
  /// Request `failed` fails for `last_failure` when its turn comes.
  bool condemned;
  /// Of the last RNR: whether the link has seen that the receiver was not merely behind.
  bool receive_was_late;
  std::uint32_t delayed_read;
  std::uint32_t not_ready_count, not_ready_index;

  [[nodiscard]] bool holds_back() const { return withheld_turns != 0 || response_delayed; }
};

/// Requests are read from the queue again when needed, so this is all that a QP keeps.
struct RequesterState {
  /// Queue positions: the first not completed, the one being sent, the first never begun.
  std::uint32_t oldest, next, unbegun;
  /// Packets of `next` that have been sent.
  std::uint32_t next_packet;
  /// Where `oldest` starts, and the first PSN not acknowledged, not sent this time, never sent.
  Psn oldest_psn, unacknowledged_psn, next_psn, unsent_psn;
  /// Reads and atomics that have begun and lack their answer.
  std::uint8_t fetches;
  std::uint8_t retries, rnr_retries;
  /// The path on which `retries` were counted.
  std::uint8_t path;
  /// It went back once; more signs of the same loss cost nothing.
  bool recovering;
  bool draining;
  Timer timer;
  bool timer_started;
  std::uint8_t rnr_timer;
  /// The link's own lower bound on the acknowledgement timeout.
  std::uint8_t least_timeout;
  /// The status that the flush gives request `failed`.
  Status failure;
  std::uint32_t failed;
  Unkindness unkindness;
  Instant deadline;
  Reason last_failure;
  /// How often it has gone back since RESET, for whatever cause.
  std::uint32_t resends;

  void start_at(Psn psn) { oldest_psn = unacknowledged_psn = next_psn = unsent_psn = psn; }
  void set_timer(Timer kind) {
    timer = kind;
    timer_started = false;
  }

  void progress_to(Psn psn) {
    unacknowledged_psn = psn;
    retries = rnr_retries = 0;
    recovering = false;
    if (timer == Timer::acknowledgement) set_timer(Timer::none);
  }

  // For a link that has carried a whole request and its acknowledgement by itself.
  [[nodiscard]] bool idle() const { return oldest == unbegun && timer == Timer::none; }
  void sent_whole(std::uint32_t span, std::uint32_t packets) {
    next = unbegun += span;
    next_psn = unsent_psn += packets;
  }
  void sent_and_acknowledged(std::uint32_t span, std::uint32_t packets) {
    sent_whole(span, packets);
    unacknowledged_psn = unsent_psn;
  }
  /// Whether that packet is the oldest request's first, and nothing else is to be waited for.
  [[nodiscard]] bool awaits_only(Psn psn) const {
    return oldest_psn == psn && unacknowledged_psn == psn && next_psn == psn + 1 &&
           unsent_psn == next_psn && next == unbegun && fetches == 0 &&
           timer <= Timer::acknowledgement;
  }
  void retire_all() {
    oldest = unbegun;
    oldest_psn = unsent_psn;
  }
};

class Requester {
 public:
  Requester(Connection& connection, RequesterState& state, SendQueue& queue, memory::Reach& reach)
      : connection_(connection),
        parameters_(connection.parameters),
        state_(state),
        queue_(queue),
        reach_(reach) {}

  /// What to send now, in at most `max_packets`. Follow it at once with `sent`, `postpone` or
  /// `fail_unsent`; the payload is good until the next call.
  bool next_burst(Burst& burst, std::uint32_t max_packets);
  /// Of the burst in hand, on a datagram QP.
  [[nodiscard]] const DatagramTarget& target() const { return request_.target.datagram; }
  void sent(const Burst& burst);
  /// Stops sending until the timer has run out.
  void postpone();
  /// The burst in hand could not be read from its buffers.
  void fail_unsent(const Reason& reason);

  void receive(const Answer& answer);
  /// The link took only the beginning of a read's response: asks for the rest.
  void resume_read();
  /// The link suspects a loss: sends again what is unacknowledged, which uses up no retry.
  void probe();

  /// Flushes, if the QP's state says so, and notices a drained queue. Call it after all input.
  void settle() {
    if (connection_.state.load() != QpState::rts) [[unlikely]] {
      settle_outside_rts();
    }
  }
  /// Whether `deadline` has anything to say, so that the usual case reads no clock.
  [[nodiscard]] bool waiting() const {
    return state_.timer != Timer::none || state_.unacknowledged_psn != state_.unsent_psn;
  }
  /// Starts the timer that is needed, and says when to call `expire`.
  Instant deadline(Instant now);
  /// The timer that has run out, if any.
  Timer expire(Instant now);

 private:
  struct Position {
    std::uint32_t index;
    Psn psn;
  };

  [[nodiscard]] bool reliable() const { return is_reliable(parameters_.type); }
  [[nodiscard]] bool begun(std::uint32_t index) const {
    return static_cast<std::int32_t>(state_.unbegun - index) > 0;
  }
  [[nodiscard]] memory::Bearer bearer() const {
    return {KeyUse::request, parameters_.domain, parameters_.number};
  }

  bool load(std::uint32_t index) { return (loaded_ && loaded_index_ == index) || fetch(index); }
  bool fetch(std::uint32_t index);
  void load_begun(std::uint32_t index);
  [[nodiscard]] Result<> check_request() const;
  [[nodiscard]] bool must_wait() const;
  Result<> execute_locally();
  Result<> build(Burst& burst, std::uint32_t max_packets);
  Result<> build_large_send(Burst& burst);
  Result<> gather(std::uint32_t offset, std::uint32_t length, memory::Extent* extents);
  void advance(std::uint32_t packets);

  Position locate(Psn psn);
  bool acknowledge_before(Psn psn);
  void progress_to(Psn psn);
  void receive_data(const Answer& answer);
  void receive_early(const Answer& answer);
  Result<> place(const Answer& answer, std::uint32_t offset);
  void receive_not_ready(const Answer& answer);
  void ask_again();
  void go_back();
  bool notice_migration();
  void retry();
  void retry_once();
  bool retire();
  bool complete(Status status);
  void fail(std::uint32_t index, const Reason& reason);
  void flush();
  void settle_outside_rts();

  Connection& connection_;
  const Parameters& parameters_;
  RequesterState& state_;
  SendQueue& queue_;
  memory::Reach& reach_;

  bool loaded_ = false;
  std::uint32_t loaded_index_ = 0;
  /// The PSNs that `request_` takes.
  std::uint32_t packets_ = 0;
  SendRequest request_;
  std::array<memory::Extent, max_segments + 1> extents_;
};

}  // namespace softhca::transport
