#include "host/own_interface.hpp"

#include <net/if.h>

#include "host/machine_addresses.hpp"

namespace softhca::host {

std::vector<GidEntry> own_gids(HostNumber host, bool has_namespaces) {
  const Mac mac = mac_of(host);
  const HostPrefix& prefix = has_namespaces ? isolated_prefix : loopback_prefix;
  HostAddress link_local{{.mac = mac}};
  (has_namespaces ? own_interface : "lo").copy(link_local.entry.interface.data(), 15);
  HostAddress ipv4 = link_local;
  link_local.entry.gid.bytes = {0xfe, 0x80,   0,      0,    0,    0,      0,      0,
                                0,    mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]};
  ipv4.entry.gid.bytes = {0, 0, 0,    0,    0,         0,         0,         0,
                          0, 0, 0xff, 0xff, prefix[0], prefix[1], prefix[2], raw(host)};
  return gid_table({link_local, ipv4}, {});
}

unsigned interface_index(std::string_view device, const GidEntry& row) {
  const bool is_own = !host_of_device(device).empty() && row.interface.data() == own_interface;
  return is_own ? own_interface_index : ::if_nametoindex(row.interface.data());
}

}  // namespace softhca::host
