// Switches and cables as a file names them, checked against each other and the adapters.
#pragma once

#include <map>

#include "base/complaint.hpp"
#include "softhca/topology.hpp"

namespace softhca::config {

/// Every text that `pattern` stands for. As in a shell, "a{1..2}:{3..4}" is a1:3, a1:4, a2:3, a2:4.
Outcome<std::vector<std::string>> expand_ranges(std::string_view pattern);

class Cabling {
 public:
  explicit Cabling(const std::vector<AdapterSpec>& adapters);

  Outcome<SwitchSpec> add_switch(const std::string& name, PortNumber ports);
  /// Gives the port that `text` names, as "NODE:PORT", to the cable on `line`.
  Outcome<CableEnd> plug(std::string_view text, std::uint32_t line);

 private:
  struct Node {
    std::vector<LinkLayer> ports;
    bool is_virtual = false;
    /// The line of each port's cable.
    std::map<std::uint64_t, std::uint32_t> cables;
  };

  std::map<std::string, Node, std::less<>> nodes_;
  std::size_t switches_ = 0;
};

}  // namespace softhca::config
