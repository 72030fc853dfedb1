#include "subnet/group_table.hpp"

#include "base/big_endian.hpp"
#include "fabric/builtin_manager.hpp"
#include "fabric/routing.hpp"
#include "wire/rates.hpp"

namespace softhca::subnet {
namespace {

using wire::MemberRecord;

constexpr tl::unexpected invalid_request{AdministrationStatus::invalid_request};
constexpr tl::unexpected too_few_components{AdministrationStatus::too_few_components};
constexpr std::uint8_t keeps_alive = MemberRecord::full_member | MemberRecord::full_sender;

Pkey as_full_member(Pkey pkey) { return static_cast<Pkey>(raw(pkey) | 0x8000); }

/// With the signature of those that an administrator chooses.
Gid assigned_gid(std::uint32_t number) {
  Gid gid{{0xff, 0x12, 0xa0, 0x1b, 0xfe, 0x80}};
  store(reinterpret_cast<std::byte*>(&gid.bytes[12]), Be32(number));
  return gid;
}

/// Whether an existing group is all that a request asks for.
bool suits(const MemberRecord& group, const Query& query, const MemberRecord& asked) {
  const auto same = [&](std::uint64_t component, auto field) {
    return !query.has(component) || asked.*field == group.*field;
  };
  return same(MemberRecord::has_qkey, &MemberRecord::qkey) &&
         same(MemberRecord::has_lid, &MemberRecord::lid) &&
         same(MemberRecord::has_traffic_class, &MemberRecord::traffic_class) &&
         same(MemberRecord::has_service_level, &MemberRecord::service_level) &&
         same(MemberRecord::has_flow_label, &MemberRecord::flow_label) &&
         (!query.has(MemberRecord::has_pkey) || as_full_member(asked.pkey) == group.pkey) &&
         (!query.has(MemberRecord::has_mtu) ||
          choose_mtu(asked.mtu, Mtu{group.mtu.value}) == Mtu{group.mtu.value}) &&
         (!query.has(MemberRecord::has_rate) ||
          choose_rate(asked.rate, group.rate.value) == group.rate.value);
}

MemberRecord membership(MemberRecord group, const Gid& port, std::uint8_t join_state) {
  group.port = port;
  group.join_state = join_state;
  return group;
}

}  // namespace

GroupTable::GroupTable(fabric::Subnet& subnet) : subnet_(subnet) {
  if (subnet.end_ports().empty() || !subnet.manages_itself()) return;
  const auto broadcast = add(
      {.group = {{0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff}},
       .qkey = Qkey{0x0b1b},
       .mtu = {.value = raw(Mtu::bytes_2048)},
       .pkey = default_pkey,
       .rate = {.value = wire::rate_code(4, 1)},
       .lifetime = {.value = packet_lifetime}});
  if (broadcast) (*broadcast)->permanent = true;
}

OrRefusal<GroupTable::Group*> GroupTable::add(MemberRecord record) {
  const auto offset = lid_offsets_.take();
  if (!offset) return tl::unexpected(AdministrationStatus::no_resources);
  record.lid = static_cast<Lid>(raw(first_multicast_lid) + *offset);
  record.scope = record.group.bytes[1] & 0xf;
  return &(groups_[record.group] = {membership(record, {}, 0)});
}

/// Unless told otherwise, a new group suits the slowest port that could join it.
OrRefusal<GroupTable::Group*> GroupTable::create(const ManagedSubnet& managed, const Query& query,
                                                 MemberRecord asked) {
  if ((asked.join_state & keeps_alive) == 0 || !(asked.group.empty() || asked.group.multicast())) {
    return invalid_request;
  }
  fabric::PathLimits slowest{Mtu::bytes_4096, UINT8_MAX};
  for (const fabric::SubnetPort* port : managed.end_ports()) {
    slowest.mtu = std::min(slowest.mtu, port->info.neighbour_mtu);
    slowest.rate = wire::slower_rate(slowest.rate,
                                     wire::rate_code(port->info.lanes(), port->info.lane_speed()));
  }
  const auto mtu = choose_mtu(query.has(MemberRecord::has_mtu) ? asked.mtu : whatever, slowest.mtu);
  const auto rate =
      choose_rate(query.has(MemberRecord::has_rate) ? asked.rate : whatever, slowest.rate);
  const auto lifetime = choose_lifetime(
      query.has(MemberRecord::has_lifetime) ? asked.lifetime : whatever, packet_lifetime);
  if (!mtu || !rate || !lifetime) return invalid_request;
  asked.mtu = {.value = raw(*mtu)};
  asked.rate = {.value = *rate};
  asked.lifetime = {.value = *lifetime};
  asked.pkey = as_full_member(asked.pkey);
  if (!query.has(MemberRecord::has_hop_limit)) asked.hop_limit = 0;
  while (asked.group.empty() || groups_.contains(asked.group)) {
    asked.group = assigned_gid(++last_assigned_);
  }
  return add(asked);
}

OrRefusal<MemberRecord> GroupTable::join(const ManagedSubnet& managed, const Query& query) {
  auto asked = wire::unpack_from<MemberRecord>(query.record);
  if (!query.has(MemberRecord::has_port | MemberRecord::has_join_state)) return too_few_components;
  if (!query.has(MemberRecord::has_group)) asked.group = {};
  const fabric::SubnetPort* port = managed.port_with(asked.port);
  if (port == nullptr) return tl::unexpected(AdministrationStatus::invalid_gid);

  const auto known = groups_.find(asked.group);
  const bool exists = known != groups_.end();
  const Pkey partition = exists ? known->second.record.pkey : as_full_member(asked.pkey);
  const bool in_partition = std::ranges::any_of(subnet_.pkeys_of(*port), [&](Pkey pkey) {
    return fabric::partitions_match(pkey, partition);
  });
  if (!exists && !query.has(MemberRecord::to_create)) return too_few_components;
  if (asked.join_state == 0 || !in_partition ||
      (exists && !suits(known->second.record, query, asked))) {
    return invalid_request;
  }
  const OrRefusal<Group*> group = exists ? &known->second : create(managed, query, asked);
  if (!group) return tl::unexpected(group.error());
  Member& member = (*group)->members[asked.port];
  member.port = port->address;
  member.join_state |= asked.join_state;
  route(**group);
  return membership((*group)->record, asked.port, member.join_state);
}

OrRefusal<MemberRecord> GroupTable::leave(const Query& query) {
  const auto asked = wire::unpack_from<MemberRecord>(query.record);
  if (!query.has(MemberRecord::to_name)) return too_few_components;
  const auto known = groups_.find(asked.group);
  if (known == groups_.end()) return invalid_request;
  Group& group = known->second;
  const auto member = group.members.find(asked.port);
  if (member == group.members.end() || (member->second.join_state & asked.join_state) == 0) {
    return invalid_request;
  }
  const MemberRecord left =
      membership(group.record, asked.port, member->second.join_state & asked.join_state);
  member->second.join_state &= static_cast<std::uint8_t>(~asked.join_state);
  if (member->second.join_state == 0) group.members.erase(member);

  const bool ends = !group.permanent && std::ranges::none_of(group.members, [](const auto& entry) {
    return (entry.second.join_state & keeps_alive) != 0;
  });
  if (ends) group.members.clear();
  route(group);
  if (ends) {
    lid_offsets_.give_back(raw(left.lid) - raw(first_multicast_lid));
    groups_.erase(known);
  }
  return left;
}

void GroupTable::route(const Group& group) {
  const Lid lid = group.record.lid;
  subnet_.update_switch_counters();
  subnet_.groups.erase(lid);
  for (const auto& [gid, member] : group.members) subnet_.groups[lid].push_back(member.port);
  fabric::route_group(subnet_, lid);
}

void GroupTable::select(Selection& selection) const {
  const Query& query = selection.query();
  const auto asked = wire::unpack_from<MemberRecord>(query.record);
  selection.ignore(MemberRecord::has_mtu | MemberRecord::has_rate | MemberRecord::has_lifetime |
                   MemberRecord::has_pkey);
  const auto offer = [&](MemberRecord record) {
    selection.offer([&](auto& io) { record.layout(io); });
  };
  for (const auto& [gid, group] : groups_) {
    if (!suits(group.record, query, asked)) continue;
    if (group.members.empty() || !(query.trusted || query.has(MemberRecord::has_port))) {
      offer(group.record);
      continue;
    }
    for (const auto& [port, member] : group.members) {
      offer(membership(group.record, port, member.join_state));
    }
  }
}

}  // namespace softhca::subnet
