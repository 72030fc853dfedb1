#include "link/admission.hpp"

#include <algorithm>

#include "fabric/foreign.hpp"
#include "fabric/routing.hpp"

namespace softhca::link {
namespace {

using adapter::AdapterState;
using adapter::PortRecord;
using adapter::QpRecord;

bool takes_from(QpType receiver, QpType sender) {
  switch (sender) {
    case QpType::ud:
    case QpType::gsi: return receiver == QpType::ud || receiver == QpType::gsi;
    case QpType::xrc_initiator: return receiver == QpType::xrc_target;
    case QpType::xrc_target: return receiver == QpType::xrc_initiator;
    case QpType::dc_initiator: return receiver == QpType::dc_target;
    case QpType::dc_target: return receiver == QpType::dc_initiator;
    default: return receiver == sender;
  }
}

bool answers_to(const PortRecord& port, const Address& address) {
  if (port.link_layer == LinkLayer::infiniband && address.lid != Lid{}) {
    return port.has_lid(address.lid);
  }
  return address.global && std::ranges::count(std::span(port.gids).first(port.gids_used.load()),
                                              address.global->destination, &GidEntry::gid) != 0;
}

/// Whether `address`, which is one of the QP's paths, leads to where the packet came from.
bool leads_to(const adapter::SharedFabric& fabric, AdapterState& adapter, const QpRecord& qp,
              const Address& address, const Source& source) {
  if (source.ip != nullptr) {
    if (!address.global || address.global->destination != source.ip->source) return false;
    const GidEntry& own = adapter.port(address.port).gids[address.global->source_gid_index];
    return own.type == GidType::roce_v2 && own.gid == source.ip->destination;
  }
  if (!answers_to(source.adapter->port(source.from_port), address)) return false;
  // No packet names the QP that sent it. But where adapters share an address, the peer's QPN says
  // which of them is meant.
  const AdapterState* meant = fabric.adapter_of(qp.destination);
  return meant == nullptr || meant == source.adapter ||
         std::ranges::none_of(meant->ports,
                              [&](const PortRecord& port) { return answers_to(port, address); });
}

Result<> check_path(const adapter::SharedFabric& fabric, AdapterState& adapter, QpRecord& qp,
                    const Source& source) {
  // The peer may not know yet that this side has migrated, so both paths count.
  const Address& alternate = qp.alternate_path().address;
  const bool by_alternate =
      source.port == alternate.port && leads_to(fabric, adapter, qp, alternate, source);
  const bool known = by_alternate || leads_to(fabric, adapter, qp, qp.path().address, source);
  if (!qp.connection.migrated() && (known || source.migrated) &&
      !qp.connection.hear(source.migrated, by_alternate)) {
    return refuse(reasons::PeerOnOtherPort{source.port, qp.port()});
  }
  if (known) return {};
  return refuse(reasons::WrongSender{source.ip != nullptr
                                         ? source.ip->source
                                         : source.adapter->port(source.from_port).gids[0].gid});
}

Result<std::uint16_t> match_pkey(const PortRecord& port, const QpRecord& qp, Pkey sent) {
  const QpType type = qp.connection.parameters.type;
  const std::uint16_t own = qp.path().pkey_index;
  if (type == QpType::smi || type == QpType::raw_packet) return own;
  if (type == QpType::gsi) {
    const auto* found = std::ranges::find_if(
        port.pkeys, [&](Pkey pkey) { return fabric::partitions_match(pkey, sent); });
    if (found != port.pkeys.end()) return static_cast<std::uint16_t>(found - port.pkeys.begin());
  } else if (fabric::partitions_match(port.pkeys[own], sent)) {
    return own;
  }
  return refuse(reasons::PkeyMismatch{sent, port.pkeys[own]});
}

}  // namespace

Result<std::uint16_t> admit(const adapter::SharedFabric& fabric, AdapterState& adapter,
                            QpRecord& qp, const Source& source) {
  const QpType type = qp.connection.parameters.type;
  // No route leads there, but multicast and frames need none.
  if (adapter.is_silent()) return refuse(adapter.silence());
  SOFTHCA_TRY(transport::check_state(qp.connection));
  if (!takes_from(type, source.type)) return refuse(reasons::ServiceMismatch{source.type, type});
  if (source.port != qp.port() && source.port != qp.alternate_path().address.port) {
    return refuse(reasons::PeerOnOtherPort{source.port, qp.port()});
  }
  const PortRecord& port = adapter.port(qp.port());
  if (source.ip != nullptr && !(port.up && fabric::has_address(port, source.ip->destination))) {
    return refuse(reasons::WrongSender{source.ip->source});
  }
  if (is_connected(type) && type != QpType::dc_target)
    SOFTHCA_TRY(check_path(fabric, adapter, qp, source));
  return match_pkey(port, qp, source.pkey);
}

}  // namespace softhca::link
