#include "preload/devices/verb_faults.hpp"

#include <rdma/rdma_user_cm.h>

#include "base/device_set.hpp"
#include "engine/tap/work_faults.hpp"
#include "fabric/tap_state.hpp"
#include "preload/environment.hpp"

namespace softhca::preload::verb_faults {
namespace {

using fabric::Verb;
using namespace uverbs;

struct Call {
  std::optional<Verb> verb;
  std::optional<Handle> qp;
};

// A doorbell gets this far only to be refused.
Call call_of(const RingSendQueue& /*request*/) { return {}; }
Call call_of(const ArmCq& /*request*/) { return {}; }
// Faults have no names for these.
Call call_of(const ModerateCq& /*request*/) { return {}; }
Call call_of(const CreateWq& /*request*/) { return {}; }
Call call_of(const QueryContext& /*request*/) { return {}; }
Call call_of(const OpenEvents& /*request*/) { return {}; }
Call call_of(const RegisterDmabuf& /*request*/) { return {}; }
Call call_of(const QueryRegion& /*request*/) { return {}; }
Call call_of(const AdviseRegions& /*request*/) { return {}; }
Call call_of(const CallModel& /*request*/) { return {}; }
Call call_of(const Nothing& /*request*/) { return {}; }
Call call_of(const ModifyWq& /*request*/) { return {}; }
Call call_of(const CreateIndirectionTable& /*request*/) { return {}; }

Call call_of(const GetContext& /*request*/) { return {Verb::open_device}; }
Call call_of(const QueryDevice& /*request*/) { return {Verb::query_device}; }
Call call_of(const QueryPort& /*request*/) { return {Verb::query_port}; }
Call call_of(const CreateChannel& /*request*/) { return {Verb::create_comp_channel}; }
Call call_of(const AllocateDomain& /*request*/) { return {Verb::alloc_pd}; }
Call call_of(const OpenXrcDomain& /*request*/) { return {Verb::open_xrcd}; }
Call call_of(const RegisterRegion& /*request*/) { return {Verb::reg_mr}; }
Call call_of(const RegisterDeviceMemory& /*request*/) { return {Verb::reg_mr}; }
Call call_of(const ChangeRegion& /*request*/) { return {Verb::rereg_mr}; }
Call call_of(const AllocateWindow& /*request*/) { return {Verb::alloc_mw}; }
Call call_of(const CreateAddress& /*request*/) { return {Verb::create_ah}; }
Call call_of(const CreateCq& /*request*/) { return {Verb::create_cq}; }
Call call_of(const ResizeCq& /*request*/) { return {Verb::resize_cq}; }
Call call_of(const CreateSrq& /*request*/) { return {Verb::create_srq}; }
Call call_of(const ModifySrq& /*request*/) { return {Verb::modify_srq}; }
Call call_of(const QuerySrq& /*request*/) { return {Verb::query_srq}; }
Call call_of(const CreateQp& /*request*/) { return {Verb::create_qp}; }
Call call_of(const CreateRssQp& /*request*/) { return {Verb::create_qp}; }
Call call_of(const OpenQp& /*request*/) { return {Verb::open_qp}; }
Call call_of(const ModifyQp& request) { return {Verb::modify_qp, request.qp}; }
Call call_of(const QueryQp& request) { return {Verb::query_qp, request.qp}; }
Call call_of(const CreateFlow& request) { return {Verb::create_flow, request.qp}; }
Call call_of(const ChangeMembership& request) {
  return {request.attach ? Verb::attach_mcast : Verb::detach_mcast, request.qp};
}

Call call_of(const Destroy& request) {
  switch (request.kind) {
    case ObjectKind::protection_domain: return {Verb::dealloc_pd};
    case ObjectKind::xrc_domain: return {Verb::close_xrcd};
    case ObjectKind::region: return {Verb::dereg_mr};
    case ObjectKind::window: return {Verb::dealloc_mw};
    case ObjectKind::completion_queue: return {Verb::destroy_cq};
    case ObjectKind::shared_receive_queue: return {Verb::destroy_srq};
    case ObjectKind::queue_pair: return {Verb::destroy_qp, request.handle};
    case ObjectKind::flow: return {Verb::destroy_flow};
    default: return {};
  }
}

}  // namespace

std::optional<Verb> cm_verb_of(std::uint32_t command) {
  switch (command) {
    case RDMA_USER_CM_CMD_CREATE_ID: return Verb::rdma_create_id;
    case RDMA_USER_CM_CMD_SET_OPTION: return Verb::rdma_set_option;
    case RDMA_USER_CM_CMD_BIND_IP:
    case RDMA_USER_CM_CMD_BIND: return Verb::rdma_bind_addr;
    case RDMA_USER_CM_CMD_RESOLVE_IP:
    case RDMA_USER_CM_CMD_RESOLVE_ADDR: return Verb::rdma_resolve_addr;
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE: return Verb::rdma_resolve_route;
    case RDMA_USER_CM_CMD_LISTEN: return Verb::rdma_listen;
    case RDMA_USER_CM_CMD_CONNECT: return Verb::rdma_connect;
    case RDMA_USER_CM_CMD_ACCEPT: return Verb::rdma_accept;
    case RDMA_USER_CM_CMD_REJECT: return Verb::rdma_reject;
    case RDMA_USER_CM_CMD_DISCONNECT: return Verb::rdma_disconnect;
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST:
    case RDMA_USER_CM_CMD_JOIN_MCAST: return Verb::rdma_join_multicast;
    default: return std::nullopt;
  }
}

NamedCall name_call(Session& session, const OpenFile& file, const uverbs::Command& command) {
  if (command.method != nullptr && command.method->firmware != nullptr) {
    return {Verb::devx, {}, command.method->firmware->opcode_in(command.data)};
  }
  const Call call = std::visit([](const auto& which) { return call_of(which); }, command.request);
  if (!call.qp) return {call.verb};
  return {call.verb,
          Qpn{session.adapter(file.adapter).qp(adapter::number_in(*call.qp)).identity.load()}};
}

Result<> check(Session& session, const OpenFile& file, const uverbs::Command& command) {
  if (!is_tapped(session.engine().site().fabric, fabric::Tap::verbs)) return {};
  const auto [verb, qp, opcode] = name_call(session, file, command);
  return verb ? check_verb(session.engine(), *verb, &session.adapter(file.adapter), qp, opcode)
              : Result<>{};
}

Result<> check_cm(Session& session, std::uint32_t command) {
  const std::optional<Verb> verb = cm_verb_of(command);
  if (!verb || !is_tapped(session.engine().site().fabric, fabric::Tap::verbs)) return {};
  const std::uint32_t on_this_host = DeviceSet::from_text(device_view()).first();
  return check_verb(session.engine(), *verb, &session.adapter(on_this_host));
}

bool any_on_data_path(Session& session) {
  const adapter::SharedFabric& shared = session.engine().site().fabric;
  return is_tapped(shared, fabric::Tap::verbs) &&
         std::ranges::any_of(
             fabric::tap_state_of(shared).faults.in_use(), [](const fabric::Rule& rule) {
               return rule.id.load() != FaultId::none && on_data_path(rule.spec.verb);
             });
}

int injected_error(const engine::Engine& engine, const adapter::AdapterState& adapter, Verb verb,
                   std::optional<Qpn> qp) {
  const Result<> outcome = check_verb(engine, verb, &adapter, qp);
  if (outcome) return 0;
  const int error = outcome.error().error_number();
  engine.surroundings().tell(engine.site().locker.self, engine::Tone::explanation,
                             "ibv_" + std::string(name_of(verb)) + " failed with " +
                                 ::strerrorname_np(error) + "\ninjected by fault " +
                                 std::to_string(outcome.error().as<reasons::Injected>()->fault) +
                                 " (fail); see 'softhca fault list'");
  return errno = error;
}

}  // namespace softhca::preload::verb_faults
