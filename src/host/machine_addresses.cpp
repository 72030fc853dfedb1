#include "host/machine_addresses.hpp"

#include <ifaddrs.h>
#include <linux/if_vlan.h>
#include <linux/rtnetlink.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netpacket/packet.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <tuple>

#include "base/addresses.hpp"
#include "base/bytes.hpp"
#include "base/result.hpp"

namespace softhca::host {
namespace {

template <class Address>
Address address_in(const ifaddrs& item) {
  return load<Address>(reinterpret_cast<const std::byte*>(item.ifa_addr));
}

int family_of(const ifaddrs& item) {
  return item.ifa_addr != nullptr ? item.ifa_addr->sa_family : AF_UNSPEC;
}

Gid gid_of(const ifaddrs& item) {
  if (family_of(item) == AF_INET6)
    return std::bit_cast<Gid>(address_in<sockaddr_in6>(item).sin6_addr);
  if (family_of(item) != AF_INET) return {};
  return mapped(std::bit_cast<Ipv4>(address_in<sockaddr_in>(item).sin_addr));
}

/// Without an alias's label, as in "eth0:1".
std::string interface_of(const ifaddrs& item) {
  const std::string label = item.ifa_name;
  return label.substr(0, label.find(':'));
}

std::string interface_of_default_route() {
  std::ifstream routes("/proc/net/route");
  std::string interface;
  std::string destination;
  for (std::string rest; routes >> interface >> destination && std::getline(routes, rest);) {
    if (destination == "00000000") return interface;
  }
  return {};
}

std::uint16_t vlan_of(const std::string& interface) {
  // Asking a kernel without the VLAN module would make it load that.
  if (::access("/proc/net/vlan", F_OK) != 0) return no_vlan;
  const UniqueFd socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  vlan_ioctl_args request{.cmd = GET_VLAN_VID_CMD};
  interface.copy(request.device1, sizeof request.device1 - 1);
  if (::ioctl(socket.get(), SIOCGIFVLAN, &request) != 0) return no_vlan;
  return static_cast<std::uint16_t>(request.u.VID);
}

/// All but the GID, from an interface's AF_PACKET item.
HostAddress describe_interface(const ifaddrs& item, const std::string& primary) {
  HostAddress result{.role = InterfaceRole::tunnel};
  const std::string name = interface_of(item);
  name.copy(result.entry.interface.data(), result.entry.interface.size() - 1);
  if (family_of(item) != AF_PACKET) return result;
  const auto link = address_in<sockaddr_ll>(item);
  result.interface_index = link.sll_ifindex;
  if (link.sll_halen != result.entry.mac.size()) return result;
  std::copy_n(link.sll_addr, result.entry.mac.size(), result.entry.mac.begin());
  result.entry.vlan = vlan_of(name);
  result.role = name == primary ? InterfaceRole::primary : InterfaceRole::other;
  if ((item.ifa_flags & IFF_LOOPBACK) != 0) result.role = InterfaceRole::loopback;
  return result;
}

int rank_within_interface(const Gid& gid) {
  if (is_link_local(gid) || gid == std::bit_cast<Gid>(in6addr_loopback)) return 0;
  return gid.ipv4() ? 1 : 2;
}

}  // namespace

Result<std::vector<HostAddress>> read_host_addresses() {
  ifaddrs* items = nullptr;
  if (::getifaddrs(&items) != 0) return refuse_with_errno();
  const std::string primary = interface_of_default_route();
  std::map<std::string, HostAddress> interfaces;
  std::vector<HostAddress> addresses;
  // The list has every interface's own item before any address.
  for (const ifaddrs* item = items; item != nullptr; item = item->ifa_next) {
    if ((item->ifa_flags & IFF_UP) == 0) continue;
    const auto [interface, added] = interfaces.try_emplace(interface_of(*item));
    if (added) interface->second = describe_interface(*item, primary);
    if (const Gid gid = gid_of(*item); !gid.empty()) {
      addresses.emplace_back(interface->second).entry.gid = gid;
    }
  }
  ::freeifaddrs(items);
  return addresses;
}

std::vector<GidEntry> gid_table(std::vector<HostAddress> addresses,
                                std::span<const GidEntry> previous) {
  const auto order = [](const HostAddress& address) {
    return std::tuple(address.role, address.interface_index,
                      rank_within_interface(address.entry.gid));
  };
  std::stable_sort(addresses.begin(), addresses.end(),
                   [&](const auto& a, const auto& b) { return order(a) < order(b); });
  std::vector<GidEntry> wanted;
  for (HostAddress& address : addresses) {
    for (const GidType type : {GidType::roce_v1, GidType::roce_v2}) {
      address.entry.type = type;
      wanted.push_back(address.entry);
    }
  }

  std::vector<GidEntry> table(previous.begin(), previous.end());
  for (GidEntry& row : table) {
    if (std::find(wanted.begin(), wanted.end(), row) == wanted.end()) row = {};
  }
  table.resize(max_host_gids);
  for (const GidEntry& row : wanted) {
    const auto vacant = std::find(table.begin(), table.end(), GidEntry{});
    if (vacant == table.end()) break;
    if (std::find(table.begin(), table.end(), row) == table.end()) *vacant = row;
  }
  while (!table.empty() && table.back().gid.empty()) table.pop_back();
  return table;
}

std::uint32_t interface_mtu(std::span<const GidEntry> gids) {
  const auto first =
      std::ranges::find_if(gids, [](const GidEntry& row) { return !row.gid.empty(); });
  if (first == gids.end()) return UINT32_MAX;
  const UniqueFd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ifreq request{};
  std::ranges::copy(first->interface, request.ifr_name);
  return ::ioctl(socket.get(), SIOCGIFMTU, &request) == 0 ? request.ifr_mtu : UINT32_MAX;
}

UniqueFd subscribe_to_address_changes() {
  UniqueFd socket(::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE));
  const sockaddr_nl groups{.nl_family = AF_NETLINK,
                           .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
  if (::bind(socket.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups) != 0) {
    return {};
  }
  return socket;
}

void discard_notifications(const UniqueFd& subscription) {
  char unused = 0;
  while (::recv(subscription.get(), &unused, 1, 0) >= 0 || errno == ENOBUFS) {
  }
}

}  // namespace softhca::host
