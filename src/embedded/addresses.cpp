#include "embedded/addresses.hpp"

#include <algorithm>

#include "base/addresses.hpp"
#include "embedded/states.hpp"
#include "fabric/envelopes.hpp"
#include "wire/formats.hpp"

namespace softhca::embedded {
namespace {

template <class Predicate>
std::optional<std::uint8_t> find_row(std::span<const GidEntry> table, Predicate wanted) {
  const auto row = std::ranges::find_if(table, wanted);
  if (row == table.end()) return std::nullopt;
  return static_cast<std::uint8_t>(row - table.begin());
}

}  // namespace

std::optional<std::uint8_t> find_like(const adapter::Port& port, const Gid& gid, GidType type) {
  return find_row(port.gids(), [&](const GidEntry& row) {
    return !row.gid.empty() && row.type == type && row.gid.ipv4() == gid.ipv4();
  });
}

Result<adapter::BuiltHeaders> build_headers(adapter::Adapter& adapter, const adapter::QpRecord& qp,
                                            const SendRequest& request, Psn psn) {
  const transport::Parameters& own = qp.connection.parameters;
  const Destination& to = request.to;
  if (request.opcode != Opcode::send && request.opcode != Opcode::send_with_immediate) {
    return refuse(reasons::OpcodeNotAllowed{request.opcode, own.type});
  }
  if (to.address.port != qp.port()) return refuse(reasons::PortsDiffer{to.address.port, qp.port()});
  SOFTHCA_LET(port, adapter.port(qp.port()));
  const bool subnet_management = own.type == QpType::smi;
  const std::uint16_t pkey_index = subnet_management ? qp.path().pkey_index : to.pkey_index;
  SOFTHCA_TRY(at_most(Quantity::pkey_index, pkey_index, port->pkeys().size() - 1));

  wire::DatagramHeaders headers{.link_layer = port->record().link_layer,
                                .global = to.address.global,
                                .solicited = request.solicited,
                                .pkey = port->pkeys()[pkey_index],
                                .destination_qp = to.qp,
                                .psn = psn,
                                .qkey = (raw(to.qkey) & raw(own_qkey)) != 0 ? own.qkey : to.qkey,
                                .source_qp = own.number};
  if (request.opcode == Opcode::send_with_immediate) headers.immediate = request.immediate;
  if (headers.global) headers.source = port->gids()[headers.global->source_gid_index];
  if (port->ethernet()) {
    headers.service_level = to.address.service_level % 8;
    headers.destination_mac = fabric::mac_of(adapter.site().fabric, headers.global->destination);
  } else {
    headers.service_level = to.address.service_level % 16;
    const auto own_lid = static_cast<Lid>(raw(port->record().lid) |
                                          port->record().path_bits_of(to.address.source_path_bits));
    headers.virtual_lane = subnet_management ? wire::Lrh::management_lane : 0;
    headers.destination_lid = to.address.lid;
    headers.source_lid = to.address.lid == permissive_lid ? permissive_lid : own_lid;
  }
  std::uint32_t payload_size = 0;
  for (const Segment& segment : request.segments) payload_size += segment.length;
  return adapter::BuiltHeaders{headers, wire::pack(headers, payload_size)};
}

Result<Lid> DomainState::handle_for(const Address& address) {
  SOFTHCA_TRY(device.adapter.check(address));
  const Gid& gid = address.global->destination;
  if (!handles.contains(gid)) {
    SOFTHCA_LET(handle, device.context->create<adapter::AddressHandle>(get(), address));
    handles[gid] = handle;
  }
  return static_cast<Lid>(handles[gid]->number());
}

Result<> DomainState::release() {
  for (const auto& [gid, handle] : std::exchange(handles, {})) {
    if (device.context) SOFTHCA_TRY(device.context->destroy(*handle));
  }
  return Resource::release();
}

Result<Destination> reply_to(const adapter::Port& port, const Sender& sender, ByteView buffer) {
  Destination to{
      .address = {.port = port.number()}, .qp = sender.qp, .pkey_index = sender.pkey_index};
  if (!sender.gid.empty()) {
    to.address.global = {.destination = sender.gid, .hop_limit = any_distance};
    return to;
  }
  if (!port.ethernet()) {
    to.address.lid = sender.lid;
    to.address.service_level = sender.service_level;
    to.address.source_path_bits = sender.path_bits;
    if (!sender.global) return to;
  }
  const auto fields =
      sender.global && buffer.size() >= wire::grh_size
          ? wire::parse_grh(load<wire::Grh>(buffer.data()), port.record().link_layer)
          : std::nullopt;
  if (!fields) return refuse(reasons::NoRoute{sender.lid, Gid{}});

  const Gid& own = fields->route.destination;
  const auto index = names_group(own) ? find_like(port, fields->source, fields->type)
                                      : find_row(port.gids(), [&](const GidEntry& row) {
                                          return row.gid == own && row.type == fields->type;
                                        });
  if (!index) return refuse(reasons::NoRoute{port.record().lid, own});
  to.address.global = {.destination = fields->source,
                       .flow_label = fields->route.flow_label,
                       .source_gid_index = *index,
                       .hop_limit = any_distance,
                       .traffic_class = fields->route.traffic_class};
  return to;
}

}  // namespace softhca::embedded
