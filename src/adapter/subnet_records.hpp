// The InfiniBand subnet as the engine sees it: cables, and switches with their forwarding tables.
// Like the other shared records, all zero is unused.
#pragma once

#include <array>
#include <atomic>

#include "base/flag_set.hpp"
#include "softhca/ids.hpp"
#include "wire/port_state.hpp"

namespace softhca::adapter {

using wire::PhysicalState;
using wire::PortState;

/// A port of an adapter or of a switch. A switch's port 0 is where its own agents are.
struct PortAddress {
  enum class Kind : std::uint8_t { none, adapter, switch_node };

  Kind kind{};
  /// Among those of its kind.
  std::uint8_t node = 0;
  PortNumber port = 0;

  static constexpr PortAddress of_adapter(std::size_t index, PortNumber number) {
    return {Kind::adapter, static_cast<std::uint8_t>(index), number};
  }
  static constexpr PortAddress of_switch(std::size_t index, PortNumber number = 0) {
    return {Kind::switch_node, static_cast<std::uint8_t>(index), number};
  }

  [[nodiscard]] constexpr bool exists() const { return kind != Kind::none; }
  [[nodiscard]] constexpr bool on_switch() const { return kind == Kind::switch_node; }
  [[nodiscard]] constexpr PortAddress sibling(PortNumber number) const {
    return {kind, node, number};
  }
  /// The port that has the LID and the agents for this one.
  [[nodiscard]] constexpr PortAddress end_port() const { return on_switch() ? sibling(0) : *this; }
  constexpr auto operator<=>(const PortAddress&) const = default;
};

/// One end of a link.
struct LinkRecord {
  std::atomic<PortState> state;
  PortAddress peer;
};

/// Whether `lid` is one of the 2^`mask_count` from `base` on.
constexpr bool covers(Lid base, std::uint8_t mask_count, Lid lid) {
  return base != Lid{} && (raw(base) ^ raw(lid)) >> (mask_count % 8) == 0;
}

struct SwitchRecord {
  static constexpr PortNumber no_port = 0xff;
  static constexpr std::uint16_t unicast_capacity = raw(first_multicast_lid);
  static constexpr std::uint16_t multicast_capacity = 4096;
  /// Sixteen ports in each word.
  using PortMask = std::array<std::uint16_t, 16>;

  PortNumber port_count;
  Lid lid;
  /// Higher LIDs are not forwarded.
  Lid top;
  std::array<LinkRecord, 256> links;
  /// Inverted, so that an untouched row leads nowhere.
  std::array<std::atomic<std::uint8_t>, unicast_capacity> unicast;
  std::array<PortMask, multicast_capacity> multicast;

  [[nodiscard]] PortNumber row(Lid destination) const {
    return static_cast<PortNumber>(~unicast[raw(destination) % unicast_capacity].load());
  }
  void set_row(Lid destination, PortNumber port) {
    unicast[raw(destination) % unicast_capacity] = static_cast<std::uint8_t>(~port);
  }
  [[nodiscard]] PortNumber port_for(Lid destination) const {
    return destination == Lid{} || destination > top ? no_port : row(destination);
  }
  [[nodiscard]] bool copies_to(Lid group, PortNumber port) const {
    const std::uint32_t index = raw(group) - raw(first_multicast_lid);
    return index < multicast_capacity && (multicast[index][port / 16] >> (port % 16) & 1) != 0;
  }
};

/// What one adapter port knows of each LID.
struct DestinationTable {
  /// Where packets arrive, as long as the fabric's topology is still `stamp`.
  struct alignas(8) Arrival {
    std::uint32_t stamp;
    PortAddress port;
  };
  struct Row {
    std::atomic<Arrival> arrival;
    /// Sent there, and not yet added to the counters of the switches on the way.
    std::atomic<std::uint64_t> packets, bytes;
  };

  FlagSet<1U << 16> uncounted;
  std::array<Row, 1U << 16> rows;

  void count(Lid lid, std::uint64_t packets, std::uint64_t bytes) {
    Row& row = rows[raw(lid)];
    row.bytes += bytes;
    if (row.packets.fetch_add(packets) == 0) uncounted.add(raw(lid));
  }
};

}  // namespace softhca::adapter
