// One machine's ports on a virtual clock, whose datagrams get lost, repeated and overtaken.
#pragma once

#include <functional>
#include <map>
#include <random>

#include "cm/rdma_cm/rdma_cm.hpp"

namespace softhca::cm {

inline Gid ipv4(std::uint8_t a, std::uint8_t b, std::uint8_t c, std::uint8_t d) {
  return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a, b, c, d}};
}

class LossyNetwork : public Network {
 public:
  /// One adapter for each entry, with one port.
  explicit LossyNetwork(const std::vector<LinkLayer>& links, std::uint64_t seed = 1) : host(seed) {
    for (const Gid& gid : {ipv4(127, 0, 0, 1), loopback_address(Family::ipv6), ipv4(192, 0, 2, 1),
                           ipv4(192, 0, 2, 2)}) {
      host.addresses.push_back({gid, GidType::roce_v1});
      host.addresses.push_back({gid, GidType::roce_v2});
    }
    for (const LinkLayer link : links) {
      const auto number = static_cast<std::uint8_t>(all_ports.size() + 1);
      const bool ethernet = link == LinkLayer::ethernet;
      const GidEntry own{{{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, number}}};
      all_ports.push_back({.id = {number - 1U, 1},
                           .node_guid = Guid{number},
                           .link_layer = link,
                           .active = true,
                           .lid = ethernet ? Lid{} : Lid{number},
                           .mtu = Mtu::bytes_4096,
                           .ack_delay = 15,
                           .gids = ethernet ? host.addresses : std::vector{own},
                           .pkeys = {default_pkey}});
    }
  }

  [[nodiscard]] std::span<const PortInfo> ports() const override { return all_ports; }
  [[nodiscard]] Instant now() const override { return now_; }

  void send(const MadRoute& route, const wire::Mad& mad) override {
    sent.push_back(wire::decode_cm(mad).value().body);
    if (drop && drop(sent.back())) return;
    for (int copies = happens(duplication) ? 2 : 1; copies > 0; --copies) {
      const Duration delay(random() % (max_delay.count() + 1));
      if (!happens(loss)) in_flight_.emplace(now_ + delay, std::pair(reversed(route), mad));
    }
  }

  /// Delivers what is in flight and runs the timers, for so long.
  void run(RdmaCm& cm, Duration time) {
    const Instant end = now_ + time;
    for (;;) {
      const Instant timer = cm.step(now_);
      const Instant arrival = in_flight_.empty() ? never : in_flight_.begin()->first;
      now_ = std::min({timer, arrival, end});
      if (arrival == now_) {
        const auto [back, mad] = in_flight_.extract(in_flight_.begin()).mapped();
        cm.receive(back, mad);
      } else if (timer != now_) {
        return;
      }
    }
  }

  bool happens(double chance) { return static_cast<double>(random() % 1000) < chance * 1000; }

  template <class Message>
  [[nodiscard]] long count() const {
    return std::ranges::count_if(
        sent, [](const wire::CmBody& body) { return std::holds_alternative<Message>(body); });
  }

  HostTables host;
  std::vector<PortInfo> all_ports;
  std::vector<wire::CmBody> sent;
  std::function<bool(const wire::CmBody&)> drop;
  double loss = 0;
  double duplication = 0;
  Duration max_delay{};
  std::mt19937_64 random{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp)

 private:
  /// The route as the receiver sees it.
  [[nodiscard]] MadRoute reversed(const MadRoute& route) const {
    const PortInfo& from = port(route.port());
    if (!route.address.global) {
      const PortInfo& to = *std::ranges::find(all_ports, route.address.lid, &PortInfo::lid);
      return {.adapter = to.id.adapter, .address = {.port = 1, .lid = from.lid}};
    }
    MadRoute back = route;
    back.address.global = {
        .destination = from.gids.at(route.address.global->source_gid_index).gid,
        .source_gid_index = from.find_gid(route.address.global->destination).value()};
    return back;
  }

  std::multimap<Instant, std::pair<MadRoute, wire::Mad>> in_flight_;
  Instant now_{};
};

}  // namespace softhca::cm
