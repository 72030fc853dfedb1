// From IP multicast addresses to group GIDs, as RoCE and IPoIB (RFC 4391) map them.
#include "cm/rdma_cm/multicast_groups.hpp"

#include "wire/administration.hpp"

namespace softhca::cm {
namespace {

constexpr std::uint8_t roce_hop_limit = 64;

/// Whether the address has the signature of the GIDs that a subnet administrator assigns.
bool is_assigned(const Gid& gid) {
  return gid.bytes[0] == 0xff && gid.bytes[1] >> 4 == 1 && gid.bytes[2] == 0xa0 &&
         gid.bytes[3] == 0x1b;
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

IdEvent joined(Qkey qkey, const Address& address) {
  return {.type = IdEventType::multicast_join,
          .offer = {.qp = multicast_qpn, .qkey = qkey},
          .address = address};
}

IdEvent outcome_of(const Result<wire::MemberRecord>& record, PortNumber port) {
  if (!record) {
    return {.type = IdEventType::multicast_error,
            .status = -record.error().error_number(),
            .why = record.error()};
  }
  return joined(record->qkey, {.port = port,
                               .lid = record->lid,
                               .service_level = record->service_level,
                               .static_rate = record->rate.value,
                               .global = GlobalRoute{.destination = record->group,
                                                     .flow_label = record->flow_label,
                                                     .hop_limit = record->hop_limit,
                                                     .traffic_class = record->traffic_class}});
}

}  // namespace

Result<std::optional<IdEvent>> MulticastGroups::join(JoinHandle join, PortSpace space,
                                                     const Attachment& attachment, Qkey qkey,
                                                     const Endpoint& group, Membership kind,
                                                     Report report) {
  const PortInfo& port = network_.port(attachment.port);
  const auto source = port.find_gid(attachment.source);
  if (!source) return refuse(reasons::NoPortForAddress{attachment.source});
  // Joining no group in particular asks for a new one.
  const bool any = !port.ethernet() && group.wildcard_or_loopback();
  Gid gid = group.address;
  if (!port.ethernet()) gid = any ? Gid{} : infiniband_gid(space, attachment.pkey, group);
  if (!any && !ip_endpoint(gid).multicast()) {
    return refuse(reasons::InvalidValue{Quantity::multicast_gid, gid.bytes[gid.ipv4() ? 12 : 0]});
  }
  if (port.ethernet()) {
    const GlobalRoute route{
        .destination = gid, .source_gid_index = *source, .hop_limit = roce_hop_limit};
    return joined(qkey, {.port = port.id.number, .global = route});
  }
  if (network_.memberships == nullptr) return refuse(reasons::NoRoute{.gid = gid});

  const Member member = members_[join] = {port.id, attachment.source, gid, kind, ++last_serial_};
  hold(member);
  const auto hear = [this, join, member,
                     report = std::move(report)](const Result<wire::MemberRecord>& record) {
    const auto found = members_.find(join);
    const bool stayed = found != members_.end() && found->second.serial == member.serial;
    if (record && member.group.empty()) {
      const Member named{member.port, member.source, record->group, member.kind, member.serial};
      hold(named);
      if (!stayed) return release(named);
      found->second = named;
    }
    if (stayed) report(outcome_of(record, member.port.number));
  };
  network_.memberships->join(port.id,
                             {.group = gid,
                              .port = attachment.source,
                              .qkey = qkey,
                              .pkey = attachment.pkey,
                              .join_state = raw(kind)},
                             hear);
  return std::nullopt;
}

void MulticastGroups::leave(JoinHandle join) {
  if (const auto member = members_.extract(join)) release(member.mapped());
}

void MulticastGroups::hold(const Member& member) {
  if (!member.group.empty()) ++holds_[{member.source, member.group, member.kind}];
}

void MulticastGroups::release(const Member& member) {
  const auto held = holds_.find({member.source, member.group, member.kind});
  if (held == holds_.end() || --held->second != 0) return;
  holds_.erase(held);
  network_.memberships->leave(
      member.port, {.group = member.group, .port = member.source, .join_state = raw(member.kind)});
}

}  // namespace softhca::cm
