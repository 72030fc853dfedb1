// The layouts of the connection manager's messages.
#include "wire/cm_messages.hpp"

#include "wire/bit_fields.hpp"

namespace softhca::wire {
namespace {

constexpr std::uint8_t cm_class_version = 2;
constexpr std::uint16_t first_attribute = 0x10;

void layout(auto& io, ReqPath& path) {
  io.field(path.local_lid, 16);
  io.field(path.remote_lid, 16);
  io.field(path.local_gid);
  io.field(path.remote_gid);
  io.field(path.flow_label, 20);
  io.reserved(6);
  io.field(path.rate, 6);
  io.field(path.traffic_class, 8);
  io.field(path.hop_limit, 8);
  io.field(path.service_level, 4);
  io.field(path.subnet_local, 1);
  io.reserved(3);
  io.field(path.ack_timeout, 5);
  io.reserved(3);
}

// Fields that only the reliable datagram service uses count as reserved.
void layout(auto& io, Req& req) {
  io.field(req.local_id, 32);
  io.reserved(8);
  io.field(req.vendor, 24);
  io.field(req.service, 64);
  io.field(req.guid, 64);
  io.reserved(64);
  io.field(req.qp, 24);
  io.field(req.responder_resources, 8);
  io.reserved(24);
  io.field(req.initiator_depth, 8);
  io.reserved(24);
  io.field(req.remote_response_timeout, 5);
  io.field(req.transport, 2);
  io.field(req.flow_control, 1);
  io.field(req.starting_psn);
  io.field(req.local_response_timeout, 5);
  io.field(req.retry_count, 3);
  io.field(req.pkey, 16);
  io.field(req.mtu, 4);
  io.reserved(1);
  io.field(req.rnr_retry_count, 3);
  io.field(req.max_cm_retries, 4);
  io.field(req.srq, 1);
  io.field(req.extended_transport, 3);
  layout(io, req.primary);
  layout(io, req.alternate);
  io.field(req.private_data);
}

void both_ids(auto& io, auto& message) {
  io.field(message.local_id, 32);
  io.field(message.remote_id, 32);
}

void layout(auto& io, Mra& mra) {
  both_ids(io, mra);
  io.field(mra.subject, 2);
  io.reserved(6);
  io.field(mra.service_timeout, 5);
}

void layout(auto& io, Rej& rej) {
  both_ids(io, rej);
  io.field(rej.subject, 2);
  io.reserved(6);
  io.field(rej.information_size, 7);
  io.reserved(1);
  io.field(rej.reason, 16);
  io.field(rej.information);
  io.field(rej.private_data);
}

void layout(auto& io, Rep& rep) {
  both_ids(io, rep);
  io.reserved(32);
  io.field(rep.qp, 24);
  io.part(rep.vendor, 16, 8);
  io.field(rep.xrc_qp, 24);
  io.part(rep.vendor, 8, 8);
  io.field(rep.starting_psn);
  io.part(rep.vendor, 0, 8);
  io.field(rep.responder_resources, 8);
  io.field(rep.initiator_depth, 8);
  io.field(rep.target_ack_delay, 5);
  io.reserved(2);  // Whether failover is accepted.
  io.field(rep.flow_control, 1);
  io.field(rep.rnr_retry_count, 3);
  io.field(rep.srq, 1);
  io.reserved(4);
  io.field(rep.guid, 64);
  io.field(rep.private_data);
}

void layout(auto& io, Rtu& rtu) { both_ids(io, rtu); }

void layout(auto& io, Dreq& dreq) {
  both_ids(io, dreq);
  io.field(dreq.remote_qp, 24);
}

void layout(auto& io, Drep& drep) { both_ids(io, drep); }

void layout(auto& io, SidrReq& req) {
  io.field(req.request, 32);
  io.field(req.pkey, 16);
  io.reserved(16);
  io.field(req.service, 64);
  io.field(req.private_data);
}

void layout(auto& io, SidrRep& rep) {
  io.field(rep.request, 32);
  io.field(rep.status, 8);
  io.reserved(8);  // The size of the additional information.
  io.part(rep.vendor, 8, 16);
  io.field(rep.qp, 24);
  io.part(rep.vendor, 0, 8);
  io.field(rep.service, 64);
  io.field(rep.qkey, 32);
  io.reserved(72 * 8);  // Additional information, for redirection.
  io.field(rep.private_data);
}

template <std::size_t index = 0>
std::optional<CmBody> empty_body(std::uint16_t attribute) {
  if constexpr (index == std::variant_size_v<CmBody>) {
    return std::nullopt;
  } else {
    if (attribute == first_attribute + index) return CmBody(std::in_place_index<index>);
    return empty_body<index + 1>(attribute);
  }
}

/// The header holds an IPv4 address without the two bytes that mark it as mapped.
Gid with_mapping_bytes(Gid gid, std::uint8_t value) {
  std::fill_n(gid.bytes.begin(), 10, 0);
  gid.bytes[10] = gid.bytes[11] = value;
  return gid;
}

}  // namespace

Mad encode(CmMessage message) {
  Mad mad{};
  set_header(mad, {.management_class = MadClass::connection_management,
                   .class_version = cm_class_version,
                   .method = MadMethod::send,
                   .transaction = message.transaction,
                   .attribute = static_cast<std::uint16_t>(first_attribute + message.body.index()),
                   .modifier = message.vendor_options});
  FieldWriter writer{std::span(mad).subspan(mad_header_size)};
  std::visit([&](auto& body) { layout(writer, body); }, message.body);
  return mad;
}

std::optional<CmMessage> decode_cm(const Mad& mad) {
  const MadHeader header = header_of(mad);
  if (header.base_version != mad_base_version ||
      header.management_class != MadClass::connection_management ||
      header.class_version != cm_class_version || header.method != MadMethod::send) {
    return std::nullopt;
  }
  auto body = empty_body(header.attribute);
  if (!body) return std::nullopt;
  FieldReader reader{std::span(mad).subspan(mad_header_size)};
  std::visit([&](auto& empty) { layout(reader, empty); }, *body);
  return CmMessage{header.transaction, header.modifier, *body};
}

ByteField<IpCmHeader::size> encode(const IpCmHeader& header) {
  ByteField<IpCmHeader::size> bytes{};
  FieldWriter writer(bytes);
  writer.reserved(8);  // Version 0.
  writer.field(header.ipv6 ? 6 : 4, 4);
  writer.reserved(4);
  writer.field(header.source_port, 16);
  for (const Gid& address : {header.source, header.destination}) {
    writer.field(header.ipv6 ? address : with_mapping_bytes(address, 0));
  }
  return bytes;
}

std::optional<IpCmHeader> decode_ip_cm(ByteView private_data) {
  if (private_data.size() < IpCmHeader::size) return std::nullopt;
  FieldReader reader(private_data);
  unsigned version = 0;
  unsigned ip_version = 0;
  reader.field(version, 8);
  reader.field(ip_version, 4);
  if (version != 0 || (ip_version != 4 && ip_version != 6)) return std::nullopt;

  IpCmHeader header{.ipv6 = ip_version == 6};
  reader.reserved(4);
  reader.field(header.source_port, 16);
  for (Gid* address : {&header.source, &header.destination}) {
    reader.field(*address);
    if (!header.ipv6) *address = with_mapping_bytes(*address, 0xff);
  }
  return header;
}

}  // namespace softhca::wire
