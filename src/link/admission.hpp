// Whether a QP may hear a packet at all. Every link asks this, for requests and for answers.
#pragma once

#include "adapter/shared_fabric.hpp"

namespace softhca::link {

/// What a packet's headers and its way say about it.
struct Source {
  /// Of the QP that sent it.
  QpType type;
  Pkey pkey;
  /// The MigReq bit.
  bool migrated;
  /// The port that it came in by.
  PortNumber port;
  /// Inside the fabric: the port that it left by.
  adapter::AdapterState* adapter = nullptr;
  PortNumber from_port = 0;
  /// From another machine: its addresses.
  const adapter::IpPath* ip = nullptr;
};

/// In order: the QP's state, the service, the port, path migration, the source address and the
/// P_Key. Gives the index of the P_Key that matched. The caller holds one of the QP's locks.
Result<std::uint16_t> admit(const adapter::SharedFabric& fabric, adapter::AdapterState& adapter,
                            adapter::QpRecord& qp, const Source& source);

/// Whether a refusal is one of those that `admit` makes about a QP that is ready.
inline bool is_not_admitted(const Reason& reason) {
  return reason.is<reasons::ServiceMismatch>() || reason.is<reasons::PeerOnOtherPort>() ||
         reason.is<reasons::WrongSender>() || reason.is<reasons::PkeyMismatch>();
}

}  // namespace softhca::link
