#include "config/cabling.hpp"

#include <algorithm>
#include <cctype>

#include "base/text.hpp"
#include "model/catalog.hpp"

namespace softhca::config {
namespace {

constexpr std::size_t max_expansion = max_switches * max_switch_ports;
constexpr std::size_t max_pattern_length = 128;

bool is_valid_name(std::string_view name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.';
  };
  return !name.empty() && name.size() <= max_switch_name && std::ranges::all_of(name, allowed);
}

}  // namespace

Outcome<std::vector<std::string>> expand_ranges(std::string_view pattern) {
  if (pattern.size() > max_pattern_length) {
    return complain("this text is too long; the limit is " + std::to_string(max_pattern_length));
  }
  const std::size_t open = pattern.find('{');
  if (open == pattern.npos) return std::vector{std::string(pattern)};
  const std::size_t dots = pattern.find("..", open);
  const std::size_t close = pattern.find('}', open);
  if (close == pattern.npos || dots > close) {
    return complain("bad range in " + in_quotes(pattern) + "; write one as in {1..8}");
  }
  SOFTHCA_LET(first, parse_number("a range's start", pattern.substr(open + 1, dots - open - 1), 0,
                                  UINT16_MAX));
  SOFTHCA_LET(last, parse_number("this range's end", pattern.substr(dots + 2, close - dots - 2),
                                 first, UINT16_MAX));
  SOFTHCA_LET(tails, expand_ranges(pattern.substr(close + 1)));
  if ((last - first + 1) * tails.size() > max_expansion) {
    return complain("the ranges stand for more than " + std::to_string(max_expansion) + " names");
  }
  std::vector<std::string> texts;
  for (std::uint64_t number = first; number <= last; ++number) {
    const std::string head = std::string(pattern.substr(0, open)) + std::to_string(number);
    for (const std::string& tail : tails) texts.push_back(head + tail);
  }
  return texts;
}

Cabling::Cabling(const std::vector<AdapterSpec>& adapters) {
  for (const model::Function& function : model::functions_of(adapters)) {
    nodes_[function.name] = {function.adapter->ports, function.number != 0};
  }
}

Outcome<SwitchSpec> Cabling::add_switch(const std::string& name, PortNumber ports) {
  if (!is_valid_name(name)) {
    return complain("bad switch name " + in_quotes(name) + ": use 1 to " +
                    std::to_string(max_switch_name) + " letters, digits, '_', '-' and '.'");
  }
  if (++switches_ > max_switches) {
    return complain("too many switches; a fabric has at most " + std::to_string(max_switches));
  }
  if (!nodes_.emplace(name, Node{std::vector(ports, LinkLayer::infiniband)}).second) {
    return complain("there is already a switch or a device called " + in_quotes(name));
  }
  return SwitchSpec{name, ports};
}

Outcome<CableEnd> Cabling::plug(std::string_view text, std::uint32_t line) {
  const std::size_t colon = text.rfind(':');
  if (colon == text.npos) {
    return complain("bad end of a cable " + in_quotes(text) + ": write NODE:PORT, as in leaf0:1");
  }
  const std::string name(text.substr(0, colon));
  auto found = nodes_.find(name);
  // A device's name starts with its model's, whose letter case is free.
  if (found == nodes_.end()) found = nodes_.find(lowercase(name));
  if (found == nodes_.end()) {
    std::vector<std::string_view> names;
    for (const auto& [known, node] : nodes_) names.emplace_back(known);
    return complain("this file has no switch or device " + in_quotes(name) +
                    suggestion(name, names));
  }
  Node& node = found->second;
  if (node.is_virtual) {
    return complain(name + " is a virtual function, and uses its physical function's cables");
  }
  SOFTHCA_LET(port,
              parse_number("a port of " + name, text.substr(colon + 1), 1, node.ports.size()));
  if (node.ports[port - 1] != LinkLayer::infiniband) {
    return complain(in_quotes(text) + " is an Ethernet port; cables join InfiniBand ports");
  }
  if (const auto [other, is_new] = node.cables.emplace(port, line); !is_new) {
    return complain(in_quotes(text) + " already has the cable of line " +
                    std::to_string(other->second));
  }
  return CableEnd{found->first, static_cast<PortNumber>(port)};
}

}  // namespace softhca::config
