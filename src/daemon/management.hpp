// The daemon's management agents: QP1 on every port, and the connection manager behind rdma_cm.
#pragma once

#include "abi/ucma/device.hpp"
#include "management/mad_layer.hpp"

namespace softhca::daemon {

class Management {
 public:
  Management(std::unique_ptr<management::MadLayer> mads, std::uint64_t seed)
      : mads_(std::move(mads)), rdma_cm_(*mads_, seed) {
    mads_->serve(wire::MadClass::connection_management,
                 [this](const management::MadRoute& back, const wire::Mad& mad) {
                   rdma_cm_.cm().receive(back, mad);
                 });
  }

  [[nodiscard]] management::MadLayer& mads() { return *mads_; }
  [[nodiscard]] ucma::Device& rdma_cm() { return rdma_cm_; }

  Instant step(Instant now) {
    // Timers send datagrams, and datagrams set timers.
    rdma_cm_.cm().step(now);
    const Instant deadline = mads_->step(now);
    return std::min(deadline, rdma_cm_.cm().next_deadline());
  }

 private:
  std::unique_ptr<management::MadLayer> mads_;
  ucma::Device rdma_cm_;
};

}  // namespace softhca::daemon
