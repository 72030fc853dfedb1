// Completion queues, shared receive queues and queue pairs of the embedded API.
#pragma once

#include <functional>
#include <span>

#include "softhca/flow.hpp"
#include "softhca/handle.hpp"
#include "softhca/work.hpp"

namespace softhca {

class CompletionQueue : public embedded::Handle<embedded::CqState> {
 public:
  using Handle::Handle;

  /// What events call it.
  [[nodiscard]] std::uint32_t number() const;
  [[nodiscard]] std::uint32_t capacity() const;

  /// The oldest completion. If there is none, the fabric first does the work that is due.
  std::optional<Completion> poll() const;
  /// Runs the fabric until there is a completion, the fabric is idle, or `limit` has passed.
  std::optional<Completion> wait(Duration limit = std::chrono::minutes(1)) const;

  /// Asks for one notification. Completions that are unread and have caused none yet count too.
  void arm(Notify notify = Notify::any) const;
  /// `callback` runs while the fabric does, never inside a post, and may use any object.
  void on_notification(std::function<void()> callback) const;

  /// Unread completions stay. Refused if they would not fit.
  Result<> resize(std::uint32_t entries) const;
};

class SharedReceiveQueue : public embedded::Handle<embedded::SrqState> {
 public:
  using Handle::Handle;

  [[nodiscard]] Srqn number() const;
  /// The sizes that were granted.
  [[nodiscard]] std::uint32_t requests() const;
  [[nodiscard]] std::uint32_t segments() const;

  Result<> post_receive(const ReceiveRequest& request) const;
  ChainResult post_receives(std::span<const ReceiveRequest> requests) const;

  /// Asks for one event when fewer than `limit` receives are left.
  Result<> set_limit(std::uint32_t limit) const;
  /// 0 once the event has fired.
  [[nodiscard]] std::uint32_t limit() const;
};

/// Everything between RESET and RTS. Each QP type takes the fields that it has.
struct ReadyOptions {
  /// The way to the peer. A QP without a peer takes only the port, and a special QP nothing.
  Address address{.port = 1};
  Qpn destination{};
  std::uint16_t pkey_index = 0;
  Qkey qkey{};
  Access access = remote_access;
  Mtu mtu = Mtu::bytes_1024;
  Psn send_psn;
  Psn receive_psn;
  std::uint8_t timeout = 14;
  std::uint8_t retry_count = 7;
  /// 7 retries for ever.
  std::uint8_t rnr_retry_count = 7;
  std::uint8_t min_rnr_timer = 12;
  std::uint8_t initiator_depth = 16;
  std::uint8_t responder_depth = 16;
};

/// The latest trouble of each kind since the QP left RESET; `reasons::None` if there was none.
struct Diagnosis {
  /// Why a request of its own failed.
  Reason send_failure;
  /// Why a peer's request broke it.
  Reason receive_failure;
  /// Why a packet that it sent was lost, dropped or refused.
  Reason last_drop;
  /// Why it dropped or refused a packet.
  Reason last_refusal;
};

/// A steering rule, in force while it lives.
class Flow : public embedded::Handle<embedded::FlowState> {
 public:
  using Handle::Handle;
};

class QueuePair : public embedded::Handle<embedded::PairState> {
 public:
  using Handle::Handle;

  [[nodiscard]] Qpn number() const;
  [[nodiscard]] QpType type() const;
  /// The sizes that were granted.
  [[nodiscard]] QpCapacity capacity() const;
  [[nodiscard]] QpAttributes query() const;
  [[nodiscard]] Diagnosis diagnose() const;

  /// All of it or nothing.
  Result<> modify(const QpChange& change) const;
  /// From RESET to RTS in one call. If that fails, it is in RESET again.
  Result<> make_ready(const ReadyOptions& options) const;

  /// What can be carried out at once has been when these return.
  Result<> post_send(const SendRequest& request) const;
  ChainResult post_sends(std::span<const SendRequest> requests) const;
  Result<> post_receive(const ReceiveRequest& request) const;
  ChainResult post_receives(std::span<const ReceiveRequest> requests) const;

  /// Where a reply to a datagram goes. `buffer` is the start of its receive buffer.
  [[nodiscard]] Result<Destination> sender_of(const Completion& completion,
                                              std::span<const std::byte> buffer) const;

  /// `lid` matters on InfiniBand only.
  Result<> attach(const Gid& group, Lid lid = first_multicast_lid) const;
  Result<> detach(const Gid& group) const;
  /// On a raw packet QP; or on a UD QP, for the IP packets of a network interface's QP.
  Result<Flow> steer(const FlowRule& rule) const;
};

}  // namespace softhca
