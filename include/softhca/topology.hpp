// How a fabric's InfiniBand ports are cabled, and who manages the subnet.
#pragma once

#include <string>
#include <vector>

#include "softhca/ids.hpp"

namespace softhca {

inline constexpr std::size_t max_switches = 256;
inline constexpr PortNumber max_switch_ports = 254;
/// A switch's name is its node description, which has this many bytes.
inline constexpr std::size_t max_switch_name = 63;

struct SwitchSpec {
  /// Differs from those of the other switches, and from every device's.
  std::string name;
  PortNumber ports = 36;

  bool operator==(const SwitchSpec&) const = default;
};

struct CableEnd {
  /// A switch's name, or a physical function's, such as "mlx4_0".
  std::string node;
  PortNumber port = 1;

  bool operator==(const CableEnd&) const = default;
};

/// Joins two InfiniBand ports, of adapters or of switches. A port takes one cable.
struct Cable {
  CableEnd from, to;

  bool operator==(const Cable&) const = default;
};

enum class SubnetManager : std::uint8_t {
  builtin,
  /// InfiniBand ports wait in Init for a program such as opensm.
  none,
};

/// Without switches and cables, all InfiniBand ports hang on "switch0". Otherwise a port that has
/// no cable stays down.
struct Topology {
  std::vector<SwitchSpec> switches;
  std::vector<Cable> cables;
  SubnetManager subnet_manager = SubnetManager::builtin;

  bool operator==(const Topology&) const = default;
};

}  // namespace softhca
