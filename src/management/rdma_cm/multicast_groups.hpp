// The groups that ids have joined: their GIDs, and on InfiniBand their LIDs.
#pragma once

#include "management/handle_pool.hpp"
#include "management/rdma_cm/id.hpp"

namespace softhca::management {

class MulticastGroups {
 public:
  /// Adds a member to the group that `group` names, and returns the way to it.
  Result<Address> join(const PortInfo& port, PortSpace space, const Attachment& attachment,
                       const Endpoint& group);
  void leave(const Gid& group);

 private:
  struct Group {
    std::uint32_t lid_offset = 0;
    std::uint32_t members = 0;
  };

  std::map<Gid, Group> groups_;
  HandlePool lid_offsets_{raw(permissive_lid) - raw(first_multicast_lid)};
  std::uint32_t last_assigned_ = 0;
};

}  // namespace softhca::management
