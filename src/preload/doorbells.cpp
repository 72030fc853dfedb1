#include "preload/doorbells.hpp"

#include <infiniband/verbs.h>
#include <rdma/ib_user_verbs.h>
#include <sched.h>

#include "adapter/context.hpp"
#include "engine/wire.hpp"
#include "preload/poll_pacer.hpp"
#include "preload/refusals.hpp"
#include "preload/strict/strict.hpp"

namespace softhca::preload::doorbells {
namespace {

/// Nodes are recycled and never freed, so that the list is read without a lock.
struct Wrapped {
  std::atomic<const ibv_context*> context;
  Wrapped* next = nullptr;
  control::FileId file{};
  /// Null in the child of a fork.
  engine::Engine* engine = nullptr;
  adapter::AdapterState* adapter = nullptr;
  ProcessId self{};
  /// The device file, if its provider rings by writing to it.
  int doorbell_file = -1;
  ibv_context_ops provider{};
};

constinit std::atomic<Wrapped*> contexts{nullptr};

[[gnu::tls_model("initial-exec")]] thread_local constinit PollPacer pacer;

[[gnu::always_inline]] inline Wrapped* find(const ibv_context* context) {
  Wrapped* node = contexts.load(std::memory_order_acquire);
  while (node != nullptr && node->context.load(std::memory_order_acquire) != context)
    node = node->next;
  return node;
}

/// Null unless the QP is alive and this process's.
adapter::QpRecord* record_of(const Wrapped& wrapped, const ibv_qp* qp) {
  if (wrapped.engine == nullptr) return nullptr;
  adapter::QpRecord& record = wrapped.adapter->qp(qp->qp_num);
  const bool ours =
      record.identity.load(std::memory_order_acquire) == qp->qp_num && record.owner == wrapped.self;
  return ours ? &record : nullptr;
}

void ring(const Wrapped& wrapped, const ibv_qp* qp) {
  if (wrapped.doorbell_file >= 0) return;
  if (adapter::QpRecord* record = record_of(wrapped, qp))
    wrapped.engine->ring(*wrapped.adapter, *record);
}

/// Not every refusal sets `bad`.
template <class Request>
const Request* refused_among(const Request* requests, Request* const* bad) {
  for (const Request* at = requests; at != nullptr && bad != nullptr; at = at->next) {
    if (at == *bad) return at;
  }
  return requests;
}

/// See Model::refusal_breaks_link.
[[gnu::noinline]] int post_mending(const Wrapped& wrapped, adapter::QpRecord& record, ibv_qp* qp,
                                   ibv_send_wr* requests, ibv_send_wr** bad) {
  if (requests == nullptr) return wrapped.provider.post_send(qp, requests, bad);
  ibv_send_wr first = *requests;
  first.next = nullptr;
  if (const int result = wrapped.provider.post_send(qp, &first, bad); result != 0) {
    *bad = requests;
    return result;
  }
  record.link_broken.store(false);
  if (const auto view = wrapped.engine->site().view(record.owner, record.send_ring)) {
    wrapped.engine->model_of(*wrapped.adapter).mend_link(view);
  }
  return wrapped.provider.post_send(qp, requests->next, bad);
}

[[gnu::cold, gnu::noinline]] int end_refused_post(const Wrapped& wrapped, adapter::QpRecord& record,
                                                  ibv_qp* qp, ibv_send_wr* requests,
                                                  ibv_send_wr** bad, int result) {
  if (wrapped.engine->model_of(*wrapped.adapter).refusal_breaks_link()) record.link_broken = true;
  wrapped.engine->ring(*wrapped.adapter, record);
  return refusals::of_post(result, *wrapped.adapter, qp, refused_among(requests, bad));
}

/// Whatever `post_send` leaves alone.
[[gnu::noinline]] int post_unusually(ibv_qp* qp, ibv_send_wr* requests, ibv_send_wr** bad) {
  const Wrapped* wrapped = find(qp->context);
  if (wrapped == nullptr) return EIO;
  adapter::QpRecord* record = record_of(*wrapped, qp);
  if (record == nullptr) return wrapped->provider.post_send(qp, requests, bad);
  pacer.note_send();
  const int result = record->link_broken.load(std::memory_order_relaxed)
                         ? post_mending(*wrapped, *record, qp, requests, bad)
                         : wrapped->provider.post_send(qp, requests, bad);
  if (result != 0) return end_refused_post(*wrapped, *record, qp, requests, bad, result);
  ring(*wrapped, qp);
  return 0;
}

/// A provider that rings by command does so in vain here, which is cheaper than decoding it.
template <bool RingsByCommand>
int post_send(ibv_qp* qp, ibv_send_wr* requests, ibv_send_wr** bad) {
  const Wrapped* wrapped = find(qp->context);
  adapter::QpRecord* record = wrapped != nullptr ? record_of(*wrapped, qp) : nullptr;
  if (record == nullptr || requests == nullptr ||
      record->link_broken.load(std::memory_order_relaxed) ||
      (RingsByCommand && record->connection.state.load() < QpState::rts)) [[unlikely]] {
    return post_unusually(qp, requests, bad);
  }
  pacer.note_send();
  if constexpr (RingsByCommand) muted_file = wrapped->doorbell_file;
  const int result = wrapped->provider.post_send(qp, requests, bad);
  if constexpr (RingsByCommand) muted_file = -1;
  if (result != 0) [[unlikely]] {
    return end_refused_post(*wrapped, *record, qp, requests, bad, result);
  }
  wrapped->engine->ring(*wrapped->adapter, *record);
  return 0;
}

int bind_mw(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
  const Wrapped* wrapped = find(qp->context);
  if (wrapped == nullptr) return EIO;
  const int result = wrapped->provider.bind_mw(qp, window, bind);
  ring(*wrapped, qp);
  if (result == 0 || wrapped->engine == nullptr) return result;
  const ibv_send_wr request{.wr_id = bind->wr_id, .opcode = IBV_WR_BIND_MW};
  return refusals::of_post(result, *wrapped->adapter, qp, &request);
}

int post_recv(ibv_qp* qp, ibv_recv_wr* requests, ibv_recv_wr** bad) {
  const Wrapped* wrapped = find(qp->context);
  if (wrapped == nullptr) return EIO;
  const int result = wrapped->provider.post_recv(qp, requests, bad);
  if (adapter::QpRecord* record = record_of(*wrapped, qp)) {
    wrapped->engine->receives_posted(*wrapped->adapter, *record);
    if (result != 0) [[unlikely]] {
      refusals::of_post(result, *wrapped->adapter, qp, refused_among(requests, bad));
    }
  }
  return result;
}

int post_srq_recv(ibv_srq* srq, ibv_recv_wr* requests, ibv_recv_wr** bad) {
  const Wrapped* wrapped = find(srq->context);
  if (wrapped == nullptr) return EIO;
  const int result = wrapped->provider.post_srq_recv(srq, requests, bad);
  if (result == 0 || wrapped->engine == nullptr) [[likely]] {
    return result;
  }
  return refusals::of_post(result, *wrapped->adapter, srq, refused_among(requests, bad));
}

int req_notify_cq(ibv_cq* cq, int solicited_only) {
  const Wrapped* wrapped = find(cq->context);
  if (wrapped == nullptr) return EIO;
  const int result = wrapped->provider.req_notify_cq(cq, solicited_only);
  if (result != 0 || wrapped->engine == nullptr || wrapped->doorbell_file >= 0) return result;
  adapter::CqRecord& record =
      wrapped->adapter->cq(adapter::Cqn{adapter::number_in(adapter::Handle{cq->handle})});
  if (record.user_handle == address_of(cq) && record.owner == wrapped->self) {
    wrapped->engine->arm(*wrapped->adapter, record,
                         solicited_only != 0 ? Notify::solicited : Notify::any);
  }
  return 0;
}

int poll_cq(ibv_cq* cq, int most, ibv_wc* completions) {
  const Wrapped* wrapped = find(cq->context);
  if (wrapped == nullptr) return -EIO;
  const int polled = pacer.poll(most, completions,
                                [&] { return wrapped->provider.poll_cq(cq, most, completions); });
  // Only here does a failed request have its wr_id.
  for (int at = 0; at < polled; ++at) {
    if (completions[at].status != IBV_WC_SUCCESS && wrapped->engine != nullptr) [[unlikely]] {
      return refusals::of_poll(polled, *wrapped->adapter, completions);
    }
  }
  return polled;
}

/// In a fabric that listens, a program that finds nothing looks at the network itself.
int poll_cq_and_network(ibv_cq* cq, int most, ibv_wc* completions) {
  if (const int polled = poll_cq(cq, most, completions); polled != 0) return polled;
  const engine::Engine* engine = find(cq->context)->engine;
  return engine != nullptr && engine->wire()->poll() ? poll_cq(cq, most, completions) : 0;
}

/// The provider would read a page on which the hardware counts, and no page of ours can count.
int query_rt_values(ibv_context* /*context*/, ibv_values_ex* values) {
  if ((values->comp_mask & ~IBV_VALUES_MASK_RAW_CLOCK) != 0) return EINVAL;
  values->raw_clock = {.tv_nsec = monotonic_now().time_since_epoch().count()};
  return 0;
}

/// An ib_uverbs_post_send, without the flexible array that C++ cannot hold.
struct PostSend {
  std::uint64_t response;
  std::uint32_t qp_handle, wr_count, sge_count, wqe_size;
};
static_assert(sizeof(PostSend) == sizeof(ib_uverbs_post_send));

/// The fields of a command, if the bytes are that command.
template <class Fields>
std::optional<Fields> command_in(const std::byte* bytes, std::size_t size, std::uint32_t code) {
  if (size != sizeof(ib_uverbs_cmd_hdr) + sizeof(Fields)) return std::nullopt;
  const auto header = load<ib_uverbs_cmd_hdr>(bytes);
  if (header.command != code || header.in_words != size / 4) return std::nullopt;
  return load<Fields>(bytes + sizeof header);
}

/// Before RTS a post is refused. The provider has queued it already, so it is taken out again.
[[gnu::cold, gnu::noinline]] bool withdraw_early_posts(const Wrapped& wrapped,
                                                       adapter::QpRecord& qp) {
  const adapter::Site& site = wrapped.engine->site();
  for (;; ::sched_yield()) {
    const Locked locked(qp.sending.lock, site.locker);
    if (!locked) continue;
    if (qp.connection.state.load() >= QpState::rts) return false;
    if (const adapter::RingView ring = site.view(qp.owner, qp.send_ring)) {
      wrapped.engine->model_of(*wrapped.adapter).clear_requests(ring);
    }
    return true;
  }
}

bool serve(const Wrapped& wrapped, const PostSend& command) {
  if (command.wr_count != 0) return false;
  if (wrapped.engine == nullptr) return true;
  adapter::QpRecord& qp =
      wrapped.adapter->qp(adapter::number_in(adapter::Handle{command.qp_handle}));
  if (qp.identity.load(std::memory_order_acquire) == 0 || qp.owner != wrapped.self) {
    return false;
  }
  if (qp.connection.state.load() < QpState::rts && withdraw_early_posts(wrapped, qp)) return false;
  wrapped.engine->ring(*wrapped.adapter, qp);
  return true;
}

bool serve(const Wrapped& wrapped, const ib_uverbs_req_notify_cq& command) {
  if (wrapped.engine == nullptr) return true;
  adapter::CqRecord& cq =
      wrapped.adapter->cq(adapter::Cqn{adapter::number_in(adapter::Handle{command.cq_handle})});
  if (cq.owner != wrapped.self) return false;
  wrapped.engine->arm(*wrapped.adapter, cq,
                      command.solicited_only != 0 ? Notify::solicited : Notify::any);
  return true;
}

template <class Matches>
bool hear(Matches matches, const void* bytes, std::size_t size) {
  const Wrapped* node = contexts.load(std::memory_order_acquire);
  while (node != nullptr &&
         (node->context.load(std::memory_order_acquire) == nullptr || !matches(*node))) {
    node = node->next;
  }
  if (node == nullptr || bytes == nullptr) return false;
  const auto* from = static_cast<const std::byte*>(bytes);
  if (const auto post = command_in<PostSend>(from, size, IB_USER_VERBS_CMD_POST_SEND)) {
    return serve(*node, *post);
  }
  const auto arm = command_in<ib_uverbs_req_notify_cq>(from, size, IB_USER_VERBS_CMD_REQ_NOTIFY_CQ);
  return arm && serve(*node, *arm);
}

}  // namespace

adapter::AdapterState* adapter_of(const ibv_context* context) {
  const Wrapped* wrapped = find(context);
  return wrapped != nullptr && wrapped->engine != nullptr ? wrapped->adapter : nullptr;
}

bool hear_command(int fd, const void* bytes, std::size_t size) {
  return hear([&](const Wrapped& node) { return node.doorbell_file == fd; }, bytes, size);
}

bool hear_command(control::FileId file, const void* bytes, std::size_t size) {
  return hear([&](const Wrapped& node) { return node.file == file && node.doorbell_file >= 0; },
              bytes, size);
}

void connect(std::uint64_t cq_handle, control::FileId file, engine::Engine& engine,
             adapter::AdapterState& adapter) {
  ibv_context* context = reinterpret_cast<const ibv_cq*>(pointer_to(cq_handle))->context;
  Wrapped* node = find(context);
  // Other threads are reading it.
  if (node != nullptr && node->file == file && node->engine == &engine) return;
  // A new context may lie where an old one did; one inherited by fork is wrapped and has a new
  // file.
  const bool wrapped_already =
      node != nullptr && (node->file == file || context->ops.req_notify_cq == req_notify_cq ||
                          strict::has_wrapped(*context));
  if (node == nullptr) node = find(nullptr);
  if (node == nullptr) {
    node = new Wrapped{.next = contexts.load()};
    contexts.store(node);
  }
  node->file = file;
  node->engine = &engine;
  node->adapter = &adapter;
  node->self = engine.site().locker.self;
  node->doorbell_file = engine.model_of(adapter).identity().rings_by_command ? context->cmd_fd : -1;
  if (wrapped_already) return;
  node->provider = context->ops;
  node->context.store(context);
  context->ops.post_send = node->doorbell_file >= 0 ? post_send<true> : post_send<false>;
  context->ops.post_recv = post_recv;
  context->ops.post_srq_recv = post_srq_recv;
  context->ops.bind_mw = bind_mw;
  context->ops.req_notify_cq = req_notify_cq;
  context->ops.poll_cq = engine.wire() != nullptr ? poll_cq_and_network : poll_cq;
  refusals::wrap_extended_calls(context);
  verbs_context* extended = verbs_get_ctx_op(context, query_rt_values);
  if (extended != nullptr && engine.model_of(adapter).limits().timestamps) {
    extended->query_rt_values = query_rt_values;
  }
}

void disconnect(control::FileId file) {
  for (Wrapped* node = contexts.load(); node != nullptr; node = node->next) {
    if (node->file == file) node->context.store(nullptr);
  }
}

void disconnect_all() {
  for (Wrapped* node = contexts.load(); node != nullptr; node = node->next) node->engine = nullptr;
}

}  // namespace softhca::preload::doorbells
