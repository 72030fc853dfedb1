// One side's verbs objects. Each script gets new ones, so that no seed depends on another.
#pragma once

#include <array>
#include <span>

#include "simulation/differential/script.hpp"
#include "simulation/differential/ways.hpp"

namespace softhca::differential {

class Endpoint {
 public:
  Endpoint(const Model& model, const Script& script, const Way& way, const testbed::Node& node,
           Side side);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;

  /// The group that the QPs of a multicast script are attached to.
  static constexpr Gid group{{0xff, 0x0e, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}};
  static constexpr std::uint64_t dc_key = 0x1122334455667788;

  [[nodiscard]] std::uint32_t key(Key which) const { return keys_[raw(which)]; }
  [[nodiscard]] std::vector<Segment> segments(const SgList& list) const;
  [[nodiscard]] RemotePlace remote(const Sge& range) const;
  /// Later requests use the key that this gives the window, whether or not the bind succeeds.
  WindowBinding binding(const Request& bind);
  Result<> change(const ChangeMr& step);
  Result<> post_receive(const ReceiveRequest& request) const;

  Adapter adapter;
  Port port;
  /// The MRs' memory and one slot after it, which nothing may write.
  std::span<std::byte> memory;
  /// Both are the same if the script has one CQ.
  CompletionQueue send_cq, receive_cq;
  SharedReceiveQueue srq;
  /// Both are the same QP, except for XRC and DC.
  QueuePair requester, responder;
  /// Completion events since somebody last cleared this.
  std::uint32_t notifications = 0;

 private:
  void register_mr(Key which, const ProtectionDomain& pd, Access access);
  void create_queues(const Model& model);

  const Script& script_;
  const Way& way_;
  Access offered_;
  ProtectionDomain pd_;
  std::array<Region, key_count> mrs_;
  std::array<Window, 2> windows_;
  std::array<std::uint32_t, key_count> keys_{};
  /// What each key's user adds to an offset.
  std::array<std::uint64_t, key_count> bases_{};
  Flow flow_;
};

}  // namespace softhca::differential
