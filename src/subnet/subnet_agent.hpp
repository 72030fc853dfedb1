// The subnet management agent of every InfiniBand port and switch: it answers SMPs, under the
// protection of the M_Key, and sends traps until the manager represses them.
#pragma once

#include "subnet/mad_forwarder.hpp"

namespace softhca::subnet {

/// What the built-in manager says of itself.
wire::ManagerInfo builtin_manager_info(fabric::Subnet& subnet, const fabric::SubnetPort& end_port,
                                       Instant now);

class SubnetAgent {
 public:
  SubnetAgent(fabric::Subnet& subnet, MadForwarder& forwarder);
  SubnetAgent(const SubnetAgent&) = delete;
  SubnetAgent& operator=(const SubnetAgent&) = delete;
  ~SubnetAgent() { subnet_.on_trap = nullptr; }

  /// False if the SMP is not for the agent, but for a manager or a tool at its port.
  bool receive(const MadAddress& back, wire::Mad smp, Instant now);
  /// Sends the traps that are due. Returns the next deadline.
  Instant step(Instant now);

 private:
  struct Pending {
    std::uint64_t transaction = 0;
    Instant due;
    int times_sent = 0;
  };

  void send_trap(PortAddress end_port, wire::Trap trap, std::uint64_t transaction);

  fabric::Subnet& subnet_;
  MadForwarder& forwarder_;
  std::map<std::pair<PortAddress, wire::Trap>, Pending> traps_;
  std::uint32_t last_transaction_ = 0;
};

}  // namespace softhca::subnet
