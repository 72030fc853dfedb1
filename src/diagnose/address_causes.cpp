// Address vectors that lead nowhere: LIDs, GIDs and their indices.
#include "base/host_names.hpp"
#include "diagnose/causes.hpp"

namespace softhca::daemon {
namespace {

std::string row_text(const GidEntry& row) {
  if (row.type == GidType::infiniband) return explain::text_of(row.gid);
  return say("{} (RoCE {})", {row.gid, row.type == GidType::roce_v1 ? "v1" : "v2"});
}

std::string_view inactivity_of(const adapter::Port& port) {
  return port.link().state == wire::PortState::down
             ? "is down"
             : "has a link, and waits for a subnet manager to make it active";
}

Lines gid_table(const adapter::Adapter& adapter, const adapter::Port& port) {
  constexpr std::size_t most_rows = 8;
  Lines lines{say("the GID table of {}:", {port_name(adapter, port.number())})};
  std::size_t rows = 0;
  for (std::size_t index = 0; index < port.gids().size(); ++index) {
    if (port.gids()[index].gid.empty() || ++rows > most_rows) continue;
    lines.push_back(say("  index {}: {}", {index, row_text(port.gids()[index])}));
  }
  if (rows > most_rows) lines.push_back(say("  and {} more", {rows - most_rows}));
  return lines;
}

/// The index that suits the destination best, and then the table.
Lines working_index(const adapter::Adapter& adapter, const adapter::Port& port,
                    const Address& address, GidType type = GidType::roce_v2) {
  const Gid destination = address.global.value_or(GlobalRoute{}).destination;
  const auto rank = [&](const GidEntry& row) {
    return std::tuple(!row.gid.empty(), row.gid == destination,
                      row.gid.ipv4() == (destination.ipv4() || destination.empty()),
                      row.type == type);
  };
  const auto best = std::ranges::max_element(port.gids(), {}, rank);
  if (best->gid.empty()) return {"the port has no GID: the machine has no address for it"};
  Lines lines{say("ah_attr.grh.sgid_index {} would work", {best - port.gids().begin()})};
  append(lines, gid_table(adapter, port));
  return lines;
}

/// Empty unless a port has lost a GID that `matches`.
Lines removal_of(const Scene& scene, auto matches) {
  const auto& removed = scene.removed_gids();
  const auto found = std::find_if(removed.rbegin(), removed.rend(), matches);
  if (found == removed.rend()) return {};
  return {say("{} had the address {} at index {}, until that was removed from its interface {}",
              {port_name(scene.core().adapters()[found->adapter], found->port),
               explain::address_text(found->gid), found->index, scene.ago(found->when)})};
}

Lines with(std::string first, const Lines& rest) {
  Lines lines{std::move(first)};
  append(lines, rest);
  return lines;
}

Lines no_infiniband_route(const Scene& scene, const Address& address,
                          const std::optional<Qp>& target) {
  Lines lids;
  for (adapter::Adapter& adapter : scene.core().adapters()) {
    for (const adapter::Port& port : adapter.ports()) {
      if (port.ethernet() || !adapter.present()) continue;
      const std::string name = port_name(adapter, port.number());
      lids.push_back(say("{} for {}", {port.record().lid, name}));
      if (address.lid == Lid{} || port.record().lid != address.lid) continue;
      if (!port.up()) {
        return {
            say("ah_attr.dlid {} is port {}, which {}", {address.lid, name, inactivity_of(port)})};
      }
      if (!address.global || address.global->destination == port.gids()[0].gid) {
        return {say("ah_attr.dlid {} is port {}, and the subnet has no route there",
                    {address.lid, name})};
      }
      return {say("ah_attr.dlid {} is port {}, but ah_attr.grh.dgid is {}",
                  {address.lid, name, address.global->destination}),
              say("that port's GID is {}; within a subnet is_global may also be 0",
                  {port.gids()[0].gid})};
    }
  }
  Lines lines{address.lid == Lid{}
                  ? "ah_attr.dlid is 0, and InfiniBand delivers by LID"
                  : say("ah_attr.dlid is {}, and no port has that LID", {address.lid})};
  const PortNumber number = target ? target->record().port() : 0;
  const Lid lid = number != 0 ? target->adapter().state().port(number).lid : Lid{};
  if (lid == Lid{}) {
    lines.push_back("the LIDs are " + list_of(lids));
    return lines;
  }
  lines.push_back(say("{} is on {}, whose LID is {}: pass that on from ibv_query_port",
                      {scene.who(*target), port_name(target->adapter(), number), lid}));
  if (__builtin_bswap16(raw(lid)) == raw(address.lid)) {
    lines.emplace_back("the LID is byte-swapped: only one side converts it");
  }
  return lines;
}

Lines no_ethernet_route(const Scene& scene, adapter::Adapter& adapter, const adapter::Port& from,
                        const Address& address, const std::optional<Qp>& target) {
  const GlobalRoute global = address.global.value_or(GlobalRoute{});
  const GidEntry& source = from.gids()[global.source_gid_index % from.gids().size()];
  for (adapter::Adapter& other : scene.core().adapters()) {
    for (const adapter::Port& port : other.ports()) {
      const auto row = std::ranges::find(port.gids(), global.destination, &GidEntry::gid);
      if (global.destination.empty() || row == port.gids().end()) continue;
      if (target && &target->adapter() != &other) continue;
      const std::string name = port_name(other, port.number());
      const std::string owner = say("ah_attr.grh.dgid {} is port {}", {global.destination, name});
      if (!port.up()) return {owner + ", which is down"};
      if (!port.ethernet()) return {owner + ", which is InfiniBand, and this port is Ethernet"};
      const auto speaks_it = [&](const GidEntry& one) {
        return one.gid == global.destination && one.type == source.type;
      };
      if (std::ranges::none_of(port.gids(), speaks_it)) {
        Lines lines{
            say("ah_attr.grh.sgid_index {} is {}, and port {} has ah_attr.grh.dgid only as {}",
                {global.source_gid_index, row_text(source), name, row_text(*row)}),
            "both ends must use the same version of RoCE"};
        if (std::ranges::any_of(from.gids(), [&](const GidEntry& own) {
              return !own.gid.empty() && own.type == row->type;
            })) {
          append(lines, working_index(adapter, from, address, row->type));
        }
        return lines;
      }
      return with(say("{}, which ah_attr.grh.sgid_index {}, {}, does not reach",
                      {owner, global.source_gid_index, row_text(source)}),
                  working_index(adapter, from, address));
    }
  }
  Lines lines{
      say("ah_attr.grh.dgid is {}, and no port of this fabric has that GID", {global.destination})};
  append(lines, removal_of(scene, [&](const Scene::RemovedGid& row) {
           return row.gid == global.destination;
         }));
  if (lines.size() > 1) return lines;
  const auto port = target ? target->adapter().port(target->record().port()) : adapter.port(0);
  if (!port) return lines;
  lines.push_back(
      say("if the peer is {}, it has to pass on a GID from ibv_query_gid", {scene.who(*target)}));
  append(lines, gid_table(target->adapter(), **port));
  return lines;
}

}  // namespace

std::string silent_host_cause(const Scene& scene, reasons::HostSilent silent) {
  const std::string_view host = host_of_device(scene.core().adapters()[silent.adapter].name());
  return say(silent.frozen ? "{} is frozen; 'softhca host {} resume' lets it go on"
                           : "{} has crashed; 'softhca host {} boot' brings it back",
             {host, host});
}

Lines address_cause(const Scene& scene, adapter::Adapter& adapter, const Address& address,
                    const Reason& reason, Qpn target) {
  using namespace reasons;
  const auto found = adapter.port(address.port);
  if (!found) return {};
  const adapter::Port& port = **found;
  const std::string name = port_name(adapter, address.port);
  const GlobalRoute global = address.global.value_or(GlobalRoute{});
  const std::uint8_t index = global.source_gid_index;
  const auto above = reason.as<AboveLimit>();
  const auto invalid = reason.as<InvalidValue>();

  if (const auto silent = reason.as<HostSilent>()) return {silent_host_cause(scene, *silent)};
  if (reason.is<PortDown>()) return {say("port {} {}", {name, inactivity_of(port)})};
  if (reason.is<GrhRequired>() && adapter.state().closed_network) {
    return {
        say("ah_attr.is_global is 0, and {} finds its peers by GID alone: set it to 1, and "
            "ah_attr.grh.dgid to the peer's GID 0",
            {name})};
  }
  if (reason.is<GrhRequired>()) {
    return with(say("ah_attr.is_global is 0, and {} is RoCE, which needs a GRH: set it to 1, and "
                    "fill in ah_attr.grh",
                    {name}),
                working_index(adapter, port, address));
  }
  if (reason.is<EmptyGidEntry>() || (above && above->what == Quantity::gid_index)) {
    Lines lines = removal_of(scene, [&](const Scene::RemovedGid& row) {
      return row.adapter == adapter.state().index && row.port == address.port && row.index == index;
    });
    append(lines, working_index(adapter, port, address));
    return with(say("ah_attr.grh.sgid_index is {}, and {} has no GID there", {index, name}), lines);
  }
  if (invalid && invalid->what == Quantity::gid_family) {
    if (global.destination.empty()) {
      return with("ah_attr.grh.dgid is all zeros: the peer has passed on no GID, or an empty row",
                  gid_table(adapter, port));
    }
    return with(say("ah_attr.grh.sgid_index {} is {}, and dgid {} is of the other IP version",
                    {index, row_text(port.gids()[index % port.gids().size()]), global.destination}),
                working_index(adapter, port, address));
  }
  if (reason.is<NotListening>() || reason.is<NotRoceV2>()) {
    Lines lines = no_ethernet_route(scene, adapter, port, address, scene.find(target));
    lines.insert(lines.begin() + 1, describe(reason));
    return lines;
  }
  if (!reason.is<NoRoute>()) return {};
  return port.ethernet() ? no_ethernet_route(scene, adapter, port, address, scene.find(target))
                         : no_infiniband_route(scene, address, scene.find(target));
}

}  // namespace softhca::daemon
