// Look-ups in a port's tables.
#include "mad/network.hpp"

#include <algorithm>

namespace softhca::mad {

std::optional<std::uint8_t> PortInfo::find_gid(const Gid& gid, GidType preferred) const {
  if (gid.empty()) return std::nullopt;
  std::optional<std::uint8_t> found;
  for (std::size_t index = 0; index < gids.size(); ++index) {
    if (gids[index].gid != gid) continue;
    if (gids[index].type == preferred) return index;
    if (!found) found = index;
  }
  return found;
}

std::optional<std::uint16_t> PortInfo::find_pkey(Pkey pkey) const {
  constexpr std::uint16_t full_member = 0x8000;
  const std::uint16_t partition = raw(pkey) & ~full_member;
  if (partition == 0) return std::nullopt;
  auto row = std::ranges::find(pkeys, static_cast<Pkey>(partition | full_member));
  if (row == pkeys.end()) row = std::ranges::find(pkeys, Pkey{partition});
  if (row == pkeys.end()) return std::nullopt;
  return row - pkeys.begin();
}

Result<MadRoute> route_along(const PortInfo& port, const wire::PathRecord& path,
                             GidType preferred) {
  const auto gid_index = port.find_gid(path.source, preferred);
  if (!gid_index) return refuse(reasons::NoPortForAddress{path.source});
  const auto pkey_index = port.find_pkey(path.pkey);
  if (!pkey_index) return refuse(reasons::InvalidValue{Quantity::pkey, raw(path.pkey)});

  Address address{.port = port.id.number,
                  .lid = port.ethernet() ? Lid{} : path.destination_lid,
                  .service_level = path.service_level,
                  .static_rate = path.rate};
  if (port.ethernet() || path.hop_limit > 1) {
    address.global = GlobalRoute{.destination = path.destination,
                                 .flow_label = path.flow_label,
                                 .source_gid_index = *gid_index,
                                 .hop_limit = path.hop_limit,
                                 .traffic_class = path.traffic_class};
  }
  return MadRoute{.adapter = port.id.adapter, .address = address, .pkey_index = *pkey_index};
}

const PortInfo& Network::port(PortId id) const {
  return *std::ranges::find(ports(), id, &PortInfo::id);
}

}  // namespace softhca::mad
