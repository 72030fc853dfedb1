// A datagram's address in a send entry of the InfiniHost and the ConnectX-3.
#pragma once

#include "adapter/codec.hpp"
#include "model/connectx/formats.hpp"
#include "softhca/work.hpp"

namespace softhca::model::connectx {

struct DatagramSegment {
  static constexpr std::uint8_t has_grh = 0x80;

  std::uint8_t port;
  std::array<std::uint8_t, 4> domain_and_reserved;
  std::uint8_t grh_and_path_bits;
  Be16 lid;
  std::uint8_t reserved;
  std::uint8_t gid_index;
  std::uint8_t static_rate;
  std::uint8_t hop_limit;
  /// 4, 8 and 20 bits; on Ethernet the level has the top 3.
  Be32 level_class_flow;
  Gid gid;
  Be32 qp;
  Be32 qkey;
  Be16 vlan;
  Mac mac;
};
static_assert(sizeof(DatagramSegment) == 3 * std::size_t{unit});

/// Without a rate, whose codes differ between the adapters.
inline DatagramSegment datagram_segment(const Destination& to) {
  const Address& address = to.address;
  const GlobalRoute route = address.global.value_or(GlobalRoute{});
  return {
      .port = address.port,
      .grh_and_path_bits =
          static_cast<std::uint8_t>(bit_if(address.global.has_value(), DatagramSegment::has_grh) |
                                    (address.source_path_bits & 0x7fU)),
      .lid = raw(address.lid),
      .gid_index = route.source_gid_index,
      .hop_limit = route.hop_limit,
      .level_class_flow = std::uint32_t{address.service_level} << 28 |
                          std::uint32_t{route.traffic_class} << 20 | (route.flow_label & 0xfffff),
      .gid = route.destination,
      .qp = raw(to.qp),
      .qkey = raw(to.qkey)};
}

inline void set_target(transport::SendWqe& wqe, const DatagramSegment& segment) {
  const std::uint32_t level_class_flow = segment.level_class_flow.get();
  Address address{.port = segment.port,
                  .lid = Lid{segment.lid.get()},
                  .service_level = static_cast<std::uint8_t>(level_class_flow >> 28),
                  .source_path_bits = static_cast<std::uint8_t>(segment.grh_and_path_bits & 0x7f)};
  if ((segment.grh_and_path_bits & DatagramSegment::has_grh) != 0) {
    address.global = {.destination = segment.gid,
                      .flow_label = level_class_flow & 0xfffff,
                      .source_gid_index = segment.gid_index,
                      .hop_limit = segment.hop_limit,
                      .traffic_class = static_cast<std::uint8_t>(level_class_flow >> 20)};
  }
  std::construct_at(&wqe.target.datagram,
                    transport::DatagramTarget{address, Qpn{segment.qp.get() & raw(multicast_qpn)},
                                              Qkey{segment.qkey.get()}});
}

}  // namespace softhca::model::connectx
