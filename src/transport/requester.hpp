// What the requesters of all transports share: walking the send queue, checking a WQE, completing
// and flushing. It has no clock and does no I/O.
#pragma once

#include "transport/burst.hpp"
#include "transport/connection.hpp"
#include "transport/work.hpp"

namespace softhca::transport {

/// Half the PSN circle: more than that outstanding would have no order.
inline constexpr std::int64_t max_outstanding_packets = (1 << 23) - 1;

enum class Timer : std::uint8_t {
  none,
  /// Some SRD requests wait for a receive, and hold up no others.
  retry,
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
  /// WQE `failed` fails for `last_failure` when its turn comes.
  bool condemned;
  /// Of the last RNR: whether the link has seen that the receiver was not merely behind.
  bool receive_was_late;
  std::uint32_t delayed_read;
  std::uint32_t not_ready_count, not_ready_index;

  [[nodiscard]] bool holds_back() const { return withheld_turns != 0 || response_delayed; }
};

/// WQEs are read from the queue again when needed, so this is all that a QP keeps of them.
struct RequesterState {
  /// Queue positions: the first not completed, the one being sent, the first never begun.
  std::uint32_t oldest, next, unbegun;
  /// Packets of `next` that have been sent.
  std::uint32_t next_packet;
  /// Where `oldest` starts, and the first PSN not acknowledged, not sent this time, never sent.
  /// An unreliable packet counts as acknowledged once it has left.
  Psn oldest_psn, unacknowledged_psn, next_psn, unsent_psn;
  bool draining;
  Timer timer;
  bool timer_started;
  /// The status that the flush gives WQE `failed`.
  Status failure;
  std::uint32_t failed;
  Unkindness unkindness;
  Instant deadline;
  Reason last_failure;

  void start_at(Psn psn) { oldest_psn = unacknowledged_psn = next_psn = unsent_psn = psn; }
  void set_timer(Timer kind) {
    timer = kind;
    timer_started = false;
  }
  void postpone() {
    if (timer <= Timer::acknowledgement) set_timer(Timer::resume);
  }
  /// Nothing is under way.
  [[nodiscard]] bool idle() const { return oldest == unbegun && timer == Timer::none; }
  /// A WQE that had not begun has left in one burst.
  void sent_whole(std::uint32_t span, std::uint32_t psns) {
    next = unbegun += span;
    next_psn = unsent_psn += psns;
  }
  /// On SRD: the next WQE has been copied, or is finished with.
  void pass(std::uint32_t span, std::uint32_t psns) {
    oldest = next = unbegun += span;
    start_at(unsent_psn + psns);
  }
  void retire_oldest(std::uint32_t span, Psn end) {
    oldest += span;
    oldest_psn = end;
  }
};

// The steps for one WQE. Those that return a Result change nothing.

inline Result<> check_wqe(QpType type, const Parameters& parameters, const SendWqe& wqe,
                          std::uint32_t index) {
  if (wqe.malformed) [[unlikely]] {
    return refuse(reasons::MalformedEntry{index});
  }
  if (!allowed_on(type, wqe.opcode)) return refuse(reasons::OpcodeNotAllowed{wqe.opcode, type});
  const std::uint64_t length = wqe.sges.length;
  const bool one_packet = type == QpType::srd
                              ? traits(wqe.opcode).sends
                              : !is_connected(type) && wqe.opcode != Opcode::large_send;
  const std::uint32_t limit = one_packet ? parameters.mtu : parameters.max_message;
  if (length > limit) [[unlikely]] {
    return refuse(reasons::BadMessageLength{length, limit});
  }
  if (is_atomic(wqe.opcode) && length != sizeof(std::uint64_t) &&
      !(is_masked(wqe.opcode) && length == sizeof(std::uint32_t))) {
    return refuse(reasons::BadMessageLength{length, sizeof(std::uint64_t)});
  }
  return {};
}

/// Finds `length` bytes of the WQE's payload, from `offset` on.
inline Result<> gather(const Parameters& parameters, const SendWqe& wqe, memory::Reach& reach,
                       std::uint32_t offset, std::uint32_t length, memory::Extent* extents) {
  if (!wqe.inlined) {
    return wqe.sges.resolve(reach, parameters.as_requester(), Access::none, offset, length,
                            extents);
  }
  for (const memory::Segment& piece : wqe.sges.view()) {
    const std::uint32_t skipped = std::min(offset, piece.length);
    const std::uint32_t size = std::min(length, piece.length - skipped);
    offset -= skipped;
    length -= size;
    if (piece.key == Lkey{} || size == 0) {
      *extents++ = memory::extent_of(pointer_to(piece.address + skipped), size);
    } else {
      SOFTHCA_TRY(reach.resolve(parameters.as_requester(), raw(piece.key), Access::none,
                                piece.address + skipped, size, *extents++));
    }
  }
  return {};
}

/// What every transport's packets say of a WQE, as one packet without payload.
inline void fill_headers(const Connection& connection, const SendWqe& wqe, Psn psn, Burst& burst) {
  burst.opcode = wqe.opcode;
  burst.first = burst.last = burst.wants_ack = true;
  burst.solicited = wqe.solicited;
  burst.migrated = connection.migrated();
  burst.psn = psn;
  burst.packets = 1;
  burst.mtu = connection.parameters.mtu;
  burst.immediate = wqe.immediate;
  burst.srq = wqe.srq;
  burst.total_length = static_cast<std::uint32_t>(wqe.sges.length);
  burst.payload = {};
}

/// With its top bit set, a WQE's Q_Key stands for the QP's own.
inline Qkey qkey_for(const Parameters& parameters, const DatagramTarget& target) {
  return raw(target.qkey) >> 31 != 0 ? parameters.qkey : target.qkey;
}

inline bool is_signaled(const Parameters& parameters, const SendWqe& wqe) {
  return wqe.signaled || parameters.signal_all;
}

class Requester {
 public:
  Requester(const Requester&) = delete;
  Requester& operator=(const Requester&) = delete;

  enum class Step : std::uint8_t { none, burst, local_operation };
  /// Gives a burst of at most `max_packets`, or carries out a WQE that sends nothing. Follow a
  /// burst at once with `sent`, `postpone` or `fail_unsent`; its payload is good until the next
  /// call.
  virtual Step next_step(Burst& burst, std::uint32_t max_packets);
  // Of the burst in hand. Only a datagram has a target.
  [[nodiscard]] const DatagramTarget& target() const { return wqe_.target.datagram; }
  [[nodiscard]] bool signaled() const { return is_signaled(parameters_, wqe_); }
  /// Its WQE's position, unless a part of that has been sent before.
  [[nodiscard]] virtual std::optional<std::uint32_t> unsent_position() const {
    return begun(state_.next) ? std::nullopt : std::optional(state_.next);
  }

  virtual void sent(const Burst& burst) = 0;
  /// Stops sending until the timer has run out.
  void postpone() { state_.postpone(); }
  /// Nothing more is sent now. Unless `reason` is Busy, the WQE in hand fails in its turn.
  virtual void fail_unsent(const Reason& reason);
  virtual void receive(const Answer& /*answer*/) {}

  /// Flushes, if the QP's state says so, and notices a drained queue. Call it after all input.
  virtual void settle();
  /// Whether `deadline` has anything to say, so that the usual case reads no clock.
  [[nodiscard]] bool waiting() const {
    return state_.timer != Timer::none || state_.unacknowledged_psn != state_.unsent_psn;
  }
  /// Starts the timer that is needed, and says when to call `expire`.
  virtual Instant deadline(Instant now);
  /// The timer that has run out, if any.
  Timer expire(Instant now);

 protected:
  Requester(Connection& connection, RequesterState& state, SendQueue& queue, memory::Reach& reach)
      : connection_(connection),
        parameters_(connection.parameters),
        state_(state),
        queue_(queue),
        reach_(reach) {}
  ~Requester() = default;

  // What a transport decides. The first three are about `wqe_`, which is not a local operation.
  [[nodiscard]] virtual std::uint32_t count_psns() const = 0;
  /// Whether it has to wait for earlier WQEs, of which there are some.
  [[nodiscard]] virtual bool must_wait() const { return false; }
  virtual Result<> build(Burst& burst, std::uint32_t max_packets) = 0;
  /// How long the timer that is set runs; it may set one. Empty if there is none.
  virtual std::optional<Duration> timeout();
  virtual void timed_out(Timer /*timer*/) {}

  [[nodiscard]] bool begun(std::uint32_t index) const {
    return static_cast<std::int32_t>(state_.unbegun - index) > 0;
  }
  [[nodiscard]] bool may_send() const {
    const QpState state = connection_.state.load();
    return state == QpState::rts || state == QpState::sqd;
  }
  void load_begun(std::uint32_t index);
  /// That many PSNs of `wqe_` have been used.
  void advance(std::uint32_t psns);
  /// Completes what has been acknowledged. False if the CQ made it stop.
  bool retire();
  void fail(std::uint32_t index, const Reason& reason);

  Connection& connection_;
  const Parameters& parameters_;
  RequesterState& state_;
  SendQueue& queue_;
  memory::Reach& reach_;
  /// The PSNs that `wqe_` takes.
  std::uint32_t psns_ = 0;
  SendWqe wqe_;
  Extents extents_;

 private:
  bool load(std::uint32_t index);
  [[nodiscard]] Result<> check_next() const;
  Result<> execute_locally();
  Result<> copy_locally();
  bool complete(Status status);
  void flush();

  std::optional<std::uint32_t> loaded_;
};

}  // namespace softhca::transport
