#include "daemon/faults.hpp"

#include "abi/control/faults.hpp"
#include "abi/control/lifetime.hpp"
#include "base/packing.hpp"
#include "engine/tap/tap_keeper.hpp"

namespace softhca::daemon {
namespace {

using control::FaultRequest;
using control::Message;

Message list_faults(engine::Core& core, std::optional<FaultId> only) {
  Message reply{.body = to_bytes(control::FaultListing{core.fabric().state().seed})};
  for (const Fault& fault : core.taps().injector().list()) {
    if (only && fault.id != *only) continue;
    const fabric::FaultSpec& spec = fabric::tap_state_of(core.fabric()).faults.find(fault.id)->spec;
    control::FaultRow row{raw(fault.id), on_data_path(spec.verb), fault.matched, fault.struck};
    fault.spec.copy(row.spec.data(), row.spec.size() - 1);
    append_bytes(reply.body, bytes_in(row));
  }
  return reply;
}

Message add_fault(engine::Core& core, ByteView bytes) {
  const std::string_view spec = control::text_in(bytes);
  const auto id = core.taps().injector().add(spec);
  if (!id) return control::refusal(EINVAL, describe(id.error(), spec));
  return list_faults(core, *id);
}

Message clear_faults(engine::Core& core, ByteView bytes) {
  engine::Injector& injector = core.taps().injector();
  const std::vector<FaultId> ids = load_all<FaultId>(bytes);
  for (const FaultId id : ids) {
    if (injector.text_of(id).empty()) {
      return control::refusal(
          ENOENT, "there is no fault " + std::to_string(raw(id)) + "; see 'softhca fault list'");
    }
  }
  if (ids.empty()) injector.clear_all();
  for (const FaultId id : ids) injector.clear(id);
  return list_faults(core, std::nullopt);
}

}  // namespace

Result<> start_taps(engine::Core& core, const config::Description& description) {
  if (description.capture) SOFTHCA_TRY(core.taps().start_capture(*description.capture));
  for (const std::string& spec : description.faults) {
    // `run` has checked it, with words.
    if (!core.taps().injector().add(spec)) return refuse(reasons::SystemError{EINVAL});
  }
  return {};
}

Message serve_fault_request(engine::Core& core, ByteView body) {
  const ByteView rest = bytes_after<FaultRequest>(body);
  switch (load_prefix<FaultRequest>(body).action) {
    case FaultRequest::Action::add: return add_fault(core, rest);
    case FaultRequest::Action::clear: return clear_faults(core, rest);
    default: return list_faults(core, std::nullopt);
  }
}

}  // namespace softhca::daemon
