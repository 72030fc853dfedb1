#include "fabric/envelopes.hpp"

#include "base/addresses.hpp"
#include "wire/formats.hpp"

namespace softhca::fabric {

Mac mac_of(const adapter::SharedFabric& fabric, const Gid& gid) {
  const auto& bytes = gid.bytes;
  if (gid.multicast()) return {0x33, 0x33, bytes[12], bytes[13], bytes[14], bytes[15]};
  if (names_group(gid)) {
    return {0x01, 0x00, 0x5e, static_cast<std::uint8_t>(bytes[13] & 0x7f), bytes[14], bytes[15]};
  }
  for (const adapter::AdapterState& adapter : fabric.adapters()) {
    for (const adapter::PortRecord& port : adapter.ports) {
      if (port.link_layer != LinkLayer::ethernet) continue;
      const std::span table(port.gids.data(), port.gids_used.load());
      if (const auto row = std::ranges::find(table, gid, &GidEntry::gid); row != table.end()) {
        return row->mac;
      }
    }
  }
  return {};
}

wire::Envelope envelope_of(const adapter::SharedFabric& fabric, adapter::AdapterState& sender,
                           QpType type, const Address& address, const adapter::Route& route) {
  const adapter::PortRecord& port = sender.port(route.from_port);
  wire::Envelope envelope{.link_layer = port.link_layer, .global = address.global};
  if (address.global) {
    envelope.source = port.gids[address.global->source_gid_index % port.gids.size()];
  }
  if (port.link_layer == LinkLayer::ethernet) {
    envelope.service_level = address.service_level % 8;
    if (address.global) envelope.destination_mac = mac_of(fabric, address.global->destination);
    return envelope;
  }
  envelope.service_level = address.service_level % 16;
  envelope.virtual_lane = type == QpType::smi ? wire::Lrh::management_lane : 0;
  envelope.source_lid = route.from_lid;
  // The fabric also finds a port by its GID alone.
  envelope.destination_lid = address.lid == Lid{} && route.to_port != 0
                                 ? fabric.adapters()[route.to_adapter].port(route.to_port).lid
                                 : address.lid;
  return envelope;
}

}  // namespace softhca::fabric
