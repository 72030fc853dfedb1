#include "host/host.hpp"

#include <net/if.h>

#include <algorithm>

#include "host/machine_addresses.hpp"

namespace softhca::host {

Result<> Host::add_adapter(adapter::Adapter& adapter, const std::string& interface) {
  if (!interface.empty() && ::if_nametoindex(interface.c_str()) == 0) {
    reasons::NoSuchInterface missing{};
    interface.copy(missing.name.data(), missing.name.size());
    return refuse(missing);
  }
  slots_.push_back({&adapter, interface});
  return {};
}

void Host::set_addresses(std::vector<GidEntry> addresses, std::optional<std::uint32_t> mtu) {
  for (const Slot& slot : slots_) {
    std::vector<GidEntry> gids = addresses;
    if (!slot.interface.empty()) {
      std::erase_if(gids,
                    [&](const GidEntry& row) { return row.interface.data() != slot.interface; });
    }
    const std::uint32_t bytes = mtu ? *mtu : interface_mtu(gids);
    for (adapter::Port& port : slot.adapter->ports()) {
      if (!port.ethernet()) continue;
      port.set_interface_mtu(bytes);
      port.set_gids(gids);
    }
  }
  cm_tables_.addresses = std::move(addresses);
}

}  // namespace softhca::host
