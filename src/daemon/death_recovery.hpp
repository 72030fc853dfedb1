// Finishes what a dead process had begun for others. It may have died between a completion and its
// event, between the event and the wake-up, or between failing a peer's QP and telling the daemon.
#pragma once

#include <map>

#include "abi/uverbs/event_files.hpp"

namespace softhca::daemon {

class DeathRecovery {
 public:
  DeathRecovery(engine::Core& core, const uverbs::ChannelWriters& writers)
      : core_(core), writers_(writers) {}

  /// After the process has been marked dead.
  void note_death() { cq_sweep_owed_ = qp_sweep_owed_ = true; }
  /// Returns when to call it again.
  Instant step(Instant now);

 private:
  /// What a channel's CQs count, less the tokens in its pipe.
  struct Balance {
    std::int64_t unannounced = 0;
    std::uint64_t delivered = 0;

    bool operator==(const Balance&) const = default;
  };
  using Balances = std::map<adapter::ChannelId, Balance>;

  /// False if a CQ was busy.
  bool sweep_cqs();
  /// A slice at a time, so that commands do not wait. True if there is more.
  bool sweep_qps();
  Instant mend_channels(Instant now);
  [[nodiscard]] Balances balances() const;

  engine::Core& core_;
  const uverbs::ChannelWriters& writers_;
  bool cq_sweep_owed_ = false;
  bool qp_sweep_owed_ = false;
  /// Counts through all adapters' QP indices. 0 between sweeps.
  std::size_t next_qp_ = 0;
  Instant next_slice_{};
  /// The channels that lacked tokens at the last look.
  Balances suspects_;
  Instant next_look_{};
};

}  // namespace softhca::daemon
