#include "daemon/hosts/ethernet.hpp"

#include <linux/rtnetlink.h>
#include <linux/veth.h>
#include <net/if.h>
#include <sys/socket.h>

#include "abi/netlink/attributes.hpp"
#include "base/packing.hpp"
#include "host/own_interface.hpp"

namespace softhca::daemon {
namespace {

constexpr int loopback_index = 1, bridge_index = 2;
constexpr std::uint8_t prefix_length = 24;

/// It differs from that of the pair's other end, or Linux would take a second to see the carrier.
int bridge_port_of(HostNumber host) { return 1000 + raw(host); }

std::array<std::uint8_t, 4> ipv4_of(HostNumber host) {
  return {isolated_prefix[0], isolated_prefix[1], isolated_prefix[2], raw(host)};
}

Bytes with_attributes(const auto& fixed, const netlink::Attributes& attributes) {
  Bytes bytes = to_bytes(fixed);
  append_bytes(bytes, attributes.bytes());
  return bytes;
}

ifinfomsg link_up(int index) {
  return {.ifi_index = index, .ifi_flags = IFF_UP, .ifi_change = IFF_UP};
}

/// rtnetlink requests, which go to the kernel in one datagram.
class RouteRequests {
 public:
  RouteRequests& add(std::uint16_t type, std::uint16_t flags, const auto& fixed,
                     const netlink::Attributes& attributes = {}) {
    const Bytes body = with_attributes(fixed, attributes);
    const nlmsghdr header{.nlmsg_len = static_cast<std::uint32_t>(sizeof header + body.size()),
                          .nlmsg_type = type,
                          .nlmsg_flags = static_cast<std::uint16_t>(NLM_F_REQUEST | flags)};
    append_bytes(bytes_, bytes_in(header));
    append_bytes(bytes_, body);
    return *this;
  }

  /// The kernel has carried them out when `send` returns, and answers only those that fail.
  [[nodiscard]] Outcome<> send(const UniqueFd& socket, const char* what) const {
    if (bytes_.empty()) return {};
    int error = ::send(socket.get(), bytes_.data(), bytes_.size(), 0) < 0 ? errno : 0;
    struct {
      nlmsghdr header;
      nlmsgerr failure;
    } answer{};
    while (::recv(socket.get(), &answer, sizeof answer, MSG_DONTWAIT) > 0) {
      if (error == 0) error = -answer.failure.error;
    }
    return error == 0 ? Outcome<>{} : cannot("set up the hosts'", what, error);
  }

 private:
  Bytes bytes_;
};

}  // namespace

Outcome<> make_bridge(const CommonNamespaces& common) {
  return RouteRequests()
      .add(RTM_NEWLINK, NLM_F_CREATE, link_up(bridge_index),
           netlink::Attributes().nest(IFLA_LINKINFO,
                                      netlink::Attributes().add_text(IFLA_INFO_KIND, "bridge")))
      .send(common.netlink, "bridge");
}

Outcome<> plug_in(const CommonNamespaces& common, const HostNamespaces& spaces, HostNumber host) {
  using netlink::Attributes;
  const Bytes far_end =
      with_attributes(ifinfomsg{.ifi_index = host::own_interface_index},
                      Attributes()
                          .add_text(IFLA_IFNAME, host::own_interface)
                          .add(IFLA_ADDRESS, bytes_in(mac_of(host)))
                          .add_u32(IFLA_MTU, host::own_interface_mtu)
                          .add_u32(IFLA_NET_NS_FD, spaces.of[HostNamespaces::network].get()));
  const Attributes pair = Attributes()
                              .add_text(IFLA_INFO_KIND, "veth")
                              .nest(IFLA_INFO_DATA, Attributes().add(VETH_INFO_PEER, far_end));
  SOFTHCA_TRY(RouteRequests()
                  .add(RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, link_up(bridge_port_of(host)),
                       Attributes()
                           .add_u32(IFLA_MTU, host::own_interface_mtu)
                           .add_u32(IFLA_MASTER, bridge_index)
                           .nest(IFLA_LINKINFO, pair))
                  .send(common.netlink, "veth"));
  const ifaddrmsg address{.ifa_family = AF_INET,
                          .ifa_prefixlen = prefix_length,
                          .ifa_index = host::own_interface_index};
  return RouteRequests()
      .add(RTM_NEWLINK, 0, link_up(loopback_index))
      .add(RTM_NEWLINK, 0, link_up(host::own_interface_index))
      .add(RTM_NEWADDR, NLM_F_CREATE, address,
           Attributes()
               .add(IFA_LOCAL, bytes_in(ipv4_of(host)))
               .add(IFA_BROADCAST, bytes_in(ipv4_of(HostNumber{UINT8_MAX}))))
      .send(spaces.netlink, "address");
}

Outcome<> unplug(const CommonNamespaces& common, HostNumber host) {
  return RouteRequests()
      .add(RTM_DELLINK, 0, ifinfomsg{.ifi_index = bridge_port_of(host)})
      .send(common.netlink, "veth");
}

Outcome<> set_neighbours(const HostNamespaces& spaces, HostNumber host,
                         std::span<const Neighbour> neighbours) {
  constexpr ndmsg entry{
      .ndm_family = AF_INET, .ndm_ifindex = host::own_interface_index, .ndm_state = NUD_PERMANENT};
  RouteRequests requests;
  for (const auto& [other, reachable] : neighbours) {
    // The bridge drops a frame that is addressed to its own sender.
    requests.add(RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE, entry,
                 netlink::Attributes()
                     .add(NDA_DST, bytes_in(ipv4_of(other)))
                     .add(NDA_LLADDR, bytes_in(mac_of(reachable ? other : host))));
  }
  return requests.send(spaces.netlink, "neighbours");
}

Outcome<> try_namespaces() {
  SOFTHCA_LET(common, make_common_namespaces());
  SOFTHCA_TRY(make_bridge(common));
  SOFTHCA_LET(spaces, make_host_namespaces(common, "/nonexistent", "trial"));
  return plug_in(common, spaces, HostNumber{1});
}

}  // namespace softhca::daemon
