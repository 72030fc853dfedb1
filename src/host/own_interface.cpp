#include "host/own_interface.hpp"

#include <net/if.h>

#include "base/addresses.hpp"
#include "host/machine_addresses.hpp"

namespace softhca::host {

std::vector<GidEntry> own_gids(HostNumber host, bool has_namespaces) {
  const Mac mac = mac_of(host);
  const HostPrefix& prefix = has_namespaces ? isolated_prefix : loopback_prefix;
  HostAddress link_local{{.mac = mac}};
  (has_namespaces ? own_interface : "lo").copy(link_local.entry.interface.data(), 15);
  HostAddress ipv4 = link_local;
  link_local.entry.gid = link_local_of(mac);
  ipv4.entry.gid = mapped({prefix[0], prefix[1], prefix[2], raw(host)});
  return gid_table({link_local, ipv4}, {});
}

unsigned interface_index(std::string_view device, const GidEntry& row) {
  const bool is_own = !host_of_device(device).empty() && row.interface.data() == own_interface;
  return is_own ? own_interface_index : ::if_nametoindex(row.interface.data());
}

}  // namespace softhca::host
