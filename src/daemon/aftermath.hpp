// Finishes what a dead process had begun for others. It may have died between a completion and its
// event, between the event and the wake-up, or between failing a peer's QP and telling the daemon.
#pragma once

#include <map>

#include "abi/uverbs/event_files.hpp"

namespace softhca::daemon {

class Aftermath {
 public:
  Aftermath(engine::Core& core, const uverbs::ChannelWriters& writers)
      : core_(core), writers_(writers) {}

  /// After the process has been marked dead.
  void note_death() { sweep_owed_ = true; }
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
  bool sweep();
  [[nodiscard]] Balances balances() const;

  engine::Core& core_;
  const uverbs::ChannelWriters& writers_;
  bool sweep_owed_ = false;
  /// The channels that lacked tokens at the last look.
  Balances suspects_;
  Instant next_look_{};
};

}  // namespace softhca::daemon
