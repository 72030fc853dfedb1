// The functions of an SR-IOV adapter have one real QP1 on each port, the physical function's. A
// virtual function's is a proxy, and its management datagrams pass through the real one both ways.
#pragma once

#include "adapter/shared_fabric.hpp"
#include "wire/mad.hpp"

namespace softhca::fabric {

class Tunnel {
 public:
  /// Of any of the adapter's functions.
  Tunnel(const adapter::SharedFabric& fabric, const adapter::AdapterState& function,
         PortNumber port)
      : functions_(fabric.adapters().subspan(function.physical, 1U + function.virtual_functions)),
        port_(port) {}

  /// Null if there is none.
  [[nodiscard]] const adapter::QpRecord* real_qp() const;
  [[nodiscard]] bool can_send() const;
  [[nodiscard]] bool can_receive() const;

  /// On InfiniBand a response may have no GID to tell whose it is. So a request leaves with its
  /// function's number in the top byte of its transaction id. False if the sender has used that.
  [[nodiscard]] bool mark(wire::Mad& mad, const adapter::AdapterState& sender) const;
  /// The function that gets a MAD, whose mark is taken off. `by_gid` is the one that a GRH names.
  [[nodiscard]] adapter::AdapterState& sort(wire::Mad& mad, adapter::AdapterState* by_gid) const;

 private:
  [[nodiscard]] bool marks(const wire::MadHeader& header) const;

  std::span<adapter::AdapterState> functions_;
  PortNumber port_;
};

}  // namespace softhca::fabric
