#include "preload/refusals.hpp"

#include <dlfcn.h>

#include "adapter/context.hpp"
#include "preload/doorbells.hpp"
#include "preload/explanations.hpp"
#include "preload/next.hpp"
#include "preload/session.hpp"
#include "preload/strict/strict.hpp"

namespace softhca::preload::refusals {
namespace {

using control::RefusedCall;
using Verb = RefusedCall::Verb;

void explain(const RefusedCall& call) {
  if (Session* session = Session::current()) {
    explanations::ask(*session, explanations::Topic::refused_call, bytes_in(call));
  }
}

/// A program that posts until its queue is full may be refused a million times a second.
bool is_repeat(const RefusedCall& call) {
  using Shape = std::tuple<Verb, int, std::uint32_t, int, bool>;
  [[gnu::tls_model("initial-exec")]] static thread_local constinit Shape last{};
  [[gnu::tls_model("initial-exec")]] static thread_local constinit Instant until{};
  const Shape shape{call.verb, call.error, call.opcode, call.segments, call.inlined};
  const Instant now = monotonic_now();
  if (std::exchange(last, shape) == shape && now < until) return true;
  until = now + std::chrono::milliseconds(250);
  return false;
}

QpCapacity capacity_of(const ibv_qp_cap& cap) {
  return {cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge, cap.max_recv_sge,
          cap.max_inline_data};
}

/// Only the provider knows what it has made of the sizes that were asked for.
void explain_post(RefusedCall call, ibv_qp* qp) {
  if (is_repeat(call)) return;
  using Query = int (*)(ibv_qp*, ibv_qp_attr*, int, ibv_qp_init_attr*);
  const auto query = load<Query>(bytes_in(qp->context->ops._compat_query_qp).data());
  const int saved = errno;
  ibv_qp_attr attributes{};
  ibv_qp_init_attr fixed{};
  const bool known = query != nullptr && query(qp, &attributes, IBV_QP_CAP, &fixed) == 0;
  errno = saved;
  call.object = qp->qp_num;
  call.capacity = capacity_of(fixed.cap);
  if (known) explain(call);
}

/// Runs `call`, which gives an object or an errno. If that fails and no command has, `describe`
/// says what was asked.
template <class Call, class Describe>
auto watch(const ibv_context* context, Call call, Describe describe) {
  const unsigned failed = explanations::commands_failed();
  const int saved = std::exchange(errno, 0);
  const auto result = call();
  int error = errno;
  if (error == 0) errno = saved;
  if constexpr (std::is_pointer_v<decltype(result)>) {
    if (result != nullptr) return result;
  } else if ((error = result) == 0) {
    return result;
  }
  const auto file = descriptors::find(context->cmd_fd);
  if (!file || explanations::commands_failed() != failed) return result;
  RefusedCall refused = describe();
  refused.error = error;
  refused.adapter = file->adapter;
  explain(refused);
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

/// What a context had before it was wrapped. That depends only on its provider.
struct Extensions {
  std::atomic<void* (*)()> provider;
  decltype(verbs_context::create_qp_ex) create_qp;
  decltype(verbs_context::create_cq_ex) create_cq;
  decltype(verbs_context::create_srq_ex) create_srq;
  std::atomic<decltype(ibv_qp_ex::wr_complete)> wr_complete;
};
constinit std::array<Extensions, 16> extensions{};

/// The provider's entry, or else a free one, or else null.
Extensions* extensions_of(const ibv_context* context) {
  auto* found = std::ranges::find_if(extensions, [&](const Extensions& entry) {
    return entry.provider == context->ops._compat_create_qp || entry.provider == nullptr;
  });
  return found != extensions.end() ? found : nullptr;
}

int wr_complete(ibv_qp_ex* qp) {
  const ibv_context* context = qp->qp_base.context;
  const int result = extensions_of(context)->wr_complete.load(std::memory_order_relaxed)(qp);
  if (result == 0) return 0;
  if (const adapter::AdapterState* adapter = doorbells::adapter_of(context)) {
    explain_post(
        {.verb = Verb::wr_complete, .error = result, .adapter = adapter->index, .id = qp->wr_id},
        &qp->qp_base);
  }
  return result;
}

ibv_qp* create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* wanted) {
  const RefusedCall asked{.verb = Verb::create_qp,
                          .capacity = capacity_of(wanted->cap),
                          .qp_type = wanted->qp_type,
                          .extensions = wanted->comp_mask & ~IBV_QP_INIT_ATTR_PD};
  Extensions& provider = *extensions_of(context);
  ibv_qp* qp = watch(
      context, [&] { return provider.create_qp(context, wanted); }, [&] { return asked; });
  const adapter::AdapterState* adapter = doorbells::adapter_of(context);
  // Only a provider that rings by command has these calls; the others ignore the request for them.
  if (qp != nullptr && adapter != nullptr &&
      (wanted->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0 &&
      Session::current()->engine().model_of(*adapter).identity().rings_by_command) {
    provider.wr_complete =
        std::exchange(reinterpret_cast<ibv_qp_ex*>(qp)->wr_complete, wr_complete);
  }
  return qp;
}

ibv_cq_ex* create_cq_ex(ibv_context* context, ibv_cq_init_attr_ex* wanted) {
  const RefusedCall asked{.verb = Verb::create_cq,
                          .entries = static_cast<std::int32_t>(wanted->cqe),
                          .extensions = wanted->wc_flags | std::uint64_t{wanted->comp_mask} << 32};
  return watch(
      context, [&] { return extensions_of(context)->create_cq(context, wanted); },
      [&] { return asked; });
}

ibv_srq* create_srq_ex(ibv_context* context, ibv_srq_init_attr_ex* wanted) {
  const RefusedCall asked{.verb = Verb::create_srq,
                          .capacity = {.receive_requests = wanted->attr.max_wr,
                                       .receive_segments = wanted->attr.max_sge},
                          .extensions = wanted->comp_mask};
  return watch(
      context, [&] { return extensions_of(context)->create_srq(context, wanted); },
      [&] { return asked; });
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

int of_post(int result, const adapter::AdapterState& adapter, ibv_qp* qp,
            const ibv_send_wr* refused) {
  RefusedCall call{.verb = Verb::post_send, .error = result, .adapter = adapter.index};
  if (refused != nullptr) {
    call.id = refused->wr_id;
    call.opcode = load<std::uint32_t>(bytes_in(refused->opcode).data());
    call.segments = refused->num_sge;
    call.remote_address = refused->wr.atomic.remote_addr;
    call.inlined = (refused->send_flags & IBV_SEND_INLINE) != 0;
    // A count that is too large may be wrong, and the list shorter.
    const auto* model = &Session::current()->engine().model_of(adapter);
    if (std::cmp_less_equal(call.segments, model->limits().segments) &&
        refused->sg_list != nullptr && (call.inlined || call.segments == 1)) {
      for (int at = 0; at < call.segments; ++at) call.length += refused->sg_list[at].length;
    }
  }
  explain_post(call, qp);
  return result;
}

int of_post(int result, const adapter::AdapterState& adapter, ibv_qp* qp,
            const ibv_recv_wr* refused) {
  explain_post({.verb = Verb::post_recv,
                .error = result,
                .adapter = adapter.index,
                .id = refused != nullptr ? refused->wr_id : 0,
                .segments = refused != nullptr ? refused->num_sge : 0},
               qp);
  return result;
}

int of_post(int result, const adapter::AdapterState& adapter, ibv_srq* srq,
            const ibv_recv_wr* refused) {
  const RefusedCall call{.verb = Verb::post_srq_recv,
                         .error = result,
                         .adapter = adapter.index,
                         .object = adapter::number_in(adapter::Handle{srq->handle}),
                         .id = refused != nullptr ? refused->wr_id : 0,
                         .segments = refused != nullptr ? refused->num_sge : 0};
  if (!is_repeat(call)) explain(call);
  return result;
}

int of_poll(int result, adapter::AdapterState& adapter, const ibv_wc* completions) {
  Session* session = Session::current();
  for (const ibv_wc& completion : std::span(completions, session != nullptr ? result : 0)) {
    if (completion.status == IBV_WC_SUCCESS || !adapter.qp(completion.qp_num).explanation_waits)
      continue;
    const control::ErrorCompletion polled{adapter.index, completion.qp_num, completion.status,
                                          completion.wr_id};
    explanations::ask(*session, explanations::Topic::error_completion, bytes_in(polled));
  }
  return result;
}

void wrap_extended_calls(ibv_context* context) {
  verbs_context* calls = verbs_get_ctx_op(context, query_port);
  Extensions* provider = extensions_of(context);
  if (calls == nullptr || provider == nullptr) return;
  provider->create_qp = std::exchange(calls->create_qp_ex, create_qp_ex);
  provider->create_cq = std::exchange(calls->create_cq_ex, create_cq_ex);
  provider->create_srq = std::exchange(calls->create_srq_ex, create_srq_ex);
  provider->provider = context->ops._compat_create_qp;
}

SOFTHCA_HOOK ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* wanted) {
  const auto create = SOFTHCA_VERB(ibv_create_qp, pd->context);
  const RefusedCall asked{
      .verb = Verb::create_qp, .capacity = capacity_of(wanted->cap), .qp_type = wanted->qp_type};
  return watch(
      pd->context, [&] { return create(pd, wanted); }, [&] { return asked; });
}

SOFTHCA_HOOK ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* user,
                                   ibv_comp_channel* channel, int vector) {
  const auto create = SOFTHCA_VERB(ibv_create_cq, context);
  ibv_cq* cq = watch(
      context, [&] { return create(context, entries, user, channel, vector); },
      [&] { return RefusedCall{.verb = Verb::create_cq, .entries = entries}; });
  if (adapter::AdapterState* adapter = cq != nullptr ? doorbells::adapter_of(context) : nullptr) {
    adapter->cq(adapter::Cqn{adapter::number_in(adapter::Handle{cq->handle})}).polls_are_heard =
        true;
    if (strict::is_on) strict::note_cq_size(*cq, entries);
  }
  return cq;
}

SOFTHCA_HOOK int ibv_resize_cq(ibv_cq* cq, int entries) {
  const auto resize = SOFTHCA_VERB(ibv_resize_cq, cq->context);
  return watch(
      cq->context, [&] { return resize(cq, entries); },
      [&] {
        return RefusedCall{.verb = Verb::resize_cq,
                           .object = adapter::number_in(adapter::Handle{cq->handle}),
                           .entries = entries};
      });
}

SOFTHCA_HOOK ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* wanted) {
  const auto create = SOFTHCA_VERB(ibv_create_srq, pd->context);
  const RefusedCall asked{.verb = Verb::create_srq,
                          .capacity = {.receive_requests = wanted->attr.max_wr,
                                       .receive_segments = wanted->attr.max_sge}};
  return watch(
      pd->context, [&] { return create(pd, wanted); }, [&] { return asked; });
}

SOFTHCA_HOOK ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* wanted) {
  const auto create = SOFTHCA_VERB(ibv_create_ah, pd->context);
  return watch(
      pd->context, [&] { return create(pd, wanted); },
      [&] { return RefusedCall{.verb = Verb::create_ah, .address = address_in(*wanted)}; });
}

SOFTHCA_HOOK int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  const auto destroy = SOFTHCA_VERB(ibv_destroy_comp_channel, channel->context);
  return watch(
      channel->context, [&] { return destroy(channel); },
      [&] {
        return RefusedCall{.verb = Verb::destroy_comp_channel,
                           .object = descriptors::find(channel->fd).value_or(OpenFile{}).channel};
      });
}

}  // namespace softhca::preload::refusals
