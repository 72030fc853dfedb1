#include "preload/interposer/refusals.hpp"

#include "adapter/allowances.hpp"
#include "preload/explanations.hpp"

namespace softhca::preload::interposer {
namespace {

using control::RefusedCall;

/// A program that posts until its queue is full may be refused a million times a second.
bool is_repeat(const RefusedCall& call) {
  using Shape = std::tuple<RefusedCall::Verb, int, std::uint32_t, int, bool>;
  [[gnu::tls_model("initial-exec")]] static thread_local constinit Shape last{};
  [[gnu::tls_model("initial-exec")]] static thread_local constinit Instant until{};
  const Shape shape{call.verb, call.error, call.opcode, call.segments, call.inlined};
  const Instant now = monotonic_now();
  if (std::exchange(last, shape) == shape && now < until) return true;
  until = now + std::chrono::milliseconds(250);
  return false;
}

bool is_filled_on_purpose(const RefusedCall& call) {
  // Some providers return -1 for a full queue.
  const bool full = call.error == ENOMEM || call.error == -ENOMEM || call.error == -1;
  return full &&
         (call.verb == RefusedCall::Verb::post_recv ||
          call.verb == RefusedCall::Verb::post_srq_recv) &&
         adapter::allowances_of_this_process().has(adapter::Allowance::fills_receive_queues);
}

/// Only the provider knows what it has made of the sizes that were asked for.
void explain_with_capacity(RefusedCall call, ibv_qp* qp) {
  if (is_repeat(call) || is_filled_on_purpose(call)) return;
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

}  // namespace

void explain(const RefusedCall& call) {
  if (Session* session = Session::current()) {
    explanations::ask(*session, explanations::Topic::refused_call, bytes_in(call));
  }
}

QpCapacity capacity_of(const ibv_qp_cap& cap) {
  return {cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge, cap.max_recv_sge,
          cap.max_inline_data};
}

int explain_post(int result, const Context& context, ibv_qp* qp, const ibv_send_wr* refused) {
  RefusedCall call{
      .verb = RefusedCall::Verb::post_send, .error = result, .adapter = context.adapter->index};
  if (refused != nullptr) {
    call.id = refused->wr_id;
    call.opcode = load<std::uint32_t>(bytes_in(refused->opcode).data());
    call.segments = refused->num_sge;
    call.remote_address = refused->wr.atomic.remote_addr;
    call.inlined = (refused->send_flags & IBV_SEND_INLINE) != 0;
    // A count that is too large may be wrong, and the list shorter.
    if (std::cmp_less_equal(call.segments, context.model->limits().segments) &&
        refused->sg_list != nullptr && (call.inlined || call.segments == 1)) {
      for (int at = 0; at < call.segments; ++at) call.length += refused->sg_list[at].length;
    }
  }
  explain_with_capacity(call, qp);
  return result;
}

int explain_post(int result, const Context& context, ibv_qp* qp, const ibv_recv_wr* refused) {
  explain_with_capacity({.verb = RefusedCall::Verb::post_recv,
                         .error = result,
                         .adapter = context.adapter->index,
                         .id = refused != nullptr ? refused->wr_id : 0,
                         .segments = refused != nullptr ? refused->num_sge : 0},
                        qp);
  return result;
}

int explain_post(int result, const Context& context, ibv_srq* srq, const ibv_recv_wr* refused) {
  const RefusedCall call{.verb = RefusedCall::Verb::post_srq_recv,
                         .error = result,
                         .adapter = context.adapter->index,
                         .object = adapter::number_in(adapter::Handle{srq->handle}),
                         .id = refused != nullptr ? refused->wr_id : 0,
                         .segments = refused != nullptr ? refused->num_sge : 0};
  if (!is_repeat(call) && !is_filled_on_purpose(call)) explain(call);
  return result;
}

int explain_wr_complete(int result, const Context& context, ibv_qp_ex* qp) {
  explain_with_capacity({.verb = RefusedCall::Verb::wr_complete,
                         .error = result,
                         .adapter = context.adapter->index,
                         .id = qp->wr_id},
                        &qp->qp_base);
  return result;
}

int explain_completions(int result, const Context& context, const ibv_wc* completions) {
  if (!context.is_own()) return result;
  for (const ibv_wc& completion : std::span(completions, result)) {
    if (completion.status == IBV_WC_SUCCESS ||
        !context.adapter->qp(completion.qp_num).explanation_waits)
      continue;
    const control::ErrorCompletion polled{context.adapter->index, completion.qp_num,
                                          completion.status, completion.wr_id};
    explanations::ask(*context.session, explanations::Topic::error_completion, bytes_in(polled));
  }
  return result;
}

}  // namespace softhca::preload::interposer
