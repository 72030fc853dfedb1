#include "subnet/subnet_services.hpp"

#include "subnet/performance_agent.hpp"

namespace softhca::subnet {
namespace {

using wire::MadClass;
using wire::MadMethod;

/// So that a long table holds the daemon's other work up for a few milliseconds only.
constexpr int mads_per_step = 2048;

}  // namespace

SubnetServices::SubnetServices(engine::Core& core, MadLayer& mads)
    : core_(core),
      mads_(mads),
      forwarder_(core.subnet(), mads),
      rmpp_(forwarder_),
      clients_(core.subnet(), forwarder_, rmpp_),
      memberships_(clients_, mads),
      aliases_(core.subnet(), clients_),
      agent_(core.subnet(), forwarder_),
      administrator_(core.subnet()) {
  mads.memberships = &memberships_;
  mads.serve_the_rest([this](const MadRoute& back, const wire::Mad& mad) {
    receive({PortAddress::of_adapter(back.adapter, back.address.port), back.address,
             back.pkey_index, back.qp},
            mad, core_.now());
  });
}

Instant SubnetServices::step(Instant now) {
  memberships_.report_failures();
  int mads_taken = 0;
  do {
    while (const std::optional<AddressedMad> addressed = forwarder_.take()) {
      receive(addressed->mad_address, addressed->mad, now);
      if (++mads_taken >= mads_per_step) return now;
    }
    if (mads_.step(now) != never) return now;
  } while (!forwarder_.idle());
  aliases_.step(now);
  // Only with nothing in flight, so that no request times out because the daemon was kept waiting.
  const Instant deadline = std::min({agent_.step(now), rmpp_.step(now), clients_.step(now)});
  return forwarder_.idle() && mads_.idle() ? deadline : now;
}

bool SubnetServices::administer(const MadAddress& back, const wire::Mad& mad, Instant now) {
  const fabric::SubnetPort* port = core_.subnet().find(back.local.end_port());
  if (port == nullptr || !core_.subnet().hosts_manager(*port)) return false;
  // No request that it serves needs more than one MAD.
  const wire::RmppHeader rmpp = wire::rmpp_header_of(mad);
  if (rmpp.active && (rmpp.type != wire::RmppHeader::Type::data || !rmpp.first)) return true;

  Bytes response = administrator_.answer(*port, mad, now);
  const auto first = load_prefix<wire::Mad>(response);
  if (wire::rmpp_header_of(first).active) {
    (void)rmpp_.send(back, std::move(response), now);
  } else {
    (void)forwarder_.send(back, first);
  }
  return true;
}

void SubnetServices::receive(const MadAddress& back, wire::Mad mad, Instant now) {
  const wire::MadHeader header = wire::header_of(mad);
  const MadClass kind = header.management_class;
  // Only QP0 reaches QP0.
  if (header.base_version != wire::mad_base_version || wire::is_smp(kind) != (back.qp == Qpn{0})) {
    return;
  }
  if ((wire::is_smp(kind) && agent_.receive(back, mad, now)) || rmpp_.hear(back, mad, now)) return;
  if (kind == MadClass::administration && !wire::is_response(header) &&
      administer(back, mad, now)) {
    return;
  }
  if (kind == MadClass::administration && wire::is_response(header) && !back.local.on_switch() &&
      core_.fabric().adapters()[back.local.node].is_virtual()) {
    memberships_.overhear(back.local, mad);
  }
  const bool asks = header.method == MadMethod::get || header.method == MadMethod::set;
  if (asks && kind == MadClass::performance) {
    answer_performance_request(core_, back.local, mad);
  } else if (clients_.deliver(back, mad, now) || !asks) {
    return;
  } else {
    wire::turn_round(mad, wire::mad_status_unsupported);
  }
  (void)forwarder_.send(back, mad);
}

}  // namespace softhca::subnet
