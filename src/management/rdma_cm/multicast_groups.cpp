// From IP multicast addresses to group GIDs, as RoCE and IPoIB (RFC 4391) map them.
#include "management/rdma_cm/multicast_groups.hpp"

#include "base/big_endian.hpp"

namespace softhca::management {
namespace {

constexpr std::uint8_t roce_hop_limit = 64;

/// Whether the address has the signature of the GIDs that a subnet administrator assigns.
bool is_assigned(const Gid& gid) {
  return gid.bytes[0] == 0xff && gid.bytes[1] >> 4 == 1 && gid.bytes[2] == 0xa0 &&
         gid.bytes[3] == 0x1b;
}

Gid assigned_gid(std::uint32_t number) {
  Gid gid{{0xff, 0x12, 0xa0, 0x1b, 0xfe, 0x80}};
  std::ranges::copy(bytes_in(Be32(number)), reinterpret_cast<std::byte*>(&gid.bytes[12]));
  return gid;
}

Gid infiniband_gid(PortSpace space, Pkey pkey, const Endpoint& group) {
  if (group.family == Family::infiniband || is_assigned(group.address)) return group.address;
  Gid gid = group.address;
  if (group.family == Family::ipv4) {
    gid.bytes[10] = gid.bytes[11] = 0;
    gid.bytes[12] &= 0x0f;
  }
  gid.bytes[0] = 0xff;
  gid.bytes[1] = 0x12;  // Transient, and local to the link.
  gid.bytes[2] = group.family == Family::ipv4 ? 0x40 : 0x60;
  gid.bytes[3] = space == PortSpace::udp ? 0x01 : 0x1b;  // Apart from IPoIB's own groups.
  gid.bytes[4] = static_cast<std::uint8_t>(raw(pkey) >> 8);
  gid.bytes[5] = static_cast<std::uint8_t>(raw(pkey));
  return gid;
}

}  // namespace

Result<Address> MulticastGroups::join(const PortInfo& port, PortSpace space,
                                      const Attachment& attachment, const Endpoint& group) {
  const auto source = port.find_gid(attachment.source);
  if (!source) return refuse(reasons::NoPortForAddress{attachment.source});

  Gid gid = group.address;
  if (!port.ethernet()) {
    // Joining no group in particular asks for a new one.
    gid = group.wildcard_or_loopback() ? assigned_gid(++last_assigned_)
                                       : infiniband_gid(space, attachment.pkey, group);
  }
  if (!ip_endpoint(gid).multicast()) {
    return refuse(reasons::InvalidValue{Quantity::multicast_gid, gid.bytes[gid.ipv4() ? 12 : 0]});
  }
  auto entry = groups_.find(gid);
  if (entry == groups_.end()) {
    const auto offset = lid_offsets_.take();
    if (!offset) {
      return refuse(reasons::Exhausted{ObjectKind::multicast_group, lid_offsets_.limit()});
    }
    entry = groups_.emplace(gid, Group{.lid_offset = *offset}).first;
  }
  ++entry->second.members;

  GlobalRoute route{.destination = gid, .source_gid_index = *source};
  if (port.ethernet()) {
    route.hop_limit = roce_hop_limit;
    return Address{.port = port.id.number, .global = route};
  }
  return Address{.port = port.id.number,
                 .lid = static_cast<Lid>(raw(first_multicast_lid) + entry->second.lid_offset),
                 .static_rate = port.rate,
                 .global = route};
}

void MulticastGroups::leave(const Gid& group) {
  const auto entry = groups_.find(group);
  if (--entry->second.members > 0) return;
  lid_offsets_.give_back(entry->second.lid_offset);
  groups_.erase(entry);
}

}  // namespace softhca::management
