#include "abi/uverbs/handlers.hpp"

#include <rdma/ib_user_ioctl_verbs.h>

#include "abi/uverbs/attributes.hpp"
#include "abi/uverbs/doorbell_pages.hpp"
#include "abi/uverbs/model_calls.hpp"
#include "adapter/named_rings.hpp"
#include "adapter/queue_pair.hpp"
#include "engine/destroying.hpp"

namespace softhca::uverbs {
namespace {

using namespace adapter;

/// With it libibverbs passes on the optional access flags, such as relaxed ordering.
constexpr ContextResponse context_response{.vectors = completion_vectors,
                                           .support = IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS};

class Handlers {
 public:
  explicit Handlers(const Call& call)
      : call_(call),
        context_(*call.context),
        adapter_(context_.adapter()),
        model_(adapter_.model()) {}

  Result<Response> operator()(const GetContext& request) {
    if (context_.opened) return refuse(reasons::InvalidValue{Quantity::command, 0});
    SOFTHCA_LET(data, model_.open_context(call_.command.data, adapter_.takes_firmware_commands));
    if (request.with_events) SOFTHCA_TRY((*this)(OpenEvents{}));
    context_.opened = true;
    return Response{to_bytes(context_response), data};
  }

  Result<Response> operator()(const QueryContext& /*request*/) {
    return Response{to_bytes(context_response), model_.context_data()};
  }

  Result<Response> operator()(const OpenEvents& /*request*/) {
    SOFTHCA_LET(readiness, control::Readiness::create());
    call_.reply.descriptors.push_back(readiness.take_reader());
    call_.reply.header.other_file =
        call_.files.add(std::make_unique<AsyncEventFile>(call_.context, std::move(readiness)));
    return Response{};
  }

  Result<Response> operator()(const CallModel& request) { return call_model(call_, request); }
  Result<Response> operator()(const Nothing& /*request*/) { return Response{}; }

  Result<Response> operator()(const QueryDevice& /*request*/) {
    ib_uverbs_ex_query_device_resp response = response_for(adapter_);
    response.response_length = length_of<decltype(response)>();
    return Response{to_bytes(response), model_.device_data()};
  }

  Result<Response> operator()(const QueryPort& request) {
    SOFTHCA_LET(port, adapter_.port(request.port));
    return Response{to_bytes(response_for(*port, adapter_.limits()))};
  }

  Result<Response> operator()(const CreateChannel& /*request*/) {
    SOFTHCA_LET(readiness, control::Readiness::create());
    call_.reply.descriptors.push_back(readiness.take_reader());
    auto file = std::make_unique<ChannelFile>();
    file->channel =
        std::make_shared<Channel>(call_.core, call_.channel_writers, std::move(readiness));
    file->adapter = &adapter_;
    const ResponsePrefix prefix{raw(file->channel->id())};
    call_.reply.header.other_file = call_.files.add(std::move(file));
    return Response{.prefix = prefix};
  }

  Result<Response> operator()(const AllocateDomain& /*request*/) {
    SOFTHCA_LET(domain, context_.create<ProtectionDomain>(call_.prefix.allowances));
    return created(*domain, raw(domain->number()), ib_uverbs_alloc_pd_resp{raw(domain->handle())});
  }

  Result<Response> operator()(const OpenXrcDomain& request) {
    auto& descriptors = call_.request.descriptors;
    UniqueFd file = descriptors.empty() ? UniqueFd() : std::move(descriptors.front());
    SOFTHCA_LET(domain, context_.create<XrcDomain>(std::move(file), request.open_flags));
    return created(*domain, raw(domain->number()), ib_uverbs_open_xrcd_resp{raw(domain->handle())});
  }

  Result<Response> operator()(const RegisterRegion& request) {
    SOFTHCA_LET(domain, domain_of(request));
    SOFTHCA_LET(region, context_.create<Region>(*domain, request.translation, request.access));
    return created_region(*region);
  }

  Result<Response> operator()(const RegisterDeviceMemory& request) {
    SOFTHCA_LET(domain, context_.find<ProtectionDomain>(request.domain));
    SOFTHCA_LET(memory, context_.find<DeviceMemory>(request.memory));
    SOFTHCA_LET(region, context_.create<Region>(*domain, *memory, call_.prefix.device_memory,
                                                request.offset, request.length, request.access));
    return created_region(*region);
  }

  Result<Response> operator()(const RegisterDmabuf& request) {
    return refuse(reasons::Unsupported{Quantity::dmabuf, static_cast<std::uint32_t>(request.fd)});
  }

  Result<Response> operator()(const QueryRegion& request) {
    SOFTHCA_LET(region, context_.import <Region>(request.region));
    return Response{to_bytes(RegionResponse{region->key(), rkey_of(*region), region->entry().length,
                                            region->entry().iova})};
  }

  /// The program itself then touches the pages.
  Result<Response> operator()(const AdviseRegions& request) {
    SOFTHCA_LET(domain, context_.find<ProtectionDomain>(request.domain));
    for (std::size_t at = 0; at < request.segments.size(); at += sizeof(memory::Segment)) {
      SOFTHCA_TRY(Region::check_prefetch(*domain, load<memory::Segment>(&request.segments[at]),
                                         request.advice == Advice::prefetch_to_write,
                                         request.waits));
    }
    return Response{};
  }

  Result<Response> operator()(const ChangeRegion& request) {
    SOFTHCA_LET(region, context_.find<Region>(request.region));
    // Its addresses are those of another process.
    if (&region->context() != &context_) return refuse(reasons::SystemError{EPERM});
    RegionChange change{.translation = request.translation, .access = request.access};
    if (request.domain) {
      SOFTHCA_LET(domain, context_.find<ProtectionDomain>(*request.domain));
      change.domain = domain;
    }
    SOFTHCA_TRY(region->change(change));
    return Response{to_bytes(ib_uverbs_rereg_mr_resp{region->key(), rkey_of(*region)})};
  }

  Result<Response> operator()(const AllocateWindow& request) {
    SOFTHCA_LET(domain, context_.find<ProtectionDomain>(request.domain));
    SOFTHCA_LET(window, context_.create<Window>(*domain, request.type));
    return created(*window, window->key(),
                   ib_uverbs_alloc_mw_resp{raw(window->handle()), window->key()});
  }

  Result<Response> operator()(const CreateAddress& request) {
    SOFTHCA_LET(domain, context_.find<ProtectionDomain>(request.domain));
    SOFTHCA_LET(address, context_.create<AddressHandle>(*domain, request.address));
    return created(*address, raw(address->number()),
                   ib_uverbs_create_ah_resp{raw(address->handle())});
  }

  Result<Response> operator()(const CreateCq& request) {
    SOFTHCA_TRY(at_most(Quantity::completion_vector, request.vector, completion_vectors - 1));
    SOFTHCA_LET(layout, model_.cq_layout(request.entries, call_.command.data));
    SOFTHCA_TRY(locate(adapter_.state(), context_.owner(), layout));
    deny_slack(layout, request.entries);
    CqOptions options{.layout = layout,
                      .timestamps = request.timestamps,
                      .ignore_overrun = request.ignore_overrun,
                      .user_handle = request.user_handle};
    if (request.channel_fd >= 0) {
      const auto* file =
          dynamic_cast<ChannelFile*>(call_.files.find(call_.request.header.other_file));
      if (file == nullptr || file->adapter != &adapter_) {
        return refuse(reasons::NoSuchObject{ObjectKind::completion_channel,
                                            static_cast<std::uint32_t>(request.channel_fd)});
      }
      options.channel = file->channel;
    }
    SOFTHCA_LET(cq, context_.create<CompletionQueue>(options));
    return created(
        *cq, raw(cq->number()),
        ib_uverbs_ex_create_cq_resp{.base = {raw(cq->handle()), layout.capacity},
                                    .response_length = length_of<ib_uverbs_ex_create_cq_resp>()});
  }

  Result<Response> operator()(const ResizeCq& request) {
    SOFTHCA_LET(cq, context_.find<CompletionQueue>(request.cq));
    SOFTHCA_LET(layout, model_.resized_cq_layout(request.entries, call_.command.data));
    SOFTHCA_TRY(locate(adapter_.state(), context_.owner(), layout));
    deny_slack(layout, request.entries);
    SOFTHCA_TRY(cq->resize(layout));
    replaces_memory(*cq);
    return Response{to_bytes(ib_uverbs_resize_cq_resp{layout.capacity})};
  }

  Result<Response> operator()(const ModerateCq& request) {
    SOFTHCA_LET(cq, context_.find<CompletionQueue>(request.cq));
    if (!model_.limits().cq_moderation) {
      return refuse(reasons::Unsupported{Quantity::command, IB_USER_VERBS_EX_CMD_MODIFY_CQ});
    }
    cq->record().moderation.store(request.moderation);
    return Response{};
  }

  Result<Response> operator()(const CreateSrq& request) {
    SOFTHCA_LET(domain, context_.find<ProtectionDomain>(request.domain));
    SOFTHCA_LET(layout, model_.srq_layout(request.requests, request.segments, call_.command.data));
    SOFTHCA_TRY(locate(adapter_.state(), context_.owner(), layout));
    SrqOptions options{.domain = domain, .layout = layout, .user_handle = request.user_handle};
    if (request.xrc) {
      SOFTHCA_TRY(look_up(request.xrc->domain, options.xrc_domain));
      SOFTHCA_TRY(look_up(request.xrc->cq, options.cq));
    }
    SOFTHCA_LET(srq, context_.create<SharedReceiveQueue>(options));
    if (model_.limits().srq_starts_armed) srq->record().limit.store(request.limit);
    return created(*srq, raw(srq->number()),
                   ib_uverbs_create_srq_resp{raw(srq->handle()), layout.requests, layout.segments,
                                             raw(srq->number())});
  }

  Result<Response> operator()(const ModifySrq& request) {
    SOFTHCA_LET(srq, context_.find<SharedReceiveQueue>(request.srq));
    if (request.requests) {
      SOFTHCA_LET(layout, model_.resized_srq_layout(srq->layout().ring, *request.requests,
                                                    call_.command.data));
      SOFTHCA_TRY(srq->resize(layout, request.limit));
      replaces_memory(*srq);
    } else if (request.limit) {
      SOFTHCA_TRY(srq->set_limit(*request.limit));
    }
    return Response{};
  }

  Result<Response> operator()(const QuerySrq& request) {
    SOFTHCA_LET(srq, context_.find<SharedReceiveQueue>(request.srq));
    return Response{to_bytes(ib_uverbs_query_srq_resp{
        srq->layout().requests, srq->layout().segments, srq->record().limit.load()})};
  }

  Result<Response> operator()(const CreateQp& request) {
    SOFTHCA_LET(shape, model_.shape_in(request.shape, call_.command.data));
    QpOptions options{.type = shape.type,
                      .signal_all = request.signal_all,
                      .block_own_multicast = request.block_own_multicast,
                      .user_handle = request.user_handle};
    if (shape.type == QpType::xrc_target) {
      SOFTHCA_TRY(look_up(request.domain, options.xrc_domain));
    } else {
      SOFTHCA_TRY(look_up(request.domain, options.domain));
      SOFTHCA_TRY(look_up(request.send_cq, options.send_cq));
      if (shape.type != QpType::xrc_initiator)
        SOFTHCA_TRY(look_up(request.receive_cq, options.receive_cq));
      if (shape.shared_receives) SOFTHCA_TRY(look_up(request.srq, options.srq));
    }
    SOFTHCA_LET(layout, model_.qp_layout(shape, call_.command.data));
    SOFTHCA_TRY(locate(adapter_.state(), context_.owner(), layout));
    options.layout = layout;
    SOFTHCA_LET(qp, context_.create<QueuePair>(options));
    return created_qp(*qp, layout.granted);
  }

  Result<Response> operator()(const CreateWq& request) {
    SOFTHCA_LET(domain, context_.find<ProtectionDomain>(request.domain));
    SOFTHCA_LET(cq, context_.find<CompletionQueue>(request.cq));
    SOFTHCA_LET(layout, model_.wq_layout(request.capacity, call_.command.data));
    SOFTHCA_LET(wq, context_.create<WorkQueue>(*domain, *cq, layout));
    const std::uint32_t number = raw(wq->core().number());
    return created(
        *wq, number,
        ib_uverbs_ex_create_wq_resp{.response_length = length_of<ib_uverbs_ex_create_wq_resp>(),
                                    .wq_handle = raw(wq->handle()),
                                    .max_wr = layout.queues.granted.receive_requests,
                                    .max_sge = layout.queues.granted.receive_segments,
                                    .wqn = number});
  }

  Result<Response> operator()(const ModifyWq& request) {
    SOFTHCA_LET(wq, context_.find<WorkQueue>(request.wq));
    SOFTHCA_TRY(wq->change(request.current, request.wanted));
    return Response{};
  }

  Result<Response> operator()(const CreateIndirectionTable& request) {
    std::vector<WorkQueue*> queues;
    for (std::size_t at = 0; at < request.entries.size(); at += sizeof(Handle)) {
      SOFTHCA_TRY(look_up(load<Handle>(&request.entries[at]), queues.emplace_back()));
    }
    SOFTHCA_LET(table, context_.create<IndirectionTable>(queues));
    using Core = ib_uverbs_ex_create_rwq_ind_table_resp;
    return created(
        *table, 0,
        Core{.response_length = length_of<Core>(), .ind_tbl_handle = raw(table->handle())});
  }

  Result<Response> operator()(const CreateRssQp& request) {
    SOFTHCA_LET(domain, context_.find<ProtectionDomain>(request.domain));
    SOFTHCA_LET(table, context_.find<IndirectionTable>(request.table));
    SOFTHCA_LET(hash, model_.receive_hash(call_.command.data));
    SOFTHCA_LET(qp, context_.create<QueuePair>(*domain, *table, hash));
    qp->user_handle = request.user_handle;
    return created_qp(*qp, {});
  }

  Result<Response> operator()(const OpenQp& request) {
    XrcDomain* domain = nullptr;
    SOFTHCA_TRY(look_up(request.xrc_domain, domain));
    SOFTHCA_LET(qp, context_.create<QueuePair>(*domain, request.number));
    qp->user_handle = request.user_handle;
    return created_qp(*qp, {});
  }

  Result<Response> operator()(ModifyQp request) {
    SOFTHCA_LET(qp, context_.find<QueuePair>(request.qp));
    // Linux lets a program connect either half of XRC with the masks of RC.
    QpChange& change = request.change;
    if (qp->core().type() == QpType::xrc_initiator) {
      change.responder_depth = change.min_rnr_timer = std::nullopt;
    } else if (qp->core().type() == QpType::xrc_target) {
      change.initiator_depth = change.retry_count = change.rnr_retry_count = std::nullopt;
    }
    SOFTHCA_TRY(qp->modify(change));
    return Response{.provider = model_.modified_qp_data(qp->core().number())};
  }

  Result<Response> operator()(const QueryQp& request) {
    SOFTHCA_LET(qp, context_.find<QueuePair>(request.qp));
    return Response{to_bytes(response_for(qp->core().query()))};
  }

  Result<Response> operator()(const ChangeMembership& request) {
    SOFTHCA_LET(qp, context_.find<QueuePair>(request.qp));
    SOFTHCA_TRY(request.attach ? qp->attach(request.group, request.lid)
                               : qp->detach(request.group, request.lid));
    return Response{};
  }

  Result<Response> operator()(const CreateFlow& request) {
    SOFTHCA_LET(qp, context_.find<QueuePair>(request.qp));
    SOFTHCA_LET(flow, context_.create<Flow>(*qp, request.rule));
    return created(*flow, 0, ib_uverbs_create_flow_resp{.flow_handle = raw(flow->handle())});
  }

  Result<Response> operator()(const Destroy& request) {
    SOFTHCA_LET(delivered, destroy(request));
    call_.reply.header.former_holder = raw(request.handle);
    if (request.kind == ObjectKind::work_queue) {
      return Response{to_bytes(ib_uverbs_ex_destroy_wq_resp{
          .response_length = length_of<ib_uverbs_ex_destroy_wq_resp>()})};
    }
    if (request.kind != ObjectKind::completion_queue)
      return Response{to_bytes(delivered.asynchronous)};
    return Response{
        to_bytes(ib_uverbs_destroy_cq_resp{delivered.completion, delivered.asynchronous})};
  }

  // Doorbells get this far only if the preload library has refused them.
  Result<Response> operator()(const RingSendQueue& /*request*/) {
    return refuse(reasons::InvalidValue{Quantity::command, IB_USER_VERBS_CMD_POST_SEND});
  }
  Result<Response> operator()(const ArmCq& /*request*/) {
    return refuse(reasons::InvalidValue{Quantity::command, IB_USER_VERBS_CMD_REQ_NOTIFY_CQ});
  }

 private:
  Result<EventsDelivered> destroy(const Destroy& request) {
    if (const auto gone = context_.take_reclaimed(request.handle, request.kind)) return *gone;
    SOFTHCA_LET(object, context_.find(request.handle, request.kind));
    if (&object->context() != &context_) return destroy_imported(*object);
    const std::optional<std::uint64_t> doorbells = sole_doorbell_page(*object);
    if (request.kind == ObjectKind::queue_pair) {
      engine::pass_through_error(call_.core, adapter_, static_cast<QueuePair*>(object)->core());
    }
    SOFTHCA_LET(delivered, context_.destroy(*object));
    if (doorbells) give_back_page(context_, *doorbells);
    static_cast<void>(context_.take_reclaimed(request.handle, request.kind));
    return delivered;
  }

  Result<EventsDelivered> destroy_imported(Object& object) {
    if (object.kind() != ObjectKind::region) return object.context().destroy(object);
    SOFTHCA_TRY(static_cast<Region&>(object).give_up());
    return EventsDelivered{};
  }

  /// A provider that registers its CQs' rings does so in a domain that it allocated with the
  /// context. After a fork that one is the parent's, so the child gets another in its place.
  Result<ProtectionDomain*> domain_of(const RegisterRegion& request) {
    auto named = context_.find<ProtectionDomain>(request.domain);
    const bool came_by_fork = !context_.opened;
    if (named || !came_by_fork || request.access == Access::none ||
        !model_.registers_ring(request.translation.iova, request.access, call_.command.data)) {
      return named;
    }
    constexpr std::uint64_t stands_in = 1;
    context_.for_each<ProtectionDomain>([&](ProtectionDomain& domain) {
      if (domain.user_handle == stands_in) named = &domain;
    });
    if (!named) named = context_.create<ProtectionDomain>();
    if (named) (*named)->user_handle = stands_in;
    return named;
  }

  [[nodiscard]] std::uint32_t rkey_of(const Region& region) const {
    return region.key() ^ adapter_.site().fabric.state().commons.remote_key_mask;
  }

  /// In strict mode a CQ holds what the provider has asked for, however large its ring is.
  void deny_slack(CqLayout& layout, std::uint32_t entries) const {
    if (adapter_.site().fabric.state().strict.checks.has(Check::cq_size)) {
      layout.capacity = std::min(layout.capacity, entries);
    }
  }

  template <class Kind>
  Result<> look_up(Handle handle, Kind*& object) {
    const Result<Kind*> found = context_.find<Kind>(handle);
    // Linux gives ENOENT for any other kind.
    if (!found && Kind::object_kind == ObjectKind::xrc_domain) {
      return refuse(reasons::NoSuchObject{Kind::object_kind, raw(handle)});
    }
    SOFTHCA_TRY(found);
    object = *found;
    return {};
  }

  template <class Core>
  Response created(const Object& object, std::uint32_t number, const Core& core) {
    call_.reply.header.holder = raw(object.handle());
    return {to_bytes(core), model_.object_data(object.kind(), number), {number}};
  }

  Response created_region(const Region& region) {
    return created(region, region.key(),
                   ib_uverbs_reg_mr_resp{raw(region.handle()), region.key(), rkey_of(region)});
  }

  Response created_qp(const QueuePair& qp, const QpCapacity& granted) {
    const std::uint32_t number = raw(qp.core().number());
    return created(
        qp, number,
        ib_uverbs_ex_create_qp_resp{
            .base = {raw(qp.handle()), number, granted.send_requests, granted.receive_requests,
                     granted.send_segments, granted.receive_segments, granted.inline_bytes},
            .response_length = length_of<ib_uverbs_ex_create_qp_resp>()});
  }

  /// An extended response starts with the original one, and is cut to the program's buffer.
  template <class Core>
  [[nodiscard]] std::uint32_t length_of() const {
    return std::min<std::uint32_t>(call_.command.response.core_size, sizeof(Core));
  }

  void replaces_memory(const Object& object) {
    call_.reply.header.holder = call_.reply.header.former_holder = raw(object.handle());
  }

  const Call& call_;
  Context& context_;
  Adapter& adapter_;
  const Model& model_;
};

}  // namespace

Result<Response> execute(const Call& call) {
  if (call.prefix.doorbell_pages != 0) call.context->doorbell_pages = call.prefix.doorbell_pages;
  call.context->unshared = call.prefix.unshared;
  const auto* events = dynamic_cast<AsyncEventFile*>(call.files.find(call.prefix.event_file));
  call.context->event_queue =
      events != nullptr ? events->queue_for(*call.context) : EventQueueId::first;
  if (call.context->disassociated() && !std::holds_alternative<Destroy>(call.command.request)) {
    return refuse(reasons::DeviceFailed{});
  }
  Result<Response> response = std::visit(Handlers(call), call.command.request);
  if (response || !response.error().is<reasons::Exhausted>()) return response;
  SOFTHCA_LET(reclaimed, call.context->adapter().reclaim());
  // The command comes again.
  return reclaimed ? refuse(reasons::Busy{}) : response;
}

}  // namespace softhca::uverbs
