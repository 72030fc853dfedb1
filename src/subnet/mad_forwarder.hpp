// Takes MADs to where they are addressed. Between two adapters they go through QP0 and QP1. A
// switch has no QPs, so a MAD to or from one, and any with a directed route, is carried here.
#pragma once

#include <deque>

#include "fabric/subnet.hpp"
#include "mad/mad_layer.hpp"

namespace softhca::subnet {

using adapter::PortAddress;
using mad::MadLayer;
using mad::MadRoute;
using mad::PortId;

/// The way between a port and a peer's management QP: to the addressee, or back to the sender.
struct MadAddress {
  /// On a switch, the port by which the MAD came in.
  PortAddress local;
  Address address;
  std::uint16_t pkey_index = 0;
  Qpn qp{};
  Qkey qkey = wire::gsi_qkey;
};

struct AddressedMad {
  MadAddress mad_address;
  wire::Mad mad;
};

class MadForwarder {
 public:
  MadForwarder(fabric::Subnet& subnet, MadLayer& mads) : subnet_(subnet), mads_(mads) {}

  /// It may get lost. Refused only if it has a directed route that cannot begin here.
  Result<> send(const MadAddress& mad_address, const wire::Mad& mad);
  /// The next of those that were carried here.
  std::optional<AddressedMad> take();
  [[nodiscard]] bool idle() const { return arrived_.empty(); }

 private:
  /// A directed SMP on its way.
  struct Position {
    PortAddress at;
    Lid sender = permissive_lid;
  };

  /// The physical end port that `local` is, or belongs to.
  [[nodiscard]] PortAddress end_port_of(PortAddress local) const;
  // Through an adapter's QP1, for whichever of its functions. False if the MAD is lost.
  bool leave_adapter(PortAddress from, wire::Mad& mad) const;
  bool enter_adapter(PortAddress& at, wire::Mad& mad) const;

  void send_by_lid(const MadAddress& mad_address, const wire::Mad& mad);
  void carry_by_lid(const MadAddress& mad_address, wire::Mad mad);
  Result<> send_directed(const MadAddress& mad_address, wire::Mad mad);
  /// At the adapter's port that sends it, or that gets it from a switch.
  void record(const MadAddress& mad_address, const wire::Mad& mad, bool inbound) const;
  // These two give false if the SMP is lost.
  bool go_by_lid(Position& position, Lid lid);
  bool go_through(Position& position, PortNumber port, bool first);

  fabric::Subnet& subnet_;
  MadLayer& mads_;
  std::deque<AddressedMad> arrived_;
};

}  // namespace softhca::subnet
