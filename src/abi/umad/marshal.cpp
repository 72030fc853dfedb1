#include "abi/umad/marshal.hpp"

#include "base/big_endian.hpp"
#include "base/result.hpp"

namespace softhca::umad {
namespace {

constexpr std::uint32_t low_24_bits = 0xffffff;

}  // namespace

ib_user_mad_reg_req2 widened(const ib_user_mad_reg_req& request) {
  ib_user_mad_reg_req2 wide{.qpn = request.qpn,
                            .mgmt_class = request.mgmt_class,
                            .mgmt_class_version = request.mgmt_class_version,
                            .oui = static_cast<std::uint32_t>(request.oui[0] << 16 |
                                                              request.oui[1] << 8 | request.oui[2]),
                            .rmpp_version = request.rmpp_version};
  std::memcpy(wide.method_mask, request.method_mask, sizeof wide.method_mask);
  return wide;
}

Result<subnet::Registration> registration_of(const ib_user_mad_reg_req2& request,
                                             adapter::PortAddress port) {
  SOFTHCA_TRY(at_most(Quantity::qp_number, request.qpn, 1));
  SOFTHCA_TRY(at_most(Quantity::flags, request.flags, IB_USER_MAD_REG_FLAGS_CAP));
  SOFTHCA_TRY(at_most(Quantity::management_class, request.oui, low_24_bits));
  SOFTHCA_TRY(at_most(Quantity::flags, request.rmpp_version, 1));
  const bool own_rmpp = (request.flags & IB_USER_MAD_USER_RMPP) != 0;
  using Methods = decltype(subnet::Registration::methods);
  const Methods methods = Methods(request.method_mask[1]) << 64 | Methods(request.method_mask[0]);
  return subnet::Registration{.port = port,
                              .on_qp0 = request.qpn == 0,
                              .management_class = wire::MadClass{request.mgmt_class},
                              .class_version = request.mgmt_class_version,
                              .oui = request.oui,
                              .methods = request.mgmt_class != 0 ? methods : Methods(),
                              .whole_messages = request.rmpp_version != 0 && !own_rmpp};
}

subnet::MadAddress mad_address_of(const ib_user_mad_hdr& header, adapter::PortAddress port) {
  subnet::MadAddress mad_address{
      .local = port,
      .address = {.port = port.port,
                  .lid = Lid{to_big_endian(header.lid)},
                  .service_level = static_cast<std::uint8_t>(header.sl % 16),
                  .source_path_bits = header.path_bits},
      .pkey_index = header.pkey_index,
      .qp = Qpn{to_big_endian(header.qpn) & low_24_bits},
      .qkey = Qkey{to_big_endian(header.qkey)}};
  if (header.grh_present != 0) {
    mad_address.address.global = {.destination = std::bit_cast<Gid>(header.gid),
                                  .flow_label = to_big_endian(header.flow_label) & 0xfffff,
                                  .source_gid_index = header.gid_index,
                                  .hop_limit = header.hop_limit,
                                  .traffic_class = header.traffic_class};
  }
  return mad_address;
}

ib_user_mad_hdr header_of(const subnet::MadAddress& mad_address) {
  const Address& address = mad_address.address;
  ib_user_mad_hdr header{.qpn = to_big_endian(raw(mad_address.qp)),
                         .lid = to_big_endian(raw(address.lid)),
                         .sl = address.service_level,
                         .path_bits = address.source_path_bits,
                         .pkey_index = mad_address.pkey_index};
  if (address.global) {
    header.grh_present = 1;
    header.gid_index = address.global->source_gid_index;
    header.hop_limit = address.global->hop_limit;
    header.traffic_class = address.global->traffic_class;
    std::ranges::copy(address.global->destination.bytes, header.gid);
    header.flow_label = to_big_endian(address.global->flow_label);
  }
  return header;
}

}  // namespace softhca::umad
