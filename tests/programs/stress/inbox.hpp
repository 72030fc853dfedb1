// A survivor whose senders share one SRQ and one CQ, and which polls or sleeps on the CQ's channel.
// It checks that each sender's numbered messages arrive whole, once and in order.
#pragma once

#include <map>
#include <set>

#include "programs/support/pair.hpp"

namespace programs {

/// The sending end of one stream of messages.
class Sender {
 public:
  explicit Sender(const QpAddress& inbox, const QpSettings& settings = {});
  /// Fills the buffer with the next message.
  Request prepare();
  void send() { must(side.qp.execute(prepare())); }

  Side side;

 private:
  unsigned sent_ = 0;
};

/// Short messages to one that polls go through its receive slots.
enum class Waiting : std::uint8_t { sleeps, polls };

class Inbox {
 public:
  explicit Inbox(Waiting how = Waiting::sleeps);

  /// A QP for one more sender.
  std::unique_ptr<QueuePair> open();
  /// Flushes the QP, whose sender may have died with a receive in its hands.
  void close(std::unique_ptr<QueuePair> qp);

  void arm() { must(ibv_req_notify_cq(cq_.get(), 0)); }
  /// Takes completions. One that sleeps does so only after an event.
  bool serve(std::chrono::milliseconds limit);
  /// Fails unless events lead to this many messages on the QP.
  void await(const QueuePair& qp, unsigned messages, Caller caller = Caller::current());
  /// Takes completions without an event, and says how many.
  unsigned drain();
  unsigned seen(const QueuePair& qp) { return seen_[qp.number()]; }

  /// Uses every receive once, which shows that none has been lost or doubled.
  void expect_all_receives();

  const Device device;
  const Waiting waiting;

 private:
  void post(std::uint64_t slot);
  void take(const ibv_wc& completion);

  Buffer slots_;
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> cq_;
  Owned<ibv_srq> srq_;
  std::map<std::uint32_t, unsigned> seen_;
};

}  // namespace programs
