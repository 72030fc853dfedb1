// The MADs that the forwarder carries pass no QP, so it shows them to a capture itself.
#include "embedded/runtime.hpp"
#include "link/tap/notices.hpp"
#include "subnet/mad_forwarder.hpp"
#include "wire/formats.hpp"
#include "wire/frame.hpp"
#include "wire/mad_classes.hpp"

namespace softhca::subnet {

void MadForwarder::record(const MadAddress& mad_address, const wire::Mad& mad, bool inbound) const {
  if (mad_address.local.on_switch() || !is_tapped(subnet_.shared(), fabric::Tap::capture)) return;
  const adapter::PortRecord& port = fabric::adapter_port_at(subnet_.shared(), mad_address.local);
  const bool smp = wire::is_smp(wire::header_of(mad).management_class);
  const Lid other = mad_address.address.lid;
  const Lid own = other == permissive_lid ? permissive_lid : port.lid;
  const Qpn qp = smp ? Qpn{0} : wire::gsi_qpn;
  const wire::Frame frame{
      {.service_level = static_cast<std::uint8_t>(mad_address.address.service_level % 16),
       .virtual_lane = smp ? wire::Lrh::management_lane : std::uint8_t{0},
       .destination_lid = inbound ? own : other,
       .source_lid = inbound ? other : own},
      {.service = wire::Service::ud,
       .operation = wire::Operation::send_only,
       .pkey = smp ? default_pkey : port.pkeys[mad_address.pkey_index % port.pkeys.size()],
       .destination_qp = qp,
       .qkey = smp ? Qkey{} : wire::gsi_qkey,
       .source_qp = qp,
       .payload_size = wire::mad_size},
      mad};
  const fabric::Place place{static_cast<std::int16_t>(mad_address.local.node),
                            mad_address.local.port};
  link::record_frame(mads_.embedded_fabric().state().core().engine(),
                     {.place = place, .inbound = inbound}, {}, mads_.now(),
                     wire::encode_frame(frame));
}

}  // namespace softhca::subnet
