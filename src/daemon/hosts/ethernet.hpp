// The IP network of hosts that have namespaces: a bridge, and a veth pair from it to each.
#pragma once

#include <span>

#include "base/host_names.hpp"
#include "daemon/hosts/namespaces.hpp"

namespace softhca::daemon {

Outcome<> make_bridge(const CommonNamespaces& common);

/// Gives the host its interface and its address.
Outcome<> plug_in(const CommonNamespaces& common, const HostNamespaces& spaces, HostNumber host);
/// Takes the interface away. The other hosts notice nothing but silence.
Outcome<> unplug(const CommonNamespaces& common, HostNumber host);

struct Neighbour {
  HostNumber host{};
  bool reachable = true;
};

/// Writes permanent entries into the host's neighbour table. Linux does not count those against its
/// limit of 1,024 for the whole machine, which about 32 hosts would reach.
Outcome<> set_neighbours(const HostNamespaces& spaces, HostNumber host,
                         std::span<const Neighbour> neighbours);

/// Whether this machine lets hosts have namespaces. It makes one such host, and drops it again.
Outcome<> try_namespaces();

}  // namespace softhca::daemon
