// The daemon's management agents: those of the subnet, and the connection manager behind rdma_cm.
#pragma once

#include "abi/ucma/device.hpp"
#include "subnet/subnet_services.hpp"

namespace softhca::daemon {

class Management {
 public:
  Management(engine::Core& core, std::unique_ptr<mad::MadLayer> mads, cm::HostTables& host,
             std::uint64_t seed)
      : mads_(std::move(mads)), subnet_(core, *mads_), rdma_cm_(*mads_, host, seed) {
    mads_->serve(wire::MadClass::connection_management,
                 [this](const mad::MadRoute& back, const wire::Mad& mad) {
                   rdma_cm_.cm().receive(back, mad);
                 });
  }

  [[nodiscard]] mad::MadLayer& mads() { return *mads_; }
  [[nodiscard]] subnet::SubnetServices& subnet() { return subnet_; }
  [[nodiscard]] ucma::Device& rdma_cm() { return rdma_cm_; }

  /// Sends a virtual function's disconnects and leaves, which take some steps to go out.
  void prepare_removal(std::uint32_t adapter) {
    rdma_cm_.cm().remove_adapter(adapter);
    subnet_.leave_groups(adapter);
  }

  Instant step(Instant now) {
    // Timers send datagrams, and datagrams set timers.
    rdma_cm_.cm().step(now);
    const Instant deadline = subnet_.step(now);
    return std::min(deadline, rdma_cm_.cm().next_deadline());
  }

 private:
  std::unique_ptr<mad::MadLayer> mads_;
  subnet::SubnetServices subnet_;
  ucma::Device rdma_cm_;
};

}  // namespace softhca::daemon
