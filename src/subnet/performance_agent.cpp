#include "subnet/performance_agent.hpp"

#include "wire/mad_classes.hpp"

namespace softhca::subnet {
namespace {

using adapter::PortAddress;

constexpr std::uint16_t port_counters = 0x12, extended_counters = 0x1d;
constexpr PortNumber all_ports = 0xff;
// The class's capabilities.
constexpr std::uint16_t selects_all_ports = 1U << 8, extended_width = 1U << 9,
                        counts_waiting = 1U << 12;

/// A counter by its name in sysfs, or without a name a gap. A Set has a bit for each counter.
struct CounterField {
  std::string_view name;
  unsigned width;
};

constexpr std::array<CounterField, 19> narrow_fields{{
    {"symbol_error", 16},
    {"link_error_recovery", 8},
    {"link_downed", 8},
    {"port_rcv_errors", 16},
    {"port_rcv_remote_physical_errors", 16},
    {"port_rcv_switch_relay_errors", 16},
    {"port_xmit_discards", 16},
    {"port_xmit_constraint_errors", 8},
    {"port_rcv_constraint_errors", 8},
    {{}, 8},
    {"local_link_integrity_errors", 4},
    {"excessive_buffer_overrun_errors", 4},
    {{}, 16},
    {"VL15_dropped", 16},
    {"port_xmit_data", 32},
    {"port_rcv_data", 32},
    {"port_xmit_packets", 32},
    {"port_rcv_packets", 32},
    {"port_xmit_wait", 32},
}};

constexpr std::array<CounterField, 9> wide_fields{{
    {{}, 32},
    {"port_xmit_data", 64},
    {"port_rcv_data", 64},
    {"port_xmit_packets", 64},
    {"port_rcv_packets", 64},
    {"unicast_xmit_packets", 64},
    {"unicast_rcv_packets", 64},
    {"multicast_xmit_packets", 64},
    {"multicast_rcv_packets", 64},
}};

/// The start of both attributes.
struct CounterChoice {
  PortNumber port = 0;
  std::uint16_t counters = 0;

  void layout(auto&& io) {
    io.reserved(8);
    io.field(port, 8);
    io.field(counters, 16);
  }
};

/// Empty if there is no such port.
std::vector<PortAddress> selected_ports(engine::Core& core, PortAddress entry,
                                        PortNumber selected) {
  const unsigned count = core.subnet().node(entry).info.port_count;
  if (selected == 0 && !entry.on_switch()) return {entry};
  if (selected <= count) return {entry.sibling(selected)};
  std::vector<PortAddress> ports;
  for (unsigned number = 1; selected == all_ports && entry.on_switch() && number <= count;
       ++number) {
    ports.push_back(entry.sibling(static_cast<PortNumber>(number)));
  }
  return ports;
}

adapter::Port& adapter_port(engine::Core& core, PortAddress port) {
  return core.adapters()[port.node].ports()[port.port - 1];
}

void clear(engine::Core& core, PortAddress port, std::span<const CounterField> fields,
           unsigned chosen) {
  for (const CounterField& field : fields) {
    if (field.name.empty()) continue;
    if ((chosen & 1) != 0 && port.on_switch()) core.subnet().port(port).counts.erase(field.name);
    if ((chosen & 1) != 0 && !port.on_switch()) adapter_port(core, port).clear_counter(field.name);
    chosen >>= 1;
  }
}

std::uint16_t answer_counters(engine::Core& core, PortAddress entry,
                              std::span<const CounterField> fields, bool clears,
                              std::span<std::byte> data) {
  auto selection = wire::unpack_from<CounterChoice>(data);
  const std::vector<PortAddress> ports = selected_ports(core, entry, selection.port);
  if (ports.empty()) return wire::mad_status_invalid_field;
  if (entry.on_switch()) core.subnet().update_switch_counters();

  std::map<std::string_view, std::uint64_t> sums;
  for (const PortAddress port : ports) {
    if (clears) clear(core, port, fields, selection.counters);
    if (port.on_switch()) {
      for (const auto& [name, value] : core.subnet().port(port).counts) sums[name] += value;
    } else {
      for (const auto& [name, value] : adapter_port(core, port).counters().counters)
        sums[name] = value;
    }
  }
  std::ranges::fill(data, std::byte{0});
  wire::FieldWriter writer(data);
  selection.layout(writer);
  for (const CounterField& field : fields) {
    // They stop at their largest value.
    writer.field(std::min(sums[field.name], UINT64_MAX >> (64 - field.width)), field.width);
  }
  return 0;
}

}  // namespace

void answer_performance_request(engine::Core& core, PortAddress entry, wire::Mad& mad) {
  const wire::MadHeader header = wire::header_of(mad);
  const bool clears = header.method == wire::MadMethod::set;
  const auto data = std::span(mad).subspan(wire::smp_data_offset);
  std::uint16_t status = 0;
  if (header.class_version != 1) {
    status = wire::mad_status_bad_version;
  } else if (header.attribute == wire::ClassInfo::attribute && !clears) {
    const int capabilities =
        extended_width | counts_waiting | (entry.on_switch() ? selects_all_ports : 0);
    wire::pack_into(data,
                    wire::ClassInfo{.capabilities = static_cast<std::uint16_t>(capabilities)});
  } else if (header.attribute == port_counters) {
    status = answer_counters(core, entry, narrow_fields, clears, data);
  } else if (header.attribute == extended_counters) {
    status = answer_counters(core, entry, wide_fields, clears, data);
  } else {
    status = wire::mad_status_unsupported;
  }
  wire::turn_round(mad, status);
}

}  // namespace softhca::subnet
