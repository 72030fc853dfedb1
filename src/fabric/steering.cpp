#include "fabric/steering.hpp"

#include <net/ethernet.h>
#include <netinet/in.h>

#include "base/big_endian.hpp"
#include "wire/headers.hpp"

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

/// A frame that only leaves the port still loops back to the port's normal rules.
void steer_in_port(AdapterState& adapter, PortNumber port, const FlowFields& frame, bool arrives,
                   const std::function<void(const Recipient&)>& visit) {
  const std::span flows(adapter.steering.flows.data(), adapter.steering.used.load());
  const auto applies = [&](const adapter::FlowRecord& flow) {
    return flow.qp.load() != 0 && flow.rule.port == port;
  };
  std::uint32_t best = UINT32_MAX;
  for (const adapter::FlowRecord& flow : flows) {
    if (applies(flow) && !flow.rule.dont_trap) {
      best = std::min(best, rank_of(flow.rule, frame, arrives).value_or(UINT32_MAX));
    }
  }
  std::vector<std::uint32_t> served;
  for (const adapter::FlowRecord& flow : flows) {
    const std::uint32_t qp = flow.qp.load();
    if (!applies(flow) || std::ranges::find(served, qp) != served.end()) continue;
    const auto rank = rank_of(flow.rule, frame, arrives);
    if (flow.rule.kind == FlowKind::sniffer || (rank && *rank <= best)) {
      served.push_back(qp);
      visit({&adapter, qp, port});
    }
  }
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

FlowFields fields_of(ByteView headers) {
  FlowFields fields{.destination_mac = load<Mac>(headers.data()),
                    .source_mac = load<Mac>(&headers[ETH_ALEN]),
                    .ether_type = load<Be16>(&headers[2 * std::size_t{ETH_ALEN}]).get()};
  ByteView rest = headers.subspan(wire::ethernet_header_size);
  if (fields.ether_type == ETHERTYPE_VLAN && rest.size() >= 4) {
    fields.vlan_tag = load<Be16>(rest.data()).get();
    fields.ether_type = load<Be16>(&rest[2]).get();
    rest = rest.subspan(4);
  }
  if (fields.ether_type != ETHERTYPE_IP || rest.size() < wire::ipv4_header_size) return fields;
  fields.ip_protocol = load<std::uint8_t>(&rest[9]);
  fields.source_ip = load<Be32>(&rest[12]).get();
  fields.destination_ip = load<Be32>(&rest[16]).get();
  const std::size_t ports = std::size_t{4} * (load<std::uint8_t>(rest.data()) & 0xf);
  if ((fields.ip_protocol == IPPROTO_TCP || fields.ip_protocol == IPPROTO_UDP) &&
      rest.size() >= ports + 4) {
    fields.source_port = load<Be16>(&rest[ports]).get();
    fields.destination_port = load<Be16>(&rest[ports + 2]).get();
  }
  return fields;
}

void steer(const adapter::SharedFabric& fabric, AdapterState& from, PortNumber port,
           const FlowFields& frame, const std::function<void(const Recipient&)>& visit) {
  bool known = false;
  for_each_live_port(fabric, [&](AdapterState&, PortNumber, const Mac& mac) {
    known = known || mac == frame.destination_mac;
  });
  // The switch floods what is not for one of its ports.
  for_each_live_port(fabric, [&](AdapterState& adapter, PortNumber number, const Mac& mac) {
    const bool sender = &adapter == &from && number == port;
    const bool arrives = known ? mac == frame.destination_mac : !sender;
    if (arrives || sender) steer_in_port(adapter, number, frame, arrives, visit);
  });
}

}  // namespace softhca::fabric
