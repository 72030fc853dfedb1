// The events that wait on a completion channel, oldest first, as its own process takes them.
#pragma once

#include <set>

#include "adapter/shared_fabric.hpp"

namespace softhca::adapter {

/// Gives the CQ's waiting events a place after all others of the adapter.
void draw_ticket(AdapterState& adapter, CqRecord& cq);

/// The CQs' own counts are the truth. The adapter's recent tickets only save looking at them all.
class ChannelEvents {
 public:
  explicit ChannelEvents(ChannelId channel) : channel_(channel) {}

  void add(Cqn cq) { cqs_.insert(cq); }
  /// The CQ of the oldest event, or null.
  CqRecord* take(AdapterState& adapter);
  /// After `take`: how many wait, now and then if they are hundreds, and otherwise 0.
  std::uint64_t sample_backlog(AdapterState& adapter);

 private:
  void look_at(AdapterState& adapter, Cqn number);
  void look_at_all(AdapterState& adapter);
  CqRecord* take_known(AdapterState& adapter);

  ChannelId channel_;
  std::set<Cqn> cqs_;
  /// By ticket.
  std::set<std::pair<std::uint64_t, Cqn>> known_;
  std::uint64_t seen_ticket_ = 0;
  /// Since the last look at all.
  std::uint64_t tickets_followed_ = 0;
  /// How many times in a row `take` has left events behind.
  std::uint64_t behind_ = 0;
};

}  // namespace softhca::adapter
