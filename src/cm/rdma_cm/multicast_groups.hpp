// The groups that ids have joined. On InfiniBand their port joins through the subnet administrator,
// and leaves after the last of them.
#pragma once

#include "cm/rdma_cm/id.hpp"

namespace softhca::cm {

class MulticastGroups {
 public:
  using Report = std::function<void(const IdEvent& event)>;

  explicit MulticastGroups(Network& network) : network_(network) {}

  /// Gives the event if the outcome is known at once. Otherwise `report` gets it later, unless the
  /// member has left by then.
  Result<std::optional<IdEvent>> join(JoinHandle join, PortSpace space,
                                      const Attachment& attachment, Qkey qkey,
                                      const Endpoint& group, Report report);
  void leave(JoinHandle join);

 private:
  struct Member {
    PortId port;
    Gid source;
    /// Empty until the administrator has chosen one, if that was left to it.
    Gid group;
    /// Tells it from a later one with the same handle.
    std::uint64_t serial = 0;
  };

  void hold(const Member& member);
  void release(const Member& member);

  Network& network_;
  std::map<JoinHandle, Member> members_;
  /// By the port's GID and the group's.
  std::map<std::pair<Gid, Gid>, std::uint32_t> holds_;
  std::uint64_t last_serial_ = 0;
};

}  // namespace softhca::cm
