// The calls of a context.
#include "preload/strict/wrappers.hpp"

#include "preload/strict/strict.hpp"

namespace softhca::preload::strict {
namespace {

/// More than any queue holds, in case a list has no end.
constexpr std::size_t longest_list = 1 << 17;

struct ContextCalls {
  ibv_context_ops ops;
  decltype(verbs_context::create_qp_ex) create_qp_ex;
};

constinit std::mutex mutex;
constinit Replaced<ContextCalls> contexts;

Opcode opcode_of(ibv_wr_opcode opcode) {
  if (opcode == IBV_WR_ATOMIC_WRITE) return Opcode::atomic_write;
  return static_cast<unsigned>(opcode) <= IBV_WR_TSO ? static_cast<Opcode>(opcode) : Opcode::no_op;
}

Request request_of(const ibv_send_wr& posted, const CallSite& site) {
  Request request = send_request(posted.wr_id, posted.opcode, posted.send_flags, site);
  const transport::OpcodeTraits& kind = transport::traits(request.opcode);
  if (kind.local() || request.opcode == Opcode::atomic_write) return request;
  add_buffers(request, posted.sg_list, posted.num_sge);
  if (transport::is_atomic(request.opcode)) {
    aim(request, posted.wr.atomic.rkey, posted.wr.atomic.remote_addr);
  } else if (!kind.sends) {
    aim(request, posted.wr.rdma.rkey, posted.wr.rdma.remote_addr);
  }
  return request;
}

Request request_of(const ibv_recv_wr& posted, const CallSite& site) {
  Request request{{.id = posted.wr_id, .role = Role::receive_target, .site = site}};
  add_buffers(request, posted.sg_list, posted.num_sge);
  return request;
}

/// `through(sanitizer, batch, post)` hands a list to the sanitizer; `next` is the replaced call.
template <class Queue, class Posted, class Through>
int post_list(int (*next)(Queue*, Posted*, Posted**), Queue* queue, Posted* list, Posted** bad,
              Through through) {
  Sanitizer* sanitizer = Sanitizer::current();
  if (sanitizer == nullptr) return next(queue, list, bad);
  const CallSite site = CallSite::here();
  Requests batch;
  for (const Posted* at = list; at != nullptr && batch.size() < longest_list; at = at->next) {
    batch.push_back(request_of(*at, site));
  }
  const std::size_t count = batch.size();
  int result = 0;
  int error = errno;
  through(*sanitizer, std::move(batch), [&]() -> std::size_t {
    errno = error;
    result = next(queue, list, bad);
    error = errno;
    if (result == 0) return count;
    const Posted* at = list;
    for (std::size_t taken = 0; bad != nullptr && taken < count; ++taken, at = at->next) {
      if (at == *bad) return taken;
    }
    return 0;
  });
  errno = error;
  return result;
}

int post_send(ibv_qp* qp, ibv_send_wr* list, ibv_send_wr** bad) {
  return post_list(contexts.of(qp->context).ops.post_send, qp, list, bad,
                   [&](Sanitizer& sanitizer, Requests batch, const Sanitizer::Post& post) {
                     sanitizer.post_sends(Handle{qp->handle}, std::move(batch),
                                          Sanitizer::Serialised::by_us, post);
                   });
}

int post_recv(ibv_qp* qp, ibv_recv_wr* list, ibv_recv_wr** bad) {
  return post_list(contexts.of(qp->context).ops.post_recv, qp, list, bad,
                   [&](Sanitizer& sanitizer, Requests batch, const Sanitizer::Post& post) {
                     sanitizer.post_receives(Handle{qp->handle}, std::move(batch), post);
                   });
}

int post_srq_recv(ibv_srq* srq, ibv_recv_wr* list, ibv_recv_wr** bad) {
  return post_list(contexts.of(srq->context).ops.post_srq_recv, srq, list, bad,
                   [&](Sanitizer& sanitizer, Requests batch, const Sanitizer::Post& post) {
                     sanitizer.post_shared_receives(Handle{srq->handle}, std::move(batch), post);
                   });
}

int bind_mw(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
  const auto next = contexts.of(qp->context).ops.bind_mw;
  Sanitizer* sanitizer = Sanitizer::current();
  if (sanitizer == nullptr) return next(qp, window, bind);
  int result = 0;
  sanitizer->post_sends(
      Handle{qp->handle},
      {send_request(bind->wr_id, IBV_WR_BIND_MW, bind->send_flags, CallSite::here())},
      Sanitizer::Serialised::by_us, [&]() -> std::size_t {
        result = next(qp, window, bind);
        return result == 0 ? 1 : 0;
      });
  return result;
}

void poison_fields(ibv_wc& completion, bool is_receive) {
  const ibv_wc kept = completion;
  std::memset(&completion, junk_byte(is_receive), sizeof completion);
  completion.wr_id = kept.wr_id;
  completion.status = kept.status;
  completion.qp_num = kept.qp_num;
  completion.vendor_err = kept.vendor_err;
}

void hand_over(Sanitizer& sanitizer, Handle cq, std::span<ibv_wc> completions) {
  std::vector<Polled> polled;
  for (const ibv_wc& completion : completions) {
    polled.push_back(
        {completion.wr_id, static_cast<Status>(completion.status), Qpn{completion.qp_num}});
    if (completion.status == IBV_WC_SUCCESS) {
      describe_success(polled.back(), completion.opcode, completion.byte_len);
    } else if (completion.status == IBV_WC_WR_FLUSH_ERR) {
      polled.back().filled = 0;
    }
  }
  sanitizer.completed(cq, polled);
  for (std::size_t i = 0; i < polled.size() && sanitizer.checks(Check::error_fields); ++i) {
    if (polled[i].status != Status::success) poison_fields(completions[i], polled[i].is_receive);
  }
}

int poll_cq(ibv_cq* cq, int most, ibv_wc* completions) {
  const int count = contexts.of(cq->context).ops.poll_cq(cq, most, completions);
  if (Sanitizer* sanitizer = Sanitizer::current()) {
    const int saved = errno;
    if (count > 0) hand_over(*sanitizer, Handle{cq->handle}, {completions, completions + count});
    sanitizer->polled(Handle{cq->handle}, count > 0);
    errno = saved;
  }
  return count;
}

int req_notify_cq(ibv_cq* cq, int solicited_only) {
  if (Sanitizer* sanitizer = Sanitizer::current())
    sanitizer->arming(Handle{cq->handle}, CallSite::here());
  return contexts.of(cq->context).ops.req_notify_cq(cq, solicited_only);
}

ibv_qp* create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* attributes) {
  ibv_qp* qp = contexts.of(context).create_qp_ex(context, attributes);
  if (qp != nullptr && (attributes->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) != 0) {
    wrap_extended_qp(*reinterpret_cast<ibv_qp_ex*>(qp));
  }
  return qp;
}

}  // namespace

std::mutex& wrappers_mutex() { return mutex; }

bool has_wrapped(const ibv_context& context) { return context.ops.req_notify_cq == req_notify_cq; }

void wrap_context_of(std::uint64_t cq, const adapter::Model& model) {
  ibv_context& context = *reinterpret_cast<const ibv_cq*>(pointer_to(cq))->context;
  if (has_wrapped(context)) return;
  ContextCalls& calls = contexts.of(&context);
  calls.ops = context.ops;
  context.ops.post_send = post_send;
  context.ops.post_recv = post_recv;
  context.ops.post_srq_recv = post_srq_recv;
  context.ops.bind_mw = bind_mw;
  context.ops.poll_cq = poll_cq;
  context.ops.req_notify_cq = req_notify_cq;
  verbs_context* extended = verbs_get_ctx_op(&context, create_qp_ex);
  // The other providers ignore a request for the ibv_wr_* calls.
  if (extended != nullptr && model.identity().rings_by_command) {
    calls.create_qp_ex = std::exchange(extended->create_qp_ex, create_qp_ex);
  }
}

Request send_request(std::uint64_t id, ibv_wr_opcode opcode, unsigned flags, const CallSite& site) {
  Request request{{.id = id, .opcode = opcode_of(opcode), .site = site}};
  if (transport::traits(request.opcode).fetches) request.role = Role::fetch_target;
  request.signaled = (flags & IBV_SEND_SIGNALED) != 0;
  request.fenced = (flags & IBV_SEND_FENCE) != 0;
  request.inlined = (flags & IBV_SEND_INLINE) != 0 && request.role == Role::source;
  return request;
}

void add_buffers(Request& request, const ibv_sge* list, std::size_t count) {
  // The provider refuses a longer list without reading it.
  if (list == nullptr || count > transport::max_segments) return;
  for (const ibv_sge& entry : std::span(list, count)) {
    if (entry.length != 0)
      request.buffers.push_back({{entry.addr, entry.length, Lkey{entry.lkey}}});
  }
}

void aim(Request& request, std::uint32_t rkey, std::uint64_t address) {
  request.rkey = Rkey{rkey};
  request.remote = {address, address};
  for (const Buffer& buffer : request.buffers) request.remote.end += buffer.segment.length;
}

void describe_success(Polled& completion, ibv_wc_opcode opcode,
                      std::optional<std::uint32_t> length) {
  // So few bytes, if they were written to the receive's own buffer, could pass for its poison.
  constexpr std::uint32_t least_telling = 4;
  completion.is_receive = (opcode & IBV_WC_RECV) != 0;
  if (opcode != IBV_WC_RECV_RDMA_WITH_IMM) {
    completion.filled = length;
  } else if (length == 0U || length >= least_telling) {
    completion.filled = 0;
  }
}

}  // namespace softhca::preload::strict
