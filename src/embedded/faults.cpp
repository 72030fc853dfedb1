// Faults in the embedded API.
#include "embedded/runtime.hpp"
#include "engine/tap/tap_keeper.hpp"
#include "engine/tap/work_faults.hpp"

namespace softhca {

Result<> embedded::Device::admit(fabric::Verb verb, std::optional<Qpn> qp) const {
  // Otherwise the caller is one of the daemon's own agents.
  if (!runtime.alone()) return {};
  return engine::check_verb(runtime.core().engine(), verb, &adapter.state(), qp);
}

tl::expected<FaultId, FaultError> Fabric::add_fault(std::string_view spec) const {
  return state().core().taps().injector().add(spec);
}

std::vector<Fault> Fabric::faults() const { return state().core().taps().injector().list(); }

bool Fabric::clear_fault(FaultId id) const { return state().core().taps().injector().clear(id); }

void Fabric::clear_faults() const { state().core().taps().injector().clear_all(); }

}  // namespace softhca
