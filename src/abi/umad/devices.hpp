// The umad and issm devices of a fabric: which port each stands for, and opening them.
#pragma once

#include <string_view>

#include "abi/control/device_file.hpp"
#include "subnet/subnet_services.hpp"

namespace softhca::umad {

/// By the N of umadN. The subnet's ports come first, since libibumad looks at only 64 devices; they
/// alone have an issmN too.
std::vector<adapter::PortAddress> ports_of(engine::Core& core);

/// Adds the program's descriptor to `reply`. While another holds an issm device, EAGAIN.
Result<std::unique_ptr<control::DeviceFile>> open(subnet::SubnetServices& services,
                                                  std::string_view node_name,
                                                  control::Message& reply);

}  // namespace softhca::umad
