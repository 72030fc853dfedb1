// A node's attributes as its subnet management agent reads and writes them.
#pragma once

#include "fabric/subnet.hpp"
#include "wire/mad.hpp"

namespace softhca::subnet {

/// One attribute of the node that a request has reached by the port `entry`.
struct AttributeName {
  adapter::PortAddress entry;
  wire::SmpAttribute attribute{};
  std::uint32_t modifier = 0;
};

/// A value, or the MAD status that says why there is none.
template <class Value = void>
using OrStatus = tl::expected<Value, std::uint16_t>;

inline constexpr std::size_t pkeys_per_block = 32;
inline constexpr std::size_t guids_per_block = 8;
inline constexpr std::size_t lids_per_block = 64;
inline constexpr std::size_t groups_per_block = 32;

wire::NodeInfo node_info(fabric::Subnet& subnet, adapter::PortAddress entry);
wire::PortInfo port_info(const fabric::SubnetPort& port, PortNumber entry);

OrStatus<wire::SmpData> get_attribute(fabric::Subnet& subnet, const AttributeName& name);
/// All of it or nothing.
OrStatus<> set_attribute(fabric::Subnet& subnet, const AttributeName& name,
                         const wire::SmpData& data);

}  // namespace softhca::subnet
