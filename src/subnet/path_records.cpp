// Path records: the ways that the switches' tables really offer, in both directions.
#include "fabric/routing.hpp"
#include "subnet/managed_subnet.hpp"
#include "wire/path_record.hpp"
#include "wire/rates.hpp"

namespace softhca::subnet {
namespace {

using fabric::SubnetPort;
using wire::PathQuery;

struct PathEnd {
  const SubnetPort* port;
  Gid gid;
};

/// Those that have the GID and the LID, as far as the query names them.
OrRefusal<std::vector<PathEnd>> ends_with(const ManagedSubnet& managed, const Gid* gid,
                                          const Lid* lid) {
  std::vector<PathEnd> ends;
  const SubnetPort* named = gid != nullptr ? managed.port_with(*gid) : nullptr;
  if (gid != nullptr && named == nullptr) return tl::unexpected(AdministrationStatus::invalid_gid);
  for (const SubnetPort* port : managed.end_ports()) {
    if ((gid != nullptr && port != named) || (lid != nullptr && port->info.lid != *lid)) continue;
    ends.push_back({port, gid != nullptr ? *gid : managed.subnet().gid_of(*port)});
  }
  return ends;
}

/// The source's P_Key for a partition in which the two can talk.
std::optional<Pkey> shared_pkey(std::span<const Pkey> source, std::span<const Pkey> destination,
                                const Pkey* asked) {
  constexpr std::uint16_t full_member = 0x8000;
  for (const Pkey own : source) {
    const auto partition = static_cast<Pkey>(raw(own) | full_member);
    if ((raw(own) & ~full_member) == 0 ||
        (asked != nullptr && !fabric::partitions_match(partition, *asked))) {
      continue;
    }
    const auto talks = [&](Pkey theirs) { return fabric::partitions_match(own, theirs); };
    if (std::ranges::any_of(destination, talks)) return own;
  }
  return std::nullopt;
}

std::optional<wire::PathRecord> path_between(fabric::Subnet& subnet, const PathEnd& from,
                                             const PathEnd& to, const Query& query,
                                             const PathQuery& asked) {
  const auto there = subnet.path(*from.port, to.port->info.lid);
  const auto back = subnet.path(*to.port, from.port->info.lid);
  if (!there || !back) return std::nullopt;
  const auto pkey = shared_pkey(subnet.pkeys_of(*from.port), subnet.pkeys_of(*to.port),
                                query.has(PathQuery::has_pkey) ? &asked.pkey : nullptr);
  const auto mtu = choose_mtu(query.has(PathQuery::has_mtu) ? asked.mtu : whatever,
                              std::min(there->mtu, back->mtu));
  const auto rate = choose_rate(query.has(PathQuery::has_rate) ? asked.rate : whatever,
                                wire::slower_rate(there->rate, back->rate));
  const auto lifetime = choose_lifetime(
      query.has(PathQuery::has_lifetime) ? asked.lifetime : whatever, packet_lifetime);
  if (!pkey || !mtu || !rate || !lifetime) return std::nullopt;
  const auto given = [&]<class Value>(std::uint64_t component, Value value) {
    return query.has(component) ? value : Value{};
  };
  return wire::PathRecord{.service = given(PathQuery::has_service, asked.service),
                          .destination = to.gid,
                          .source = from.gid,
                          .destination_lid = to.port->info.lid,
                          .source_lid = from.port->info.lid,
                          .flow_label = given(PathQuery::has_flow_label, asked.flow_label),
                          .traffic_class = given(PathQuery::has_traffic_class, asked.traffic_class),
                          .pkey = *pkey,
                          .service_level = given(PathQuery::has_service_level, asked.service_level),
                          .mtu = *mtu,
                          .rate = *rate,
                          .packet_lifetime = *lifetime};
}

}  // namespace

OrRefusal<> select_paths(const ManagedSubnet& managed, Selection& selection) {
  const Query& query = selection.query();
  const auto asked = wire::unpack_from<PathQuery>(query.record);
  const auto given = [&](std::uint64_t component, const auto& value) {
    return query.has(component) ? &value : nullptr;
  };
  const auto sources = ends_with(managed, given(PathQuery::has_source, asked.source),
                                 given(PathQuery::has_source_lid, asked.source_lid));
  const auto destinations = ends_with(managed, given(PathQuery::has_destination, asked.destination),
                                      given(PathQuery::has_destination_lid, asked.destination_lid));
  if (!sources || !destinations) return tl::unexpected(AdministrationStatus::invalid_gid);
  if (sources->size() * destinations->size() > Selection::max_records) {
    return tl::unexpected(AdministrationStatus::no_resources);
  }
  for (const PathEnd& from : *sources) {
    for (const PathEnd& to : *destinations) {
      if (const auto path = path_between(managed.subnet(), from, to, query, asked)) {
        selection.add(wire::pack(*path));
      }
    }
  }
  return {};
}

}  // namespace softhca::subnet
