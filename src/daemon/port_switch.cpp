#include "daemon/port_switch.hpp"

namespace softhca::daemon {

Outcome<> switch_port(engine::Core& core, std::string_view node_name, std::uint32_t number,
                      bool up) {
  const std::string name(node_name);
  const auto no_such_port = [&](std::size_t last) {
    return complain(name + " has no port " + std::to_string(number) + "; its last is " +
                    std::to_string(last));
  };
  fabric::Subnet& subnet = core.subnet();
  if (fabric::SubnetPort* port = subnet.find(name, number)) {
    if (!port->peer.exists())
      return complain(name + ":" + std::to_string(number) + " has no cable");
    subnet.plug(*port, up);
    return {};
  }
  std::string known;
  for (adapter::Adapter& adapter : core.adapters()) {
    if (!adapter.present()) continue;
    known += " " + adapter.name();
    if (adapter.name() != name) continue;
    const auto port = adapter.port(number);
    if (!port) return no_such_port(adapter.ports().size());
    (*port)->set_up(up);
    return {};
  }
  for (const fabric::SubnetNode& node : subnet.switches()) {
    known += " " + node.name;
    if (node.name == name) return no_such_port(node.info.port_count);
  }
  return complain("there is no device " + in_quotes(name) + "; this fabric has" + known);
}

}  // namespace softhca::daemon
