// The choice of ports. An Ethernet port has IP addresses as GIDs; an InfiniBand port stands in for
// all of the machine's addresses with its one GID, as it would with IPoIB.
#include "cm/rdma_cm/resolver.hpp"

#include "base/result.hpp"
#include "cm/rdma_cm/host_tables.hpp"
#include "fabric/routing.hpp"
#include "fabric/uplink.hpp"

namespace softhca::cm {
namespace {

/// Linux's assumption for RoCE: 0.27 s, which makes the acknowledgement timeout 0.54 s.
constexpr std::uint8_t packet_lifetime = 16;
constexpr std::uint8_t ip_hop_limit = 64;
/// The least that gives an InfiniBand packet a GRH.
constexpr std::uint8_t global_hop_limit = 2;
constexpr std::uint32_t flow_label_mask = 0xfffff;

Gid first_gid(const PortInfo& port) { return port.gids.empty() ? Gid{} : port.gids.front().gid; }

/// Of the ports that `fit`: an active one before an inactive one, then Ethernet, then the first.
const PortInfo* best_port(const Network& network, auto fit) {
  const auto rank = [](const PortInfo& port) { return std::pair(port.active, port.ethernet()); };
  const PortInfo* best = nullptr;
  for (const PortInfo& port : network.ports()) {
    if (port.present && fit(port) && (best == nullptr || rank(port) > rank(*best))) best = &port;
  }
  return best;
}

/// Of those that the id's program sees.
const PortInfo* best_own_port(const Network& network, const Id& id, auto fit) {
  return best_port(
      network, [&](const PortInfo& port) { return id.devices.has(port.id.adapter) && fit(port); });
}

/// The functions of an SR-IOV adapter do, and only a GID tells their QP1s apart.
bool shares_lid(const Network& network, const PortInfo& port) {
  return std::ranges::count(network.ports(), port.lid, &PortInfo::lid) > 1;
}

bool serves_space(const PortInfo& port, const Id& id) {
  return id.space != PortSpace::ipoib || !port.ethernet();
}

bool serves_ip(const Id& id, const PortInfo& port, const Gid& address) {
  return port.ethernet() ? port.find_gid(address).has_value() : id.host->has_address(address);
}

/// The GID by which `port` knows a local IP address.
Gid gid_for(const PortInfo& port, const Endpoint& local) {
  if (!port.ethernet()) return first_gid(port);
  const Gid address = local.wildcard_or_loopback()
                          ? loopback_address(local.address.ipv4() ? Family::ipv4 : Family::ipv6)
                          : local.address;
  return port.find_gid(address) ? address : first_gid(port);
}

Pkey pkey_or_default(Pkey pkey) { return pkey == Pkey{} ? default_pkey : pkey; }

/// An address of the group's family to send from; one that peers could answer, if there is one.
Gid multicast_source(const HostTables& host, const Endpoint& group) {
  for (const GidEntry& entry : host.addresses) {
    const Endpoint candidate = ip_endpoint(entry.gid);
    if (candidate.family == group.family && !candidate.loopback() && !candidate.link_local()) {
      return entry.gid;
    }
  }
  return loopback_address(group.family);
}

/// The address that the machine would send from if the port has it, or else a like one.
std::optional<Gid> source_on(const PortInfo& port, const Gid& routed) {
  if (!port.ethernet()) return std::nullopt;
  if (port.find_gid(routed)) return routed;
  const Endpoint wanted = ip_endpoint(routed);
  for (const GidEntry& row : port.gids) {
    const Endpoint own = ip_endpoint(row.gid);
    if (!row.gid.empty() && own.family == wanted.family && own.loopback() == wanted.loopback() &&
        own.link_local() == wanted.link_local()) {
      return row.gid;
    }
  }
  return std::nullopt;
}

Result<Resolution> resolve_remote(const Network& network, const Id& id) {
  const Gid& destination = id.destination.address;
  if (network.uplink() == nullptr) return refuse(reasons::NotListening{destination});
  const auto scope = static_cast<std::uint32_t>(std::max(id.destination.scope, id.source.scope));
  SOFTHCA_LET(routed, network.uplink()->source_towards(destination, scope));
  const Gid wanted = id.source.wildcard() ? routed : id.source.address;
  const auto usable = [&](const PortInfo& port) {
    return port.active && port.ethernet() && serves_space(port, id) &&
           id.devices.has(port.id.adapter) && (!id.attachment || port.id == id.attachment->port);
  };
  const PortInfo* port =
      best_port(network, [&](const PortInfo& one) { return usable(one) && one.find_gid(wanted); });
  if (port == nullptr && id.source.wildcard()) {
    port = best_port(network,
                     [&](const PortInfo& one) { return usable(one) && source_on(one, wanted); });
  }
  const std::optional<Gid> source = port != nullptr ? source_on(*port, wanted) : std::nullopt;
  if (!source || id.source.loopback() > id.destination.loopback()) {
    return refuse(reasons::AddressUnreachable{destination});
  }
  return Resolution{{.port = port->id, .source = *source, .destination = destination}, *source};
}

/// To another of the fabric's hosts, by a kind of port that both have.
Result<Resolution> resolve_peer(const Network& network, const Id& id, const HostTables& peer) {
  const Gid& destination = id.destination.address;
  if (peer.crashed) {
    return refuse(reasons::HostSilent{static_cast<std::uint8_t>(peer.devices.first()), false});
  }
  const auto peers_port = [&](const PortInfo& own) {
    return best_port(network, [&](const PortInfo& port) {
      return peer.devices.has(port.id.adapter) && port.link_layer == own.link_layer && port.active;
    });
  };
  const PortInfo* port = best_own_port(network, id, [&](const PortInfo& own) {
    return (!id.attachment || own.id == id.attachment->port) && serves_space(own, id) &&
           own.active && peers_port(own) != nullptr;
  });
  const auto like = std::ranges::find_if(id.host->addresses, [&](const GidEntry& row) {
    return row.gid.ipv4() == destination.ipv4();
  });
  if (port == nullptr || id.source.loopback() || like == id.host->addresses.end()) {
    return refuse(reasons::AddressUnreachable{destination});
  }
  return Resolution{{.port = port->id,
                     .source = port->ethernet() ? like->gid : first_gid(*port),
                     .destination = port->ethernet() ? destination : first_gid(*peers_port(*port))},
                    like->gid};
}

Result<Resolution> resolve_ip(const Network& network, const Id& id) {
  const Endpoint& destination = id.destination;
  if (const HostTables* peer = id.host->peer_at(destination.address)) {
    return resolve_peer(network, id, *peer);
  }
  if (has_remote_destination(network, id)) return resolve_remote(network, id);
  Endpoint source = id.source;
  if (source.wildcard()) {
    source.address = destination.address;
    if (destination.multicast()) source.address = multicast_source(*id.host, destination);
    if (destination.wildcard()) source.address = loopback_address(destination.family);
  }
  const bool any_port_serves = destination.wildcard_or_loopback() || destination.multicast();
  const auto fits = [&](const PortInfo& port) {
    return (!id.attachment || port.id == id.attachment->port) && serves_space(port, id) &&
           (any_port_serves || serves_ip(id, port, destination.address));
  };
  const PortInfo* port = best_own_port(network, id, fits);
  if (port == nullptr || !port->active)
    return refuse(reasons::AddressUnreachable{destination.address});

  Attachment attachment{.port = port->id, .source = gid_for(*port, source)};
  if (destination.multicast()) {
    attachment.destination = destination.address;
  } else if (destination.wildcard_or_loopback()) {
    attachment.destination = attachment.source;
  } else {
    attachment.destination = gid_for(*port, destination);
  }
  return Resolution{attachment, source.address};
}

bool same_subnet(const Gid& a, const Gid& b) {
  return std::equal(a.bytes.begin(), a.bytes.begin() + 8, b.bytes.begin());
}

Result<Resolution> resolve_infiniband(const Network& network, const Id& id) {
  const Endpoint& destination = id.destination;
  const bool local = destination.wildcard_or_loopback();
  Attachment attachment;
  if (id.attachment) {
    attachment = *id.attachment;
  } else {
    const Pkey pkey = pkey_or_default(destination.pkey);
    const PortInfo* port = best_own_port(network, id, [&](const PortInfo& candidate) {
      return !candidate.ethernet() && candidate.find_pkey(pkey) &&
             (local || destination.multicast() ||
              same_subnet(first_gid(candidate), destination.address));
    });
    if (port == nullptr) return refuse(reasons::NoPortForAddress{destination.address});
    attachment = {.port = port->id, .source = first_gid(*port), .pkey = pkey};
  }
  attachment.destination = local ? attachment.source : destination.address;
  return Resolution{attachment, local && !id.attachment ? loopback_address(Family::infiniband)
                                                        : attachment.source};
}

/// Spreads connections over routes, as the UDP source port is made from it.
std::uint32_t flow_label_of(const Id& id) {
  const std::uint32_t chosen = id.source.flow_info & flow_label_mask;
  return chosen != 0 ? chosen : (id.source.port * 31U + id.destination.port) & flow_label_mask;
}

}  // namespace

bool listens_on_loopback(const Network& network) {
  return network.uplink() != nullptr && ip_endpoint(network.uplink()->address()).loopback();
}

bool has_remote_destination(const Network& network, const Id& id) {
  const Endpoint& end = id.destination;
  if (end.family == Family::infiniband || end.wildcard() || end.multicast() ||
      id.host->has_address(end.address) || id.host->peer_at(end.address) != nullptr)
    return false;
  return !end.loopback() || (end.family == Family::ipv4 && listens_on_loopback(network));
}

Result<Attachment> attach_to_source(const Network& network, const Id& id) {
  const Endpoint& source = id.source;
  const bool native = source.family == Family::infiniband;
  const PortInfo* port = best_own_port(network, id, [&](const PortInfo& candidate) {
    return native ? !candidate.ethernet() && candidate.find_gid(source.address)
                  : serves_space(candidate, id) && serves_ip(id, candidate, source.address);
  });
  if (port == nullptr) {
    if (native || id.host->has_address(source.address)) {
      return refuse(reasons::NoPortForAddress{source.address});
    }
    return refuse(reasons::ForeignAddress{source.address});
  }
  if (!native) return Attachment{.port = port->id, .source = gid_for(*port, source)};
  return Attachment{
      .port = port->id, .source = source.address, .pkey = pkey_or_default(source.pkey)};
}

Result<Resolution> resolve_destination(const Network& network, const Id& id) {
  return id.destination.family == Family::infiniband ? resolve_infiniband(network, id)
                                                     : resolve_ip(network, id);
}

const PortInfo* port_of_listener(const Network& network, std::span<Id* const> holders,
                                 const PortInfo& near, const Gid& address) {
  const auto listens = [&](const PortInfo& port) {
    return port.link_layer == near.link_layer && (!port.ethernet() || port.find_gid(address)) &&
           std::ranges::any_of(holders, [&](const Id* id) {
             return id->listens_on(port.id) &&
                    (id->source.wildcard_or_loopback() || id->source.address == address);
           });
  };
  return listens(near) ? &near : best_port(network, listens);
}

Result<wire::PathRecord> find_path(const Network& network, const Id& id,
                                   const Attachment& attachment) {
  const PortInfo& port = network.port(attachment.port);
  wire::PathRecord path{.service = id.service_of(id.destination),
                        .destination = attachment.destination,
                        .source = attachment.source,
                        .pkey = attachment.pkey,
                        .mtu = port.mtu,
                        .packet_lifetime = packet_lifetime};
  if (port.ethernet()) {
    path.flow_label = flow_label_of(id);
    path.hop_limit = ip_hop_limit;
    path.traffic_class = id.type_of_service;
    if (const std::uint8_t timeout = id.ack_timeout.value_or(0); timeout > 0) {
      path.packet_lifetime = timeout - 1;
    }
    return path;
  }
  const PortInfo* peer = best_port(network, [&](const PortInfo& candidate) {
    return !candidate.ethernet() && candidate.find_gid(path.destination) &&
           candidate.find_pkey(path.pkey);
  });
  if (peer == nullptr || !peer->active || !port.active) {
    return refuse(reasons::NoRoute{.gid = path.destination});
  }
  path.source_lid = port.lid;
  path.destination_lid = peer->lid;
  path.mtu = std::min(port.mtu, peer->mtu);
  path.rate = port.rate;
  const auto own = port.find_pkey(path.pkey);
  const Pkey theirs = peer->pkeys[peer->find_pkey(path.pkey).value_or(0)];
  if (!own || !fabric::partitions_match(port.pkeys[*own], theirs) ||
      !network.fit_to_route(port.id, peer->id, path)) {
    return refuse(reasons::NoRoute{peer->lid, path.destination});
  }
  if (shares_lid(network, port) || shares_lid(network, *peer)) path.hop_limit = global_hop_limit;
  return path;
}

}  // namespace softhca::cm
