// The groups that ids have joined. On InfiniBand their port joins through the subnet administrator,
// and leaves after the last of them.
#pragma once

#include <tuple>

#include "cm/rdma_cm/id.hpp"

namespace softhca::cm {

/// As a member record's JoinState has it. The switches bring nothing to a port that only sends.
enum class Membership : std::uint8_t { full = 1, send_only = 8 };

class MulticastGroups {
 public:
  using Report = std::function<void(const IdEvent& event)>;

  explicit MulticastGroups(Network& network) : network_(network) {}

  /// Gives the event if the outcome is known at once. Otherwise `report` gets it later, unless the
  /// member has left by then.
  Result<std::optional<IdEvent>> join(JoinHandle join, PortSpace space,
                                      const Attachment& attachment, Qkey qkey,
                                      const Endpoint& group, Membership kind, Report report);
  void leave(JoinHandle join);

 private:
  struct Member {
    PortId port;
    Gid source;
    /// Empty until the administrator has chosen one, if that was left to it.
    Gid group;
    Membership kind;
    /// Tells it from a later one with the same handle.
    std::uint64_t serial = 0;
  };

  void hold(const Member& member);
  void release(const Member& member);

  Network& network_;
  std::map<JoinHandle, Member> members_;
  /// By the port's GID and the group's, and the kind.
  std::map<std::tuple<Gid, Gid, Membership>, std::uint32_t> holds_;
  std::uint64_t last_serial_ = 0;
};

}  // namespace softhca::cm
