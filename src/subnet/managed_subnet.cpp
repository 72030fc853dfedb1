#include "subnet/managed_subnet.hpp"

#include "base/big_endian.hpp"
#include "subnet/node_attributes.hpp"
#include "subnet/subnet_agent.hpp"

namespace softhca::subnet {
namespace {

using fabric::SubnetPort;
using wire::RecordKind;
using wire::SmpAttribute;

/// Offers the records that belong to one end port. Each starts with its LID.
class Describer {
 public:
  Describer(fabric::Subnet& subnet, const SubnetPort& end_port, Selection& selection)
      : subnet_(subnet),
        end_port_(end_port),
        node_(subnet.node(end_port.address)),
        selection_(selection) {}

  void node() const {
    offer([&](auto& io) {
      io.reserved(16);
      node_info(subnet_, end_port_.address).layout(io);
      io.field(ByteView(attribute(SmpAttribute::node_description, 0)));
    });
  }

  void ports() const {
    // With this bit of the modifier, a port need only have the capabilities that are asked for.
    constexpr std::uint64_t has_capabilities = 1U << 7;
    constexpr std::size_t capabilities_offset = 24;
    const Query& query = selection_.query();
    std::uint32_t needed = 0;
    if (query.modifier >> 31 != 0 && query.has(has_capabilities)) {
      selection_.ignore(has_capabilities);
      needed = load<Be32>(&query.record[capabilities_offset]).get();
    }
    for (const SubnetPort& port : own_ports()) {
      if ((port.info.capabilities & needed) != needed) continue;
      wire::PortInfo info = port_info(port, end_port_.address.port);
      info.management_key = 0;
      offer([&](auto& io) {
        io.field(port.address.port, 8);
        io.reserved(8);
        info.layout(io);
      });
    }
  }

  void links() const {
    for (const SubnetPort& port : own_ports()) {
      if (!port.linked() || !port.peer.exists()) continue;
      offer([&](auto& io) {
        io.field(port.address.port, 8);
        io.field(port.peer.port, 8);
        io.field(subnet_.port(port.peer.end_port()).info.lid, 16);
      });
    }
  }

  void manager(Instant now) const {
    if (!subnet_.hosts_manager(end_port_)) return;
    offer([&](auto& io) {
      io.reserved(16);
      builtin_manager_info(subnet_, end_port_, now).layout(io);
    });
  }

  void guids() const {
    for (std::uint32_t block = 0; block * guids_per_block < end_port_.info.guids; ++block) {
      const wire::SmpData table = attribute(SmpAttribute::guid_info, block);
      offer([&](auto& io) {
        io.field(block, 8);
        for (const unsigned bits : {8, 32}) io.reserved(bits);
        for (std::size_t at = 0; at < table.size(); at += sizeof(Guid)) {
          io.field(ByteView(table).subspan(at, sizeof(Guid)));
        }
      });
    }
  }

  void pkey_tables() const {
    for (std::uint32_t block = 0; block * pkeys_per_block < node_.info.pkeys; ++block) {
      offer([&](auto& io) {
        io.field(block, 16);
        io.field(end_port_.address.port, 8);
        io.reserved(24);
        io.field(ByteView(attribute(SmpAttribute::pkey_table, block)));
      });
    }
  }

  void lane_mappings() const {
    for (const SubnetPort& out : own_ports()) {
      for (const SubnetPort& in : own_ports()) {
        if (!in.linked() || !out.linked()) continue;
        const unsigned input = node_.is_switch() ? in.address.port : 0U;
        offer([&](auto& io) {
          io.field(input, 8);
          io.field(out.address.port, 8);
          io.reserved(32);
          io.field(ByteView(attribute(SmpAttribute::lane_mapping, input << 8 | out.address.port))
                       .first(8));
        });
      }
    }
  }

  void lane_arbitration() const {
    for (const SubnetPort& port : own_ports()) {
      for (const unsigned block : {1, 3}) {
        if (!port.linked() || port.address.port == 0) continue;
        offer([&](auto& io) {
          io.field(port.address.port, 8);
          io.field(block, 8);
          io.reserved(32);
          io.field(
              ByteView(attribute(SmpAttribute::lane_arbitration, block << 16 | port.address.port)));
        });
      }
    }
  }

  void switch_info() const {
    if (!node_.is_switch()) return;
    offer([&](auto& io) {
      io.reserved(16);
      node_.switch_info.layout(io);
    });
  }

  void unicast_tables() const {
    const std::uint16_t top = raw(node_.switch_info.unicast_top);
    for (std::uint32_t block = 0; node_.is_switch() && block * lids_per_block <= top; ++block) {
      offer([&](auto& io) {
        io.field(block, 16);
        io.reserved(32);
        io.field(ByteView(attribute(SmpAttribute::unicast_table, block)));
      });
    }
  }

  void multicast_tables() const {
    if (!node_.is_switch() || subnet_.groups.empty()) return;
    const std::uint32_t last = raw(subnet_.groups.rbegin()->first) - raw(first_multicast_lid);
    for (std::uint32_t block = 0; block * groups_per_block <= last; ++block) {
      for (std::uint32_t position = 0; position <= node_.info.port_count / 16U; ++position) {
        offer([&](auto& io) {
          io.field(position, 4);
          io.reserved(3);
          io.field(block, 9);
          io.reserved(32);
          io.field(ByteView(attribute(SmpAttribute::multicast_table, position << 28 | block)));
        });
      }
    }
  }

 private:
  void offer(auto rest) const {
    selection_.offer([&](auto& io) {
      io.field(end_port_.info.lid, 16);
      rest(io);
    });
  }

  [[nodiscard]] std::span<const SubnetPort> own_ports() const {
    return node_.is_switch() ? std::span<const SubnetPort>(node_.ports) : std::span(&end_port_, 1);
  }

  [[nodiscard]] wire::SmpData attribute(SmpAttribute which, std::uint32_t modifier) const {
    return get_attribute(subnet_, {end_port_.address, which, modifier}).value_or(wire::SmpData{});
  }

  fabric::Subnet& subnet_;
  const SubnetPort& end_port_;
  fabric::SubnetNode& node_;
  Selection& selection_;
};

bool describe(const Describer& describer, RecordKind kind, Instant now) {
  switch (kind) {
    case RecordKind::node: describer.node(); break;
    case RecordKind::port: describer.ports(); break;
    case RecordKind::link: describer.links(); break;
    case RecordKind::manager: describer.manager(now); break;
    case RecordKind::guids: describer.guids(); break;
    case RecordKind::pkey_table: describer.pkey_tables(); break;
    case RecordKind::lane_mapping: describer.lane_mappings(); break;
    case RecordKind::lane_arbitration: describer.lane_arbitration(); break;
    case RecordKind::switch_node: describer.switch_info(); break;
    case RecordKind::unicast_table: describer.unicast_tables(); break;
    case RecordKind::multicast_table: describer.multicast_tables(); break;
    default: return false;
  }
  return true;
}

}  // namespace

ManagedSubnet::ManagedSubnet(fabric::Subnet& subnet, const SubnetPort& manager)
    : subnet_(subnet), manager_(manager) {
  for (SubnetPort* port : subnet.end_ports()) {
    if (port->linked() && port->info.manager_lid == manager.info.lid) end_ports_.push_back(port);
  }
}

SubnetPort* ManagedSubnet::port_with(const Gid& gid) const {
  PortAddress place;
  for (adapter::AdapterState& adapter : subnet_.shared().adapters()) {
    for (const adapter::PortRecord& port : adapter.ports) {
      if (port.link_layer == LinkLayer::infiniband && port.gids[0].gid == gid) place = port.place;
    }
  }
  const auto found = std::ranges::find_if(end_ports_, [&](const SubnetPort* port) {
    return port->address == place || subnet_.gid_of(*port) == gid;
  });
  return found != end_ports_.end() ? *found : nullptr;
}

bool select_descriptions(const ManagedSubnet& managed, RecordKind kind, Instant now,
                         Selection& selection) {
  constexpr std::uint64_t has_lid = 1;
  const Query& query = selection.query();
  const Lid lid{load<Be16>(query.record.data()).get()};
  for (const SubnetPort* port : managed.end_ports()) {
    // The manager's own is always tried, which shows whether the kind is known.
    if (query.has(has_lid) && port->info.lid != lid && port != &managed.manager()) continue;
    if (!describe({managed.subnet(), *port, selection}, kind, now)) return false;
    if (selection.size() > Selection::max_records) break;
  }
  return true;
}

}  // namespace softhca::subnet
