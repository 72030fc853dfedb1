// The verbs that create objects, which libibverbs or the provider may refuse without a command.
// They are hooks on libibverbs' symbols, and on the context where verbs.h calls through that.
#include <dlfcn.h>

#include "base/host_names.hpp"
#include "preload/environment.hpp"
#include "preload/explanations.hpp"
#include "preload/interposer/context.hpp"
#include "preload/interposer/refusals.hpp"
#include "preload/next.hpp"
#include "preload/strict/strict.hpp"

namespace softhca::preload::interposer {
namespace {

using control::RefusedCall;

/// Makes a call that gives an object or an errno, and explains it if it fails and no command has.
template <class Function, class... Arguments>
auto watch(const ibv_context* context, RefusedCall asked, Function function,
           Arguments... arguments) {
  // A child that no fork handler saw gets its own queues before the provider touches them.
  static_cast<void>(Session::current());
  const unsigned failed = explanations::commands_failed();
  const int saved = std::exchange(errno, 0);
  const auto result = function(arguments...);
  int error = errno;
  if (error == 0) errno = saved;
  if constexpr (std::is_pointer_v<decltype(result)>) {
    if (result != nullptr) return result;
  } else if ((error = result) == 0) {
    return result;
  }
  const auto file = descriptors::find(context->cmd_fd);
  if (!file || explanations::commands_failed() != failed) return result;
  asked.error = error;
  asked.adapter = file->adapter;
  explain(asked);
  return result;
}

/// The definition that a hook hides. A library that was loaded with RTLD_LOCAL, perhaps under
/// another name, is found by a function of its own in the context.
template <SymbolName Name>
void* library_function(ibv_context* context) {
  static constinit std::atomic<void*> global{nullptr};
  [[gnu::tls_model("initial-exec")]] static thread_local constinit std::pair<void*, void*> local{};
  if (void* known = global.load(std::memory_order_relaxed)) return known;
  if (local.second == nullptr) global = find_next_definition(Name.text.data());
  if (void* found = global.load()) return found;
  auto* landmark = reinterpret_cast<void*>(verbs_get_ctx(context)->query_port);
  if (Dl_info library{}; local.first != landmark && ::dladdr(landmark, &library) != 0) {
    local = {landmark,
             ::dlsym(::dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD), Name.text.data())};
  }
  return local.second;
}

#define SOFTHCA_VERB(function, context) \
  (reinterpret_cast<decltype(&::function)>(library_function<#function>(context)))

ibv_qp* create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* wanted) {
  const RefusedCall asked{.verb = RefusedCall::Verb::create_qp,
                          .capacity = capacity_of(wanted->cap),
                          .qp_type = wanted->qp_type,
                          .extensions = wanted->comp_mask & ~IBV_QP_INIT_ATTR_PD};
  ibv_qp* qp = watch(context, asked, contexts.find(context)->create_qp_ex, context, wanted);
  if (qp == nullptr || (wanted->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) == 0) return qp;
  // Some providers ignore the request for the ibv_wr_* calls.
  if (ibv_qp_ex* extended = SOFTHCA_VERB(ibv_qp_to_qp_ex, context)(qp)) wrap_extended_qp(*extended);
  return qp;
}

ibv_cq_ex* create_cq_ex(ibv_context* context, ibv_cq_init_attr_ex* wanted) {
  const RefusedCall asked{.verb = RefusedCall::Verb::create_cq,
                          .entries = static_cast<std::int32_t>(wanted->cqe),
                          .extensions = wanted->wc_flags | std::uint64_t{wanted->comp_mask} << 32};
  return watch(context, asked, contexts.find(context)->create_cq_ex, context, wanted);
}

QpCapacity srq_capacity_of(const ibv_srq_attr& attributes) {
  return {.receive_requests = attributes.max_wr, .receive_segments = attributes.max_sge};
}

ibv_srq* create_srq_ex(ibv_context* context, ibv_srq_init_attr_ex* wanted) {
  const RefusedCall asked{.verb = RefusedCall::Verb::create_srq,
                          .capacity = srq_capacity_of(wanted->attr),
                          .extensions = wanted->comp_mask};
  return watch(context, asked, contexts.find(context)->create_srq_ex, context, wanted);
}

ibv_pd* alloc_parent_domain(ibv_context* context, ibv_parent_domain_init_attr* wanted) {
  if ((wanted->comp_mask & IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS) != 0) {
    memory::QueuePages::expect_foreign_records();
  }
  return contexts.find(context)->alloc_parent_domain(context, wanted);
}

Address address_in(const ibv_ah_attr& attributes) {
  Address address{.port = attributes.port_num, .lid = Lid{attributes.dlid}};
  if (attributes.is_global != 0) {
    address.global = {.destination = load<Gid>(bytes_in(attributes.grh.dgid).data()),
                      .source_gid_index = attributes.grh.sgid_index};
  }
  return address;
}

}  // namespace

void wrap_creations(ibv_context& context, Context& state) {
  verbs_context* calls = verbs_get_ctx_op(&context, query_port);
  if (calls == nullptr) return;
  state.create_qp_ex = calls->create_qp_ex;
  state.create_cq_ex = calls->create_cq_ex;
  state.create_srq_ex = calls->create_srq_ex;
  state.alloc_parent_domain = calls->alloc_parent_domain;
  // Only now, since another thread may call them at once.
  calls->create_qp_ex = create_qp_ex;
  calls->create_cq_ex = create_cq_ex;
  calls->create_srq_ex = create_srq_ex;
  calls->alloc_parent_domain = alloc_parent_domain;
}

/// A parent domain is made of one, and may come before the context's first CQ.
SOFTHCA_HOOK ibv_pd* ibv_alloc_pd(ibv_context* context) {
  ibv_pd* pd = SOFTHCA_VERB(ibv_alloc_pd, context)(context);
  const auto file = pd != nullptr ? descriptors::find(context->cmd_fd) : std::nullopt;
  if (Session* session = file ? Session::current() : nullptr) {
    const std::lock_guard lock(Session::mutex());
    wrap_context(*context, *session, *file);
  }
  return pd;
}

SOFTHCA_HOOK ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* wanted) {
  const RefusedCall asked{.verb = RefusedCall::Verb::create_qp,
                          .capacity = capacity_of(wanted->cap),
                          .qp_type = wanted->qp_type};
  return watch(pd->context, asked, SOFTHCA_VERB(ibv_create_qp, pd->context), pd, wanted);
}

SOFTHCA_HOOK ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* user,
                                   ibv_comp_channel* channel, int vector) {
  ibv_cq* cq = watch(context, {.verb = RefusedCall::Verb::create_cq, .entries = entries},
                     SOFTHCA_VERB(ibv_create_cq, context), context, entries, user, channel, vector);
  const Context* state = cq != nullptr ? contexts.find(context) : nullptr;
  if (state == nullptr || !state->is_own()) return cq;
  if (adapter::CqRecord* record = state->record_of(*cq)) {
    record->polls_are_heard = true;
    // See CqLayout::index_may_lag.
    record->ignores_overrun = false;
  }
  if (strict::is_on) strict::note_cq_size(*cq, entries);
  return cq;
}

SOFTHCA_HOOK int ibv_resize_cq(ibv_cq* cq, int entries) {
  const std::uint32_t number = adapter::number_in(adapter::Handle{cq->handle});
  const RefusedCall asked{
      .verb = RefusedCall::Verb::resize_cq, .object = number, .entries = entries};
  return watch(cq->context, asked, SOFTHCA_VERB(ibv_resize_cq, cq->context), cq, entries);
}

SOFTHCA_HOOK ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* wanted) {
  const RefusedCall asked{.verb = RefusedCall::Verb::create_srq,
                          .capacity = srq_capacity_of(wanted->attr)};
  return watch(pd->context, asked, SOFTHCA_VERB(ibv_create_srq, pd->context), pd, wanted);
}

SOFTHCA_HOOK ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* wanted) {
  const RefusedCall asked{.verb = RefusedCall::Verb::create_ah, .address = address_in(*wanted)};
  return watch(pd->context, asked, SOFTHCA_VERB(ibv_create_ah, pd->context), pd, wanted);
}

/// libibverbs would ask the kernel, which does not have the hosts' link-local addresses, and
/// without namespaces has none of theirs.
SOFTHCA_HOOK int ibv_resolve_eth_l2_from_gid(ibv_context* context, ibv_ah_attr* wanted,
                                             std::uint8_t mac[ETHERNET_LL_SIZE],
                                             std::uint16_t* vlan) {
  const HostNumber host{wanted->grh.dgid.raw[sizeof(ibv_gid) - 1]};
  if (host_name().empty() || host == HostNumber{}) {
    return SOFTHCA_VERB(ibv_resolve_eth_l2_from_gid, context)(context, wanted, mac, vlan);
  }
  std::ranges::copy(mac_of(host), mac);
  if (vlan != nullptr) *vlan = no_vlan;
  return 0;
}

/// Most providers destroy it without a command.
SOFTHCA_HOOK int ibv_destroy_ah(ibv_ah* address) {
  if (strict::is_on) strict::destroying_address(address);
  return SOFTHCA_VERB(ibv_destroy_ah, address->context)(address);
}

SOFTHCA_HOOK int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  const RefusedCall asked{.verb = RefusedCall::Verb::destroy_comp_channel,
                          .object = descriptors::find(channel->fd).value_or(OpenFile{}).channel};
  return watch(channel->context, asked, SOFTHCA_VERB(ibv_destroy_comp_channel, channel->context),
               channel);
}

}  // namespace softhca::preload::interposer
