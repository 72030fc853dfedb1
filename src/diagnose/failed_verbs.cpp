// Verbs whose command has failed.
#include <sys/resource.h>

#include "abi/uverbs/methods.hpp"
#include "adapter/qp_transitions.hpp"
#include "adapter/queue_pair.hpp"
#include "diagnose/calls.hpp"
#include "diagnose/causes.hpp"

namespace softhca::daemon {
namespace {

using namespace reasons;

std::string mask_for(QpType type, QpState from, QpState to) {
  const auto checked = adapter::check_transition(type, from, to, 0, false);
  const auto wrong = checked ? std::nullopt : checked.error().as<WrongAttributes>();
  return explain::attribute_names(adapter::attribute::state | (wrong ? wrong->missing : 0));
}

Lines mask_cause(const WrongAttributes& wrong, bool names_state) {
  Lines lines;
  if (!names_state) {
    return {
        say("the mask lacks IBV_QP_STATE, so the QP would stay in {}, where it does not take {}",
            {wrong.from, explain::attribute_names(wrong.surplus)})};
  }
  if (wrong.missing != 0) {
    lines.push_back(say("{} needs {} for this step, and the mask lacks {}",
                        {a_qp_of(wrong.type), explain::attribute_names(wrong.missing),
                         std::has_single_bit(wrong.missing) ? "it" : "them"}));
  }
  if (wrong.surplus != 0) {
    lines.push_back(say("{} does not take {} in this step: remove {} from the mask",
                        {a_qp_of(wrong.type), explain::attribute_names(wrong.surplus),
                         std::has_single_bit(wrong.surplus) ? "it" : "them"}));
  }
  return lines;
}

Lines transition_cause(const BadTransition& bad, bool names_state) {
  Lines lines{describe(bad)};
  if (!names_state) lines.emplace_back("the mask lacks IBV_QP_STATE");
  if (bad.type == QpType::dc_target && bad.from == QpState::rtr) {
    lines.emplace_back("a DC target is ready in RTR");
  } else if (bad.from < QpState::rts) {
    const auto next = static_cast<QpState>(raw(bad.from) + 1);
    lines.push_back(say("the order is RESET, INIT, RTR, RTS; the step to {} takes {}",
                        {next, mask_for(bad.type, bad.from, next)}));
  } else {
    lines.push_back(say("from {}, a QP starts again through RESET", {bad.from}));
  }
  return lines;
}

class VerbInquiry {
 public:
  VerbInquiry(const Scene& scene, ProcessId caller, adapter::Adapter& adapter, const Reason& reason)
      : scene_(scene), caller_(caller), adapter_(adapter), reason_(reason) {}

  template <class Other>
  void operator()(const Other& /*request*/) {}

  void operator()(const uverbs::ModifyQp& request) {
    const auto* object = find(request.qp, ObjectKind::queue_pair);
    if (object == nullptr) return;
    const Qp qp(adapter_, static_cast<const adapter::QueuePair*>(object)->core());
    const QpChange& change = request.change;
    arguments = say("{}, {} -> {}", {qp.number(), qp.state(), change.state.value_or(qp.state())});
    const auto invalid = reason_.as<InvalidValue>();
    if (const auto wrong = reason_.as<WrongAttributes>()) {
      cause = mask_cause(*wrong, change.state.has_value());
    } else if (const auto bad = reason_.as<BadTransition>()) {
      cause = transition_cause(*bad, change.state.has_value());
    } else if (invalid && invalid->what == Quantity::mtu) {
      cause = {say(
          "path_mtu is {}, and must be an enum ibv_mtu, from IBV_MTU_256 (1) to IBV_MTU_{} ({})",
          {invalid->value, bytes_of(adapter_.limits().mtu), raw(adapter_.limits().mtu)})};
    } else if (const auto ports = reason_.as<PortsDiffer>()) {
      cause = {say("ah_attr.port_num is {}, and the QP is on port {}",
                   {ports->of_address, ports->of_qp})};
    } else if (change.address) {
      explain_address(*change.address);
    }
    if (qp.state() == QpState::error && !cause.empty()) {
      cause.push_back("the QP " + condition_of(scene_, qp));
    }
  }

  void operator()(const uverbs::CreateAddress& request) { explain_address(request.address); }

  void operator()(const uverbs::CreateQp& request) {
    const QpCapacity& asked = request.shape.capacity;
    const bool is_drivers = request.shape.type == adapter::drivers_own_qp_type;
    arguments = std::string(is_drivers ? "IBV_QPT_DRIVER" : explain::name_of(request.shape.type));
    const auto above = reason_.as<AboveLimit>();
    if (above && above->what == Quantity::send_stride) {
      cause = {
          say("max_inline_data {} and max_send_sge {} need a send queue entry of {} bytes, and "
              "the limit is {}",
              {asked.inline_bytes, asked.send_segments, above->asked, above->limit}),
          "an entry also holds the request's headers: ask for less"};
    } else if (is_drivers && !request.shape.shared_receives && reason_.is<NoSuchObject>()) {
      cause = {"a DC target takes its receives from an SRQ, and none is given"};
    } else if (above && above->what == Quantity::inline_bytes) {
      cause = {say("max_inline_data is {}, and the limit is {}", {above->asked, above->limit})};
    } else if (const auto lacking = reason_.as<Unsupported>();
               lacking && lacking->what == Quantity::qp_type) {
      cause = {say("{} has no {} QPs", {adapter_.name(), request.shape.type})};
    }
    if (above && searches_inline_limit(scene_, caller_, adapter_.limits(), asked)) {
      tone = Tone::note;
    }
  }

  void operator()(const uverbs::RegisterRegion& request) {
    const adapter::Translation& range = request.translation;
    arguments = say("{}, {}", {hex(range.address), count_of(range.length, "byte")});
    const auto invalid = reason_.as<InvalidValue>();
    if (invalid && invalid->what == Quantity::access_flags) {
      cause = {say("{} needs IBV_ACCESS_LOCAL_WRITE as well",
                   {request.access & (Access::remote_write | Access::remote_atomic)})};
    } else if (const auto memory = reason_.as<BadMemory>(); memory && memory->mapped) {
      cause = {describe(reason_), "read-only memory can be registered only without write access"};
    } else if (const auto pages = reason_.as<NoPages>();
               pages &&
               (pages->cause == NoPages::Cause::gpu || pages->cause == NoPages::Cause::device)) {
      cause = {describe(reason_),
               "softhca cannot reach the memory of a GPU or another device (no GPUDirect RDMA)",
               "register host memory, as from malloc or cudaHostAlloc, and copy to and from it"};
    } else if (const auto lacking = reason_.as<Unsupported>()) {
      cause = {
          say("{} does not support {}", {adapter_.name(), static_cast<Access>(lacking->value)})};
    }
  }

  void operator()(const uverbs::RegisterDmabuf& request) {
    // That is how programs ask whether it could work.
    if (request.fd < 0) tone = Tone::note;
    cause = {"softhca cannot reach the memory of a GPU or another device (no dma-buf)",
             "register host memory with ibv_reg_mr, and copy to and from it"};
  }

  void operator()(const uverbs::AdviseRegions& /*request*/) {
    if (const auto unknown = reason_.as<UnknownHandle>();
        unknown && unknown->what == ObjectKind::region) {
      cause = {say("lkey {} names no region", {hex(unknown->number)})};
    } else if (reason_.is<SystemError>() && reason_.error_number() == EPERM) {
      cause = {
          "a region is in another protection domain, or is prefetched for writing and lacks "
          "IBV_ACCESS_LOCAL_WRITE"};
    } else if (const auto invalid = reason_.as<InvalidValue>();
               invalid && invalid->what == Quantity::access_flags) {
      cause = {"a region was registered without IBV_ACCESS_ON_DEMAND"};
    }
  }

  void operator()(const uverbs::CallModel& /*request*/) {
    // UCX takes some in each process, and does without.
    const auto none_left = reason_.as<Exhausted>();
    if (none_left && none_left->what == ObjectKind::device_memory) tone = Tone::note;
  }

  void name_firmware_command(const adapter::Firmware& firmware, ByteView command) {
    const std::uint16_t opcode = firmware.opcode_in(command);
    const std::string_view name = firmware.name_of(opcode);
    arguments = name.empty() ? "opcode " + hex(opcode) : say("{}, opcode {}", {name, hex(opcode)});
    const auto lacking = reason_.as<Unsupported>();
    if (lacking && lacking->what == Quantity::opcode) {
      cause = {say("the firmware of {} does not have that command, or not for this call",
                   {adapter_.name()}),
               "softhca's commands are listed in docs/reference/devx.md"};
    }
  }

  void operator()(const uverbs::CreateIndirectionTable& /*request*/) {
    if (!reason_.is<InvalidValue>()) return;
    cause = {"the work queues' numbers must be consecutive, from a multiple of the table's size",
             "set MLX4DV_SET_CTX_ATTR_LOG_WQS_RANGE_SZ before making the first of them"};
  }

  void operator()(const uverbs::ChangeRegion& request) {
    (*this)(uverbs::Destroy{ObjectKind::region, request.region});
  }

  void operator()(const uverbs::Destroy& request) {
    const adapter::Object* object = find(request.handle, request.kind);
    if (object == nullptr || !reason_.is<InUse>()) return;
    const Lines users = users_of(*object);
    if (users.empty()) return;
    cause = {say("the {} is still used by {}", {object->kind(), list_of(users)}),
             object->kind() == ObjectKind::queue_pair
                 ? "call ibv_detach_mcast and ibv_destroy_flow first"
                 : say("destroy {} first", {users.size() == 1 ? "that" : "those"})};
  }

  std::string arguments;
  Lines cause;
  Tone tone = Tone::explanation;

 private:
  [[nodiscard]] const adapter::Object* find(adapter::Handle handle, ObjectKind kind) const {
    for (const adapter::Context* context : adapter_.contexts) {
      if (context->owner() != caller_) continue;
      if (const auto object = context->find(handle, kind)) return *object;
    }
    return nullptr;
  }

  void explain_address(const Address& address) {
    cause = address_cause(scene_, adapter_, address, reason_);
    if (!adapter_.port(address.port)) {
      cause = {say("ah_attr.port_num is {}, and the ports of {} count from 1 to {}",
                   {address.port, adapter_.name(), adapter_.ports().size()})};
    }
  }

  /// Also names the object, as the call's argument.
  Lines users_of(const adapter::Object& used) {
    using namespace adapter;
    const Context& context = used.context();
    Lines users;
    const auto is = [&]<class Kind>(std::type_identity<Kind> /*kind*/, auto number) {
      return used.kind() == Kind::object_kind && static_cast<const Kind&>(used).number() == number;
    };
    const auto is_domain = [&](memory::Domain number) {
      return is(std::type_identity<ProtectionDomain>{}, number);
    };
    const auto is_cq = [&](Cqn number) {
      return is(std::type_identity<CompletionQueue>{}, number);
    };
    const auto is_xrc_domain = [&](XrcDomainNumber number) {
      return is(std::type_identity<XrcDomain>{}, number);
    };
    context.for_each<QueuePair>([&](const QueuePair& qp) {
      const QpRecord& record = qp.core().record();
      if (&qp == &used) {
        arguments = Word(qp.core().number()).text;
        for (const auto& [group, lids] : qp.groups())
          users.push_back(say("multicast group {}", {group}));
        for (const FlowRecord& flow : adapter_.state().steering.flows) {
          if (flow.qp.load() == qp.core().identity()) users.emplace_back("a flow rule");
        }
      } else if (is_domain(record.connection.parameters.domain) || is_cq(record.send_cq) ||
                 is_cq(record.receive_cq) || is_xrc_domain(record.xrc_domain) ||
                 is(std::type_identity<SharedReceiveQueue>{}, record.srq)) {
        users.push_back(Word(qp.core().number()).text);
      }
    });
    context.for_each<SharedReceiveQueue>([&](const SharedReceiveQueue& srq) {
      const std::string name = "SRQ " + hex(raw(srq.number()));
      const SrqRecord& record = srq.record();
      if (&srq == &used) arguments = name;
      if (is_domain(record.domain) || is_cq(record.cq) || is_xrc_domain(record.xrc_domain)) {
        users.push_back(name);
      }
    });
    std::uint32_t key = 0;
    context.for_each<Region>([&](const Region& region) {
      if (&region == &used) arguments = "lkey " + hex(key = region.key());
      if (!is_domain(region.entry().domain)) return;
      users.push_back(say("the region with lkey {} ({})",
                          {hex(region.key()), count_of(region.entry().length, "byte")}));
    });
    context.for_each<Window>([&](const Window& window) {
      if (is_domain(window.entry().domain) || (key != 0 && window.entry().link.load() == key)) {
        const std::uint32_t bound = window.entry().key.load();
        users.push_back("the window with rkey " + hex(bound != 0 ? bound : window.key()));
      }
    });
    context.for_each<AddressHandle>([&](const AddressHandle& address) {
      if (is_domain(adapter_.state().addresses[raw(address.number())].domain)) {
        users.emplace_back("an address handle");
      }
    });
    if (used.kind() == ObjectKind::completion_queue) {
      arguments = cq_name(static_cast<const CompletionQueue&>(used).number());
    }
    std::ranges::sort(users);
    return users;
  }

  const Scene& scene_;
  ProcessId caller_;
  adapter::Adapter& adapter_;
  const Reason& reason_;
};

bool address_space_is_limited() {
  rlimit allowed{};
  return ::getrlimit(RLIMIT_AS, &allowed) == 0 && allowed.rlim_cur != RLIM_INFINITY;
}

Lines general_cause(const adapter::Adapter& adapter, const Reason& reason) {
  if (const auto above = reason.as<AboveLimit>()) return limit_cause(*above);
  auto absent = reason.as<NoSuchObject>();
  if (const auto unknown = reason.as<UnknownHandle>()) absent = {unknown->what, unknown->number};
  if (absent && absent->what != ObjectKind::multicast_group) {
    return {say("it names a {} that this context does not have", {absent->what}),
            "the object has been destroyed, or is another context's or a parent process's"};
  }
  if (absent) return {"the QP is not attached to that group with that LID"};
  if (reason.is<DeviceFailed>() && (!adapter.present() || adapter.check_alive())) {
    return {adapter.name() + " has been removed since it was opened: only destroying still works"};
  }
  if (reason.is<DeviceFailed>())
    return {adapter.name() + " has failed: only destroying still works"};
  if (reason.is<SystemError>() && reason.error_number() == ENOMEM && address_space_is_limited()) {
    return {describe(reason),
            "the daemon maps gigabytes of address space for each program, and has inherited a "
            "limit: start the fabric under 'ulimit -v unlimited'"};
  }
  if (reason.is<SystemError>() && reason.error_number() == EMFILE) {
    return {"this program or the daemon has no descriptors left: raise 'ulimit -n'"};
  }
  return {describe(reason)};
}

}  // namespace

Lines limit_cause(const AboveLimit& above) {
  const auto field = [&]() -> std::string_view {
    switch (above.what) {
      case Quantity::port: return "phys_port_cnt";
      case Quantity::send_requests:
      case Quantity::receive_requests: return "max_qp_wr and max_srq_wr";
      case Quantity::send_segments:
      case Quantity::receive_segments: return "max_sge and max_srq_sge";
      case Quantity::cq_entries: return "max_cqe";
      case Quantity::initiator_depth: return "max_qp_init_rd_atom";
      case Quantity::responder_depth: return "max_qp_rd_atom";
      default: return {};
    }
  }();
  if (field.empty()) return {describe(above)};
  return {describe(above), say("ibv_query_device gives {}", {field})};
}

bool searches_inline_limit(const Scene& scene, ProcessId caller, const adapter::Limits& limits,
                           const QpCapacity& asked) {
  const Scene::Program* program = scene.program(caller);
  // A search may also run into max_send_sge, which the provider raises along with the inline size.
  return program != nullptr && program->tried_qp_out && asked.inline_bytes != 0 &&
         std::max(asked.send_requests, asked.receive_requests) <= limits.qp_requests &&
         asked.receive_segments <= limits.segments;
}

Verdict explain_verb(const Scene& scene, ProcessId caller, adapter::Adapter& adapter,
                     ByteView written, const Reason& reason) {
  VerbInquiry inquiry(scene, caller, adapter, reason);
  const auto command = uverbs::decode(written, adapter.model());
  if (command) std::visit(inquiry, command->request);
  const adapter::Method* method = uverbs::method_of(written, adapter.model());
  int error = reason.error_number();
  if (method != nullptr && method->firmware != nullptr) {
    if (command) inquiry.name_firmware_command(*method->firmware, command->data);
    error = method->firmware->report(reason, {});
  }
  const std::string_view verb = method != nullptr ? method->verb : uverbs::verb_of(written);
  if (reason.is<Injected>()) {
    inquiry.cause = injected_cause(scene, reason);
    inquiry.tone = Tone::explanation;
  }
  if (inquiry.cause.empty()) inquiry.cause = general_cause(adapter, reason);
  // Libraries find out in this way which commands the kernel knows, and fall back on older ones.
  const auto lacking = reason.as<Unsupported>();
  const bool opens = command && std::holds_alternative<uverbs::GetContext>(command->request);
  if (lacking && (opens || lacking->what == Quantity::command)) inquiry.tone = Tone::note;
  // The provider asks at each opening.
  if (reason.is<FirmwareCommandsOff>()) inquiry.tone = Tone::note;
  return {{say("{}{} failed with {}",
               {verb, inquiry.arguments.empty() ? "" : "(" + inquiry.arguments + ")",
                error_name(error)}),
           inquiry.cause},
          inquiry.tone};
}

}  // namespace softhca::daemon
