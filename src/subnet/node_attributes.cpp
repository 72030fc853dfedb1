#include "subnet/node_attributes.hpp"

#include "base/big_endian.hpp"
#include "subnet/port_settings.hpp"
#include "wire/layout.hpp"

namespace softhca::subnet {
namespace {

using adapter::SwitchRecord;
using fabric::SubnetPort;
using wire::SmpAttribute;
using wire::SmpData;

constexpr tl::unexpected<std::uint16_t> unsupported{wire::mad_status_unsupported};
constexpr tl::unexpected<std::uint16_t> invalid{wire::mad_status_invalid_field};

template <class Format>
SmpData packed(const Format& format) {
  SmpData data;
  wire::pack_into(data, format);
  return data;
}

/// What the modifier's fields select, for each attribute that has any.
class NodeAccess {
 public:
  NodeAccess(fabric::Subnet& subnet, const AttributeName& name)
      : subnet_(subnet),
        name_(name),
        node_(subnet.node(name.entry)),
        end_port_(subnet.port(name.entry.end_port())) {}

  OrStatus<SmpData> get() const {
    switch (name_.attribute) {
      case SmpAttribute::node_description: {
        const std::string text = node_.description();
        return load_prefix<SmpData>(std::as_bytes(std::span(text)));
      }
      case SmpAttribute::node_info: return packed(node_info(subnet_, name_.entry));
      case SmpAttribute::guid_info: return get_guids();
      case SmpAttribute::port_info:
        return named_port().map(
            [&](const SubnetPort* port) { return packed(port_info(*port, name_.entry.port)); });
      // No port has FDR10.
      case SmpAttribute::vendor_port_info: return named_port().map([](auto) { return SmpData{}; });
      case SmpAttribute::pkey_table: return get_pkeys();
      case SmpAttribute::lane_mapping:
      case SmpAttribute::lane_arbitration: return lane_table().map([](SmpData* it) { return *it; });
      default: return node_.is_switch() ? get_of_switch() : unsupported;
    }
  }

  OrStatus<> set(const SmpData& data) const {
    switch (name_.attribute) {
      case SmpAttribute::port_info:
        return named_port().and_then([&](SubnetPort* port) -> OrStatus<> {
          if (configure(subnet_, *port, wire::unpack_from<wire::PortInfo>(data))) return {};
          return invalid;
        });
      // What these two hold is fixed, and a Set shows it as a Get does.
      case SmpAttribute::guid_info:
      case SmpAttribute::vendor_port_info: return {};
      case SmpAttribute::pkey_table: return set_pkeys(data);
      case SmpAttribute::lane_mapping:
      case SmpAttribute::lane_arbitration:
        return lane_table().map([&](SmpData* it) { *it = data; });
      default: return node_.is_switch() ? set_of_switch(data) : unsupported;
    }
  }

 private:
  [[nodiscard]] SwitchRecord& tables() const {
    return fabric::switch_at(subnet_.shared(), name_.entry);
  }
  [[nodiscard]] PortNumber low_byte() const { return static_cast<PortNumber>(name_.modifier); }

  /// On an adapter, 0 is the port that the request came by.
  [[nodiscard]] OrStatus<SubnetPort*> named_port() const {
    if (low_byte() >= node_.ports.size()) return invalid;
    return low_byte() == 0 ? &end_port_ : &node_.ports[low_byte()];
  }

  [[nodiscard]] OrStatus<SmpData> get_guids() const {
    const std::vector<Guid> guids = subnet_.guids_of(end_port_);
    const std::size_t first = name_.modifier * guids_per_block;
    if (first >= guids.size()) return invalid;
    std::array<Be64, guids_per_block> block{};
    for (std::size_t i = 0; i < block.size() && first + i < guids.size(); ++i) {
      block[i] = raw(guids[first + i]);
    }
    return std::bit_cast<SmpData>(block);
  }

  /// Empty if there is no such block. Of a switch's ports only port 0 has a table.
  [[nodiscard]] std::span<const Pkey> pkey_block() const {
    const std::span<const Pkey> table = subnet_.pkeys_of(end_port_);
    const std::size_t first = (name_.modifier & 0xffff) * pkeys_per_block;
    if (first >= table.size() || (node_.is_switch() && name_.modifier >> 16 != 0)) return {};
    return table.subspan(first, std::min(pkeys_per_block, table.size() - first));
  }

  [[nodiscard]] OrStatus<SmpData> get_pkeys() const {
    if (pkey_block().empty()) return invalid;
    std::array<Be16, pkeys_per_block> block{};
    std::ranges::transform(pkey_block(), block.begin(), [](Pkey pkey) { return raw(pkey); });
    return std::bit_cast<SmpData>(block);
  }

  [[nodiscard]] OrStatus<> set_pkeys(const SmpData& data) const {
    std::vector<Pkey> pkeys(pkey_block().size());
    if (pkeys.empty()) return invalid;
    for (std::size_t i = 0; i < pkeys.size(); ++i) pkeys[i] = Pkey{load<Be16>(&data[2 * i]).get()};
    if (end_port_.host == nullptr) {
      node_.pkeys = pkeys;
    } else {
      (void)end_port_.host->set_pkeys(static_cast<std::uint16_t>(name_.modifier * pkeys_per_block),
                                      pkeys);
    }
    return {};
  }

  [[nodiscard]] OrStatus<SmpData*> lane_table() const {
    const OrStatus<SubnetPort*> port = node_.is_switch() ? named_port() : &end_port_;
    if (!port) return invalid;
    if (name_.attribute == SmpAttribute::lane_arbitration) {
      constexpr std::uint32_t low_priority = 1, high_priority = 3;
      const std::uint32_t block = name_.modifier >> 16;
      if (block != low_priority && block != high_priority) return invalid;
      return &(*port)->lane_arbitration[block];
    }
    const std::uint32_t input = node_.is_switch() ? name_.modifier >> 8 : 0;
    if (input >= node_.ports.size()) return invalid;
    // At first the sixteen service levels go twice round the eight lanes.
    const auto usual = load_prefix<SmpData>(bytes_in(Be64(0x0123456701234567)));
    return &(*port)->lane_mappings.try_emplace(input, usual).first->second;
  }

  /// Calls `visit(word, place)` for each row of a block of the multicast table.
  [[nodiscard]] bool for_each_group(auto visit) const {
    const std::size_t first = (name_.modifier & 0x1ff) * groups_per_block;
    const std::size_t position = name_.modifier >> 28;
    if (first >= SwitchRecord::multicast_capacity || position > node_.info.port_count / 16U) {
      return false;
    }
    for (std::size_t i = 0; i < groups_per_block; ++i) {
      visit(tables().multicast[first + i][position], 2 * i);
    }
    return true;
  }

  [[nodiscard]] bool for_each_lid(auto visit) const {
    if (name_.modifier >= SwitchRecord::unicast_capacity / lids_per_block) return false;
    for (std::size_t i = 0; i < lids_per_block; ++i) {
      visit(static_cast<Lid>(name_.modifier * lids_per_block + i), i);
    }
    return true;
  }

  [[nodiscard]] OrStatus<SmpData> get_of_switch() const {
    SmpData data{};
    const auto read_lid = [&](Lid lid, std::size_t at) { data[at] = std::byte{tables().row(lid)}; };
    const auto read_group = [&](std::uint16_t word, std::size_t at) {
      store(&data[at], Be16(word));
    };
    switch (name_.attribute) {
      case SmpAttribute::switch_info: return packed(node_.switch_info);
      case SmpAttribute::unicast_table:
        return for_each_lid(read_lid) ? OrStatus<SmpData>(data) : invalid;
      case SmpAttribute::multicast_table:
        return for_each_group(read_group) ? OrStatus<SmpData>(data) : invalid;
      default: return unsupported;
    }
  }

  [[nodiscard]] bool set_switch_info(const wire::SwitchInfo& wanted) const {
    if (wanted.unicast_top >= first_multicast_lid) return false;
    tables().top = node_.switch_info.unicast_top = wanted.unicast_top;
    node_.switch_info.life_time = wanted.life_time;
    // Writing a one clears it.
    if (wanted.port_state_changed) node_.switch_info.port_state_changed = false;
    return true;
  }

  [[nodiscard]] OrStatus<> set_of_switch(const SmpData& data) const {
    const auto write_lid = [&](Lid lid, std::size_t at) {
      tables().set_row(lid, std::to_integer<PortNumber>(data[at]));
    };
    const auto write_group = [&](std::uint16_t& word, std::size_t at) {
      word = load<Be16>(&data[at]).get();
    };
    OrStatus<> outcome = unsupported;
    const auto conclude = [&](bool valid) { outcome = valid ? OrStatus<>() : invalid; };
    subnet_.reroute([&] {
      if (name_.attribute == SmpAttribute::switch_info) {
        conclude(set_switch_info(wire::unpack_from<wire::SwitchInfo>(data)));
      } else if (name_.attribute == SmpAttribute::unicast_table) {
        conclude(for_each_lid(write_lid));
      } else if (name_.attribute == SmpAttribute::multicast_table) {
        conclude(for_each_group(write_group));
      }
    });
    return outcome;
  }

  fabric::Subnet& subnet_;
  const AttributeName& name_;
  fabric::SubnetNode& node_;
  SubnetPort& end_port_;
};

}  // namespace

wire::NodeInfo node_info(fabric::Subnet& subnet, adapter::PortAddress entry) {
  wire::NodeInfo info = subnet.node(entry).info;
  info.port_guid = subnet.guid_of(subnet.port(entry.end_port()));
  info.local_port = entry.port;
  return info;
}

wire::PortInfo port_info(const SubnetPort& port, PortNumber entry) {
  wire::PortInfo info = port.info;
  info.local_port = entry;
  if (port.host == nullptr) return info;
  const auto count = [&](adapter::Count what) {
    return static_cast<std::uint16_t>(
        std::min<std::uint64_t>(port.host->record().counts[raw(what)], UINT16_MAX));
  };
  info.pkey_violations = count(adapter::Count::bad_pkey);
  info.qkey_violations = count(adapter::Count::bad_qkey);
  return info;
}

OrStatus<SmpData> get_attribute(fabric::Subnet& subnet, const AttributeName& name) {
  return NodeAccess(subnet, name).get();
}

OrStatus<> set_attribute(fabric::Subnet& subnet, const AttributeName& name, const SmpData& data) {
  return NodeAccess(subnet, name).set(data);
}

}  // namespace softhca::subnet
