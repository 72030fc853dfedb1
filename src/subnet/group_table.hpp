// The built-in administrator's multicast groups: who has joined which, and the LID of each.
#pragma once

#include "mad/handle_pool.hpp"
#include "subnet/managed_subnet.hpp"

namespace softhca::subnet {

class GroupTable {
 public:
  /// IPoIB's broadcast group is there from the start, and stays.
  explicit GroupTable(fabric::Subnet& subnet);

  // Both give the group's record, with the port's membership.
  OrRefusal<wire::MemberRecord> join(const ManagedSubnet& managed, const Query& query);
  OrRefusal<wire::MemberRecord> leave(const Query& query);
  void select(Selection& selection) const;

 private:
  struct Member {
    adapter::PortAddress port;
    std::uint8_t join_state = 0;
  };
  struct Group {
    /// Without a port and a join state.
    wire::MemberRecord record;
    std::map<Gid, Member> members;
    bool permanent = false;
  };

  OrRefusal<Group*> create(const ManagedSubnet& managed, const Query& query,
                           wire::MemberRecord asked);
  OrRefusal<Group*> add(wire::MemberRecord record);
  void route(const Group& group);

  fabric::Subnet& subnet_;
  std::map<Gid, Group> groups_;
  mad::HandlePool lid_offsets_{adapter::SwitchRecord::multicast_capacity};
  std::uint32_t last_assigned_ = 0;
};

}  // namespace softhca::subnet
