// QP1 on every port of a fabric, QP0 on those of the subnet, and the agents that their datagrams go
// to.
#pragma once

#include <map>

#include "mad/gsi_port.hpp"

namespace softhca::mad {

class MadLayer final : public Network {
 public:
  /// `back` leads to the sender.
  using Agent = std::function<void(const MadRoute& back, const wire::Mad& mad)>;

  static Result<std::unique_ptr<MadLayer>> open(const Fabric& fabric);
  explicit MadLayer(Fabric fabric) : fabric_(std::move(fabric)) {}
  MadLayer(const MadLayer&) = delete;
  MadLayer& operator=(const MadLayer&) = delete;

  /// Call it after virtual functions have been removed, and after they have been made.
  Result<> follow_adapters();

  /// A Get or a Set of a class without an agent is answered as unsupported.
  void serve(wire::MadClass management_class, Agent agent);
  /// Takes the place of that answer, and gets the responses of every class.
  void serve_the_rest(Agent agent) { other_classes_ = std::move(agent); }

  /// Sends what is queued and hands over what has arrived, in turns. Returns the next deadline.
  Instant step(Instant now);
  [[nodiscard]] bool idle() const { return !has_work_; }

  [[nodiscard]] std::span<const PortInfo> ports() const override;
  [[nodiscard]] const fabric::Uplink* uplink() const override;
  [[nodiscard]] Instant now() const override { return fabric_.now(); }
  void send(const MadRoute& route, const wire::Mad& mad) override;
  bool fit_to_route(PortId from, PortId to, wire::PathRecord& path) const override;

  [[nodiscard]] const Fabric& embedded_fabric() const { return fabric_; }
  [[nodiscard]] std::uint64_t datagrams_sent() const { return sent_; }

 private:
  GsiPort* find(PortId id, QpType type);
  std::uint32_t receive_all();
  void dispatch(Datagram& datagram);

  Fabric fabric_;
  std::vector<GsiPort> gsi_ports_;
  std::map<wire::MadClass, Agent> agents_;
  Agent other_classes_;
  bool has_work_ = false;
  std::uint64_t sent_ = 0;
  /// The ports as they were at that count of the fabric's changes.
  mutable std::vector<PortInfo> ports_;
  mutable std::optional<std::uint32_t> seen_topology_;
};

}  // namespace softhca::mad
