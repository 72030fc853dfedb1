// A DC initiator's path and destination, which its requester changes.
#pragma once

#include "adapter/records.hpp"
#include "transport/dc/requester.hpp"

namespace softhca::engine {

/// For the holder of the QP's sending lock. Nobody else uses an initiator's path or receiving half.
class DcPeer final : public transport::dc::Peer {
 public:
  explicit DcPeer(adapter::QpRecord& qp) : qp_(qp) {}

  [[nodiscard]] bool is(const transport::DatagramTarget& target) const override {
    return qp_.receiving.rc.established && target.qp == qp_.destination &&
           target.address == qp_.path().address;
  }

  void connect(const transport::DatagramTarget& target, Psn psn) override {
    qp_.paths[0].address = target.address;
    qp_.destination = target.qp;
    qp_.sending.route.forget();
    qp_.receiving.rc = {.expected_psn = psn, .established = true};
  }

 private:
  adapter::QpRecord& qp_;
};

}  // namespace softhca::engine
