// The conversions, field by field.
#include "abi/ucma/marshal.hpp"

#include "base/big_endian.hpp"

namespace softhca::ucma {
namespace {

using cm::Attachment;
using cm::Endpoint;
using cm::Family;
using cm::Id;

struct InfinibandAddress {
  sa_family_t family;
  Be16 pkey;
  Be32 flow_info;
  Gid address;
  Be64 service;
  Be64 service_mask;
  std::uint64_t scope;
};
static_assert(sizeof(InfinibandAddress) == 48);

constexpr std::uint32_t primary_path_flags = IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL;
constexpr std::size_t ipv4_offset = 12;

/// The bits of ibv_qp_attr_mask.
enum class MaskBit : std::uint8_t {
  state = 0,
  access = 3,
  pkey_index = 4,
  port = 5,
  qkey = 6,
  address = 7,
  mtu = 8,
  timeout = 9,
  retry_count = 10,
  rnr_retry_count = 11,
  receive_psn = 12,
  initiator_depth = 13,
  min_rnr_timer = 15,
  send_psn = 16,
  responder_depth = 17,
  destination = 20,
};

std::size_t size_of_family(sa_family_t family) {
  switch (family) {
    case AF_INET: return sizeof(sockaddr_in);
    case AF_INET6: return sizeof(sockaddr_in6);
    case AF_IB: return sizeof(InfinibandAddress);
    default: return 0;
  }
}

/// Copies as much of `from` as the field holds, and returns how much that was.
template <class Field>
std::size_t fill(Field& field, ByteView from) {
  const std::size_t size = std::min(from.size(), sizeof field);
  std::copy_n(from.data(), size, reinterpret_cast<std::byte*>(&field));
  return size;
}

ib_uverbs_ah_attr address_attributes(const Address& address) {
  ib_uverbs_ah_attr attributes{.dlid = raw(address.lid),
                               .sl = address.service_level,
                               .src_path_bits = address.source_path_bits,
                               .static_rate = address.static_rate,
                               .port_num = address.port};
  if (const auto& route = address.global) {
    attributes.is_global = 1;
    attributes.grh = {.flow_label = route->flow_label,
                      .sgid_index = route->source_gid_index,
                      .hop_limit = route->hop_limit,
                      .traffic_class = route->traffic_class};
    fill(attributes.grh.dgid, bytes_in(route->destination));
  }
  return attributes;
}

ib_user_path_rec user_path(const wire::PathRecord& path) {
  ib_user_path_rec record{.dlid = to_big_endian(raw(path.destination_lid)),
                          .slid = to_big_endian(raw(path.source_lid)),
                          .flow_label = to_big_endian(path.flow_label),
                          .reversible = 1,
                          .mtu = raw(path.mtu),
                          .pkey = to_big_endian(raw(path.pkey)),
                          .hop_limit = path.hop_limit,
                          .traffic_class = path.traffic_class,
                          .sl = path.service_level,
                          .mtu_selector = wire::select_exactly,
                          .rate_selector = wire::select_exactly,
                          .rate = path.rate,
                          .packet_life_time_selector = wire::select_exactly,
                          .packet_life_time = path.packet_lifetime};
  fill(record.dgid, bytes_in(path.destination));
  fill(record.sgid, bytes_in(path.source));
  return record;
}

void describe_port(auto& response, const mad::Network& network, const Attachment& to) {
  response.node_guid = to_big_endian(raw(network.port(to.port).node_guid));
  response.ibdev_index = network.port(to.port).kernel_index;
  response.port_num = to.port.number;
}

rdma_ucm_query_addr_resp addresses(const mad::Network& network, const Id& id,
                                   const Endpoint& source, const Endpoint& destination) {
  rdma_ucm_query_addr_resp response{};
  response.src_size = static_cast<std::uint16_t>(fill(response.src_addr, socket_address(source)));
  response.dst_size =
      static_cast<std::uint16_t>(fill(response.dst_addr, socket_address(destination)));
  if (id.attachment) {
    describe_port(response, network, *id.attachment);
    response.pkey = to_big_endian(raw(id.attachment->pkey));
  }
  return response;
}

}  // namespace

Result<Endpoint> read_endpoint(ByteView storage, std::optional<std::size_t> stated_size) {
  const auto family = load<sa_family_t>(storage.data());
  const std::size_t size = size_of_family(family);
  if (size == 0 || size > storage.size()) {
    return refuse(reasons::InvalidValue{Quantity::address_family, family});
  }
  if (stated_size && *stated_size != size) {
    return refuse(reasons::InvalidValue{Quantity::address_size, *stated_size});
  }
  if (family == AF_INET) {
    const auto ip = load<sockaddr_in>(storage.data());
    Gid address = cm::wildcard_address(Family::ipv4);
    std::memcpy(&address.bytes[ipv4_offset], &ip.sin_addr, sizeof ip.sin_addr);
    return Endpoint{.family = Family::ipv4, .address = address, .port = ntohs(ip.sin_port)};
  }
  if (family == AF_INET6) {
    const auto ip = load<sockaddr_in6>(storage.data());
    return Endpoint{.family = Family::ipv6,
                    .address = std::bit_cast<Gid>(ip.sin6_addr),
                    .port = ntohs(ip.sin6_port),
                    .flow_info = ntohl(ip.sin6_flowinfo),
                    .scope = ip.sin6_scope_id};
  }
  const auto ib = load<InfinibandAddress>(storage.data());
  return Endpoint{.family = Family::infiniband,
                  .address = ib.address,
                  .port = static_cast<std::uint16_t>(ib.service.get() & ib.service_mask.get()),
                  .flow_info = ib.flow_info.get(),
                  .scope = ib.scope,
                  .pkey = Pkey{ib.pkey.get()},
                  .service = ib.service.get(),
                  .service_mask = ib.service_mask.get()};
}

Bytes socket_address(const Endpoint& endpoint) {
  switch (endpoint.family) {
    case Family::ipv4:
      return to_bytes(sockaddr_in{
          .sin_family = AF_INET,
          .sin_port = htons(endpoint.port),
          .sin_addr = load<in_addr>(bytes_in(endpoint.address).subspan(ipv4_offset).data())});
    case Family::ipv6:
      return to_bytes(sockaddr_in6{.sin6_family = AF_INET6,
                                   .sin6_port = htons(endpoint.port),
                                   .sin6_flowinfo = htonl(endpoint.flow_info),
                                   .sin6_addr = std::bit_cast<in6_addr>(endpoint.address),
                                   .sin6_scope_id = static_cast<std::uint32_t>(endpoint.scope)});
    case Family::infiniband:
      return to_bytes(InfinibandAddress{AF_IB, raw(endpoint.pkey), endpoint.flow_info,
                                        endpoint.address, endpoint.service, endpoint.service_mask,
                                        endpoint.scope});
    case Family::none: break;
  }
  return {};
}

cm::ConnectionOffer read_offer(const rdma_ucm_conn_param& parameters, const rdma_ucm_ece& ece) {
  const ByteView data = bytes_in(parameters.private_data).first(parameters.private_data_len);
  return {.private_data = Bytes(data.begin(), data.end()),
          .qp = Qpn{parameters.qp_num & raw(multicast_qpn)},
          .qkey = Qkey{parameters.qkey},
          .responder_resources = parameters.responder_resources,
          .initiator_depth = parameters.initiator_depth,
          .retry_count = parameters.retry_count,
          .rnr_retry_count = parameters.rnr_retry_count,
          .flow_control = parameters.flow_control != 0,
          .srq = parameters.srq != 0,
          .vendor = ece.vendor_id,
          .vendor_options = ece.attr_mod};
}

rdma_ucm_event_resp event_response(const cm::IdEvent& event, QpType type) {
  const cm::ConnectionOffer& offer = event.offer;
  const auto data_size = static_cast<std::uint8_t>(offer.private_data.size());
  rdma_ucm_event_resp response;
  std::memset(&response, 0, sizeof response);  // Also the union's longer member.
  response.event = raw(event.type);
  response.status = static_cast<std::uint32_t>(event.status);
  response.ece = {.vendor_id = offer.vendor, .attr_mod = offer.vendor_options};
  if (type == QpType::ud) {
    response.param.ud = {.qp_num = raw(offer.qp),
                         .qkey = raw(offer.qkey),
                         .ah_attr = address_attributes(event.address),
                         .private_data_len = data_size};
    fill(response.param.ud.private_data, offer.private_data);
  } else {
    response.param.conn = {.qp_num = raw(offer.qp),
                           .private_data_len = data_size,
                           .srq = offer.srq,
                           .responder_resources = offer.responder_resources,
                           .initiator_depth = offer.initiator_depth,
                           .flow_control = offer.flow_control,
                           .retry_count = offer.retry_count,
                           .rnr_retry_count = offer.rnr_retry_count};
    fill(response.param.conn.private_data, offer.private_data);
  }
  return response;
}

ib_uverbs_qp_attr qp_attributes(const QpChange& change) {
  ib_uverbs_qp_attr out{};
  const auto take = [&]<class Value>(MaskBit bit, const std::optional<Value>& value) {
    if (value) out.qp_attr_mask |= 1U << raw(bit);
    return value.value_or(Value{});
  };
  out.qp_state = raw(take(MaskBit::state, change.state));
  out.qp_access_flags = raw(take(MaskBit::access, change.access));
  out.pkey_index = take(MaskBit::pkey_index, change.pkey_index);
  out.port_num = take(MaskBit::port, change.port);
  out.qkey = raw(take(MaskBit::qkey, change.qkey));
  out.ah_attr = address_attributes(take(MaskBit::address, change.address));
  out.path_mtu = raw(take(MaskBit::mtu, change.mtu));
  out.timeout = take(MaskBit::timeout, change.timeout);
  out.retry_cnt = take(MaskBit::retry_count, change.retry_count);
  out.rnr_retry = take(MaskBit::rnr_retry_count, change.rnr_retry_count);
  out.rq_psn = take(MaskBit::receive_psn, change.receive_psn).value();
  out.max_rd_atomic = take(MaskBit::initiator_depth, change.initiator_depth);
  out.min_rnr_timer = take(MaskBit::min_rnr_timer, change.min_rnr_timer);
  out.sq_psn = take(MaskBit::send_psn, change.send_psn).value();
  out.max_dest_rd_atomic = take(MaskBit::responder_depth, change.responder_depth);
  out.dest_qp_num = raw(take(MaskBit::destination, change.destination));
  return out;
}

rdma_ucm_query_addr_resp address_response(const mad::Network& network, const Id& id) {
  return addresses(network, id, id.source, id.destination);
}

rdma_ucm_query_addr_resp gid_response(const mad::Network& network, const Id& id) {
  const Attachment attachment = id.attachment.value_or(Attachment{.pkey = Pkey{}});
  const auto as_infiniband = [&](const Endpoint& end, const Gid& gid) {
    if (end.family == Family::infiniband) return end;
    return Endpoint{.family = Family::infiniband,
                    .address = gid,
                    .pkey = attachment.pkey,
                    .service = id.service_of(end)};
  };
  return addresses(network, id, as_infiniband(id.source, attachment.source),
                   as_infiniband(id.destination, attachment.destination));
}

rdma_ucm_query_route_resp route_response(const mad::Network& network, const Id& id) {
  rdma_ucm_query_route_resp response{};
  fill(response.src_addr, socket_address(id.source));
  fill(response.dst_addr, socket_address(id.destination));
  if (!id.attachment) return response;
  describe_port(response, network, *id.attachment);
  response.num_paths = id.path ? 1 : 0;
  response.ib_route[0] = user_path(id.path.value_or(wire::PathRecord{
      .destination = id.attachment->destination,
      .source = id.attachment->source,
      .pkey = id.attachment->pkey,
  }));
  return response;
}

Bytes path_response(const Id& id, std::size_t room) {
  Bytes response = to_bytes(std::array<std::uint32_t, 2>{id.path ? 1U : 0U});
  if (id.path && room >= response.size() + sizeof(ib_path_rec_data)) {
    ib_path_rec_data record{.flags = primary_path_flags};
    fill(record.path_rec, wire::pack(*id.path));
    std::ranges::copy(bytes_in(record), std::back_inserter(response));
  }
  return response;
}

Result<wire::PathRecord> read_path(ByteView records) {
  if (records.size() % sizeof(ib_path_rec_data) != 0) {
    return refuse(reasons::InvalidValue{Quantity::option_size, records.size()});
  }
  std::uint32_t flags = 0;
  for (; !records.empty(); records = records.subspan(sizeof(ib_path_rec_data))) {
    const auto record = load<ib_path_rec_data>(records.data());
    flags = record.flags;
    if (flags == primary_path_flags) {
      return wire::unpack(std::bit_cast<wire::PackedPathRecord>(record.path_rec));
    }
  }
  return refuse(reasons::InvalidValue{Quantity::flags, flags});
}

}  // namespace softhca::ucma
