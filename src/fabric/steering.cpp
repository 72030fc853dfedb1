#include "fabric/steering.hpp"

#include <netinet/in.h>

#include "base/big_endian.hpp"

namespace softhca::fabric {
namespace {

static_assert(std::has_unique_object_representations_v<FlowFields>);

bool matches(const FlowRule& rule, const FlowFields& frame) {
  for (std::size_t i = 0; i < sizeof frame; ++i) {
    const std::byte differing = bytes_in(frame)[i] ^ bytes_in(rule.value)[i];
    if ((differing & bytes_in(rule.mask)[i]) != std::byte{}) return false;
  }
  return true;
}

/// Of the rules that match and trap, those of the lowest rank take the frame.
std::optional<std::uint32_t> rank_of(const FlowRule& rule, const FlowFields& frame, bool arrives) {
  constexpr std::uint32_t after_normal = 1U << 16;
  if (rule.kind == FlowKind::normal) {
    return matches(rule, frame) ? std::optional<std::uint32_t>(rule.priority) : std::nullopt;
  }
  if (!arrives) return std::nullopt;
  if (rule.kind == FlowKind::multicast_default && is_multicast(frame.destination_mac)) {
    return after_normal;
  }
  return rule.kind == FlowKind::all_default ? std::optional(after_normal + 1) : std::nullopt;
}

/// Each bit that is set adds the 32 bits of the key that start at its place.
std::uint32_t toeplitz(const adapter::ReceiveHash& hash, ByteView addresses, ByteView ports) {
  std::uint32_t sum = 0;
  std::size_t at = 0;
  unsigned omitted = hash.omitted;
  for (const ByteView part :
       {addresses.first(addresses.size() / 2), addresses.last(addresses.size() / 2),
        ports.first(ports.size() / 2), ports.last(ports.size() / 2)}) {
    if ((std::exchange(omitted, omitted >> 1) & 1) != 0) continue;
    for (const std::byte byte : part) {
      const std::uint64_t window =
          std::uint64_t{load<Be32>(&bytes_in(hash.key)[at]).get()} << 8 | hash.key[at + 4];
      for (unsigned bit = 0; bit < 8; ++bit) {
        if ((std::to_integer<unsigned>(byte) << bit & 0x80) != 0)
          sum ^= static_cast<std::uint32_t>(window >> (8 - bit));
      }
      ++at;
    }
  }
  return sum;
}

/// 0 for what is not hashed.
std::uint32_t hash_of(const adapter::ReceiveHash& hash, const wire::IpHeaders& ip) {
  if (!(ip.version == wire::IpHeaders::Version::v4 ? hash.ipv4 : hash.ipv6)) return 0;
  const bool by_ports = ip.protocol == IPPROTO_TCP ? hash.tcp : hash.udp;
  return toeplitz(hash, ip.addresses, by_ports ? ip.ports : ByteView());
}

/// A frame that only leaves the port still loops back to the port's normal rules. Says whether a
/// rule has trapped it.
bool steer_in_port(AdapterState& adapter, PortNumber port, const Frame& frame, bool arrives,
                   const std::function<void(const Recipient&)>& visit) {
  const std::span flows(adapter.steering.flows.data(), adapter.steering.used.load());
  const auto applies = [&](const adapter::FlowRecord& flow) {
    return flow.qp.load() != 0 && flow.rule.port == port;
  };
  std::uint32_t best = UINT32_MAX;
  for (const adapter::FlowRecord& flow : flows) {
    if (applies(flow) && !flow.rule.dont_trap) {
      best = std::min(best, rank_of(flow.rule, frame.fields, arrives).value_or(UINT32_MAX));
    }
  }
  std::vector<std::uint32_t> served;
  for (const adapter::FlowRecord& flow : flows) {
    const std::uint32_t qp = flow.qp.load();
    if (!applies(flow) || std::ranges::find(served, qp) != served.end()) continue;
    const auto rank = rank_of(flow.rule, frame.fields, arrives);
    if (flow.rule.kind == FlowKind::sniffer || (rank && *rank <= best)) {
      served.push_back(qp);
      // An RSS QP that is not ready refuses the frame itself.
      const bool spreads =
          flow.spreading.count != 0 && adapter.qp(qp).connection.state.load() == QpState::rtr;
      const auto& rows = adapter.steering.spreading_rows;
      const std::uint32_t hash = spreads ? hash_of(flow.spreading.hash, frame.ip) : 0;
      const std::uint32_t row = flow.spreading.first + (hash & (flow.spreading.count - 1));
      visit({&adapter, spreads ? rows[row % rows.size()] : qp, port, hash});
    }
  }
  return best != UINT32_MAX;
}

template <class Visitor>
void for_each_live_port(const adapter::SharedFabric& fabric, Visitor visit) {
  for (AdapterState& adapter : fabric.adapters()) {
    for (PortNumber number = 1; number <= adapter.port_count; ++number) {
      const adapter::PortRecord& port = adapter.port(number);
      if (port.link_layer == LinkLayer::ethernet && port.up) visit(adapter, number, port.mac);
    }
  }
}

}  // namespace

Frame::Frame(ByteView start, const wire::IpHeaders& headers, LinkLayer link_layer)
    : ip(headers), fields{.ether_type = ip.ether_type, .vlan_tag = ip.vlan_tag} {
  if (link_layer == LinkLayer::ethernet) {
    fields.destination_mac = load<Mac>(start.data());
    fields.source_mac = load<Mac>(&start[sizeof(Mac)]);
  }
  fields.ip_protocol = ip.protocol;
  if (ip.version == wire::IpHeaders::Version::v4) {
    fields.source_ip = load<Be32>(ip.addresses.data()).get();
    fields.destination_ip = load<Be32>(&ip.addresses[4]).get();
    fields.traffic_class = load<std::uint8_t>(&start[ip.begin + 1]);
    fields.hop_limit = load<std::uint8_t>(&start[ip.begin + 8]);
  } else if (ip.version == wire::IpHeaders::Version::v6) {
    const std::uint32_t first_word = load<Be32>(&start[ip.begin]).get();
    fields.source_ipv6 = load<Gid>(ip.addresses.data());
    fields.destination_ipv6 = load<Gid>(&ip.addresses[sizeof(Gid)]);
    fields.flow_label = first_word & 0xfffff;
    fields.traffic_class = first_word >> 20 & 0xff;
    fields.hop_limit = load<std::uint8_t>(&start[ip.begin + 7]);
  }
  if (!ip.ports.empty()) {
    fields.source_port = load<Be16>(ip.ports.data()).get();
    fields.destination_port = load<Be16>(&ip.ports[2]).get();
  }
}

void steer(const Recipient& interface, const Frame& datagram,
           const std::function<void(const Recipient&)>& visit) {
  if (!steer_in_port(*interface.adapter, interface.port, datagram, true, visit)) visit(interface);
}

void steer(const adapter::SharedFabric& fabric, AdapterState& from, PortNumber port,
           const Frame& frame, const std::function<void(const Recipient&)>& visit) {
  bool known = false;
  for_each_live_port(fabric, [&](AdapterState&, PortNumber, const Mac& mac) {
    known = known || mac == frame.fields.destination_mac;
  });
  // The switch floods what is not for one of its ports.
  for_each_live_port(fabric, [&](AdapterState& adapter, PortNumber number, const Mac& mac) {
    const bool sender = &adapter == &from && number == port;
    const bool arrives = known ? mac == frame.fields.destination_mac : !sender;
    if (arrives || sender) steer_in_port(adapter, number, frame, arrives, visit);
  });
}

}  // namespace softhca::fabric
