// All that listens for MADs on a fabric but the connection manager, and which of them gets each.
#pragma once

#include "engine/core.hpp"
#include "subnet/administrator.hpp"
#include "subnet/alias_registrar.hpp"
#include "subnet/membership_client.hpp"
#include "subnet/subnet_agent.hpp"

namespace softhca::subnet {

class SubnetServices {
 public:
  SubnetServices(engine::Core& core, MadLayer& mads);
  SubnetServices(const SubnetServices&) = delete;
  SubnetServices& operator=(const SubnetServices&) = delete;

  [[nodiscard]] engine::Core& core() const { return core_; }
  [[nodiscard]] Clients& clients() { return clients_; }
  /// For a virtual function that is about to be removed.
  void leave_groups(std::uint32_t adapter) {
    memberships_.leave_all(adapter, core_.fabric().adapters()[adapter].physical);
  }

  /// Moves MADs, also through the MAD layer, and runs the timers. Returns the next deadline.
  Instant step(Instant now);

 private:
  void receive(const MadAddress& back, wire::Mad mad, Instant now);
  /// False if it is not for the built-in administrator.
  bool administer(const MadAddress& back, const wire::Mad& mad, Instant now);

  engine::Core& core_;
  MadLayer& mads_;
  MadForwarder forwarder_;
  Rmpp rmpp_;
  Clients clients_;
  MembershipClient memberships_;
  AliasRegistrar aliases_;
  SubnetAgent agent_;
  Administrator administrator_;
};

}  // namespace softhca::subnet
