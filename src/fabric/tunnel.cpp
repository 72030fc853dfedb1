#include "fabric/tunnel.hpp"

#include "wire/mad_classes.hpp"

namespace softhca::fabric {
namespace {

constexpr std::size_t function_mark_offset = 8;

}  // namespace

const adapter::QpRecord* Tunnel::real_qp() const {
  adapter::AdapterState& physical = functions_.front();
  const std::uint32_t identity = physical.identity_of(wire::gsi_qpn, port_);
  const bool exists = physical.has_qp_record(physical.index_of_qp(identity)) &&
                      physical.qp(identity).identity.load() == identity;
  return exists ? &physical.qp(identity) : nullptr;
}

bool Tunnel::can_send() const {
  const adapter::QpRecord* qp = real_qp();
  return qp != nullptr && qp->connection.state.load() == QpState::rts;
}

bool Tunnel::can_receive() const {
  const adapter::QpRecord* qp = real_qp();
  const QpState state = qp != nullptr ? qp->connection.state.load() : QpState::reset;
  return state >= QpState::rtr && state != QpState::error;
}

bool Tunnel::marks(const wire::MadHeader& header) const {
  return functions_.size() > 1 && header.base_version == wire::mad_base_version &&
         functions_.front().port(port_).link_layer == LinkLayer::infiniband;
}

bool Tunnel::mark(wire::Mad& mad, const adapter::AdapterState& sender) const {
  const wire::MadHeader header = wire::header_of(mad);
  // A Send gets no response, and the connection manager's echo the peer's transaction ids.
  if (!marks(header) || wire::is_response(header) || header.method == wire::MadMethod::send) {
    return true;
  }
  const auto before =
      std::exchange(mad[function_mark_offset], static_cast<std::byte>(sender.function()));
  return before == std::byte{0};
}

adapter::AdapterState& Tunnel::sort(wire::Mad& mad, adapter::AdapterState* by_gid) const {
  const wire::MadHeader header = wire::header_of(mad);
  const auto function = std::to_integer<std::size_t>(mad[function_mark_offset]);
  if (!marks(header) || !wire::is_response(header) || function >= functions_.size()) {
    return by_gid != nullptr ? *by_gid : functions_.front();
  }
  adapter::AdapterState& addressee = by_gid != nullptr ? *by_gid : functions_[function];
  if (addressee.function() == function) mad[function_mark_offset] = std::byte{0};
  return addressee;
}

}  // namespace softhca::fabric
