#include "fabric/forwarding.hpp"

namespace softhca::fabric {

Audience::Audience(const adapter::SharedFabric& fabric, const adapter::PortRecord& sender,
                   Lid group)
    : sender_(sender),
      open_to_all_(sender.link_layer == LinkLayer::ethernet ||
                   fabric.state().subnet_manager == SubnetManager::builtin) {
  if (open_to_all_) return;
  reached_.set(bit_of(sender.place));
  std::bitset<max_switches> passed;
  flood(fabric, sender.place, group, passed, [&](PortAddress /*out*/, PortAddress in) {
    if (!in.on_switch()) reached_.set(bit_of(in));
  });
}

bool Audience::includes(const adapter::PortRecord& port) const {
  if (port.link_layer != sender_.link_layer || !port.up) return false;
  return open_to_all_ ? port.manager_lid == sender_.manager_lid : reached_[bit_of(port.place)];
}

}  // namespace softhca::fabric
