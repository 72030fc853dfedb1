#include "abi/umad/devices.hpp"

#include "abi/control/device_nodes.hpp"
#include "abi/umad/file.hpp"

namespace softhca::umad {
namespace {

/// While it is open, the port says that it has a subnet manager.
class ManagerClaim final : public control::DeviceFile {
 public:
  ManagerClaim(fabric::Subnet& subnet, fabric::SubnetPort& port) : subnet_(subnet), port_(port) {
    show(true);
  }
  ManagerClaim(const ManagerClaim&) = delete;
  ManagerClaim& operator=(const ManagerClaim&) = delete;
  ~ManagerClaim() override { show(false); }

 private:
  void show(bool held) {
    port_.runs_manager = held;
    subnet_.publish(port_);
  }

  fabric::Subnet& subnet_;
  fabric::SubnetPort& port_;
};

}  // namespace

std::vector<adapter::PortAddress> ports_of(engine::Core& core) {
  std::vector<adapter::PortAddress> ports;
  for (adapter::Adapter& adapter : core.adapters()) {
    if (!adapter.limits().has(QpType::gsi)) continue;
    for (const adapter::Port& port : adapter.ports()) {
      ports.push_back(adapter::PortAddress::of_adapter(adapter.state().index, port.number()));
    }
  }
  std::ranges::stable_sort(ports, {}, [&](adapter::PortAddress port) {
    return std::pair(core.subnet().find(port) == nullptr,
                     fabric::adapter_port_at(core.fabric(), port).link_layer);
  });
  return ports;
}

Result<std::unique_ptr<control::DeviceFile>> open(subnet::SubnetServices& services,
                                                  std::string_view node_name,
                                                  control::Message& reply) {
  const std::vector<adapter::PortAddress> ports = ports_of(services.core());
  const auto node = control::mad_node_of(node_name);
  if (!node || node->index >= ports.size()) return refuse(reasons::SystemError{ENOENT});
  const adapter::PortAddress address = ports[node->index];
  if (!services.core().adapters()[address.node].present()) {
    return refuse(reasons::SystemError{ENOENT});
  }
  SOFTHCA_LET(readiness, control::Readiness::create());
  if (!node->is_issm) {
    reply.descriptors.push_back(readiness.take_reader());
    return std::make_unique<File>(services, address, std::move(readiness));
  }
  fabric::Subnet& subnet = services.core().subnet();
  fabric::SubnetPort* port = subnet.find(address);
  if (port == nullptr) return refuse(reasons::SystemError{ENOENT});
  if (port->runs_manager || subnet.hosts_manager(*port))
    return refuse(reasons::SystemError{EAGAIN});
  reply.descriptors.push_back(readiness.take_reader());
  return std::make_unique<ManagerClaim>(subnet, *port);
}

}  // namespace softhca::umad
