// Turning a queried QP into the access layer's view.
#include "softhca/access_layer.hpp"

#include "base/big_endian.hpp"
#include "embedded/states.hpp"

namespace softhca::access_layer {
namespace {

template <class Int>
NetworkOrder<Int> in_network_order(Int value) {
  return {to_big_endian(value)};
}

/// Verbs use the path record's codes, and have later ones besides.
Rate rate_of(std::uint8_t static_rate) {
  const Rate rate{static_rate};
  return rate >= Rate::gbps_2_5 && rate <= Rate::gbps_120 ? rate : Rate::unknown;
}

Result<PathView> view_of(adapter::Adapter& adapter, const QpAttributes& qp, const Path& path) {
  const Address& address = path.address;
  if (address.port == 0) return PathView{};
  PathView view{.port = address.port,
                .lid = in_network_order(raw(address.lid)),
                .service_level = address.service_level,
                .path_bits = address.source_path_bits,
                .rate = rate_of(address.static_rate),
                .mtu = qp.mtu,
                .timeout = path.timeout,
                .retry_count = qp.retry_count,
                .rnr_retry_count = qp.rnr_retry_count};
  if (!address.global) return view;
  SOFTHCA_TRY(adapter.check(address));
  SOFTHCA_LET(port, adapter.port(address.port));
  const GlobalRoute& route = *address.global;
  view.grh = {.version_class_flow = in_network_order(std::uint32_t{route.traffic_class} << 20 |
                                                     (route.flow_label & 0xfffff)),
              .hop_limit = route.hop_limit,
              .source = port->gids()[route.source_gid_index].gid,
              .destination = route.destination};
  return view;
}

/// A new handle on the `nth` object of its kind that the QP uses, or an empty one.
template <class State>
std::shared_ptr<State> used_by(const embedded::PairState& qp, std::size_t nth = 0) {
  for (const std::shared_ptr<embedded::Resource>& used : qp.uses) {
    auto* state = dynamic_cast<State*>(used.get());
    if (state == nullptr || nth-- != 0) continue;
    // In this order, so that the fabric outlives the object.
    using Grip = std::pair<std::shared_ptr<embedded::Runtime>, std::shared_ptr<embedded::Resource>>;
    return {std::make_shared<Grip>(qp.device.runtime.shared_from_this(), used), state};
  }
  return nullptr;
}

}  // namespace

Result<QpView> query(const QueuePair& qp) {
  const embedded::PairState& state = qp.state();
  const QpAttributes attributes = qp.query();
  SOFTHCA_LET(primary, view_of(state.device.adapter, attributes, attributes.path));
  SOFTHCA_LET(alternate, view_of(state.device.adapter, attributes, attributes.alternate_path));
  primary.port = state.record().port();
  return QpView{.domain = ProtectionDomain(used_by<embedded::DomainState>(state)),
                .send_cq = CompletionQueue(used_by<embedded::CqState>(state)),
                .receive_cq = CompletionQueue(used_by<embedded::CqState>(state, 1)),
                .srq = SharedReceiveQueue(used_by<embedded::SrqState>(state)),
                .type = qp.type(),
                .number = in_network_order(raw(qp.number())),
                .capacity = attributes.capacity,
                .signal_all = attributes.signal_all,
                .state = attributes.state,
                .access = attributes.access,
                .pkey_index = attributes.path.pkey_index,
                .destination = in_network_order(raw(attributes.destination)),
                .qkey = in_network_order(raw(attributes.qkey)),
                .send_psn = in_network_order(attributes.send_psn.value()),
                .receive_psn = in_network_order(attributes.receive_psn.value()),
                .initiator_depth = attributes.initiator_depth,
                .responder_depth = attributes.responder_depth,
                .migration = attributes.migration,
                .primary = primary,
                .alternate = alternate};
}

}  // namespace softhca::access_layer
