// The calls of an ibv_context, and when they are put there.
#include "preload/interposer/interposer.hpp"

#include "engine/wire.hpp"
#include "memory/coming_lines.hpp"
#include "preload/daemon_death.hpp"
#include "preload/devices/verb_faults.hpp"
#include "preload/interposer/context.hpp"
#include "preload/interposer/doorbells.hpp"
#include "preload/interposer/poll_pacer.hpp"
#include "preload/interposer/refusals.hpp"
#include "preload/recording/recording.hpp"
#include "preload/strict/strict.hpp"
#include "preload/strict/verbs.hpp"

namespace softhca::preload::interposer {

SOFTHCA_BULKY constinit ByAddress<Context> contexts;

namespace {

using fabric::Verb;

template <bool MayRingByCommand>
int post_send(ibv_qp* qp, ibv_send_wr* list, ibv_send_wr** bad) {
  memory::coming_lines.ask_for();
  const Context* context = contexts.find(qp->context);
  if (context == nullptr) return EIO;
  adapter::QpRecord* record = context->is_own() ? context->record_of(*qp) : nullptr;
  if (record == nullptr) [[unlikely]] {
    return context->provider.post_send(qp, list, bad);
  }
  const int result = post_and_ring<MayRingByCommand>(*context, *record, [&] {
    return record->link_broken.load(std::memory_order_relaxed)
               ? post_and_mend_link(*context, *record, qp, list, bad)
               : context->provider.post_send(qp, list, bad);
  });
  if (result == 0) [[likely]] {
    return 0;
  }
  if (context->model->refusal_breaks_link()) record->link_broken = true;
  return explain_post(result, *context, qp, first_refused(list, bad));
}

int bind_mw(ibv_qp* qp, ibv_mw* window, ibv_mw_bind* bind) {
  const Context* context = contexts.find(qp->context);
  if (context == nullptr) return EIO;
  const auto provider = [&] { return context->provider.bind_mw(qp, window, bind); };
  adapter::QpRecord* record = context->is_own() ? context->record_of(*qp) : nullptr;
  if (record == nullptr) return provider();
  const ibv_send_wr request{.wr_id = bind->wr_id, .opcode = IBV_WR_BIND_MW};
  const auto post = [&] {
    const int result = post_and_ring(*context, *record, provider);
    return result == 0 ? 0 : explain_post(result, *context, qp, &request);
  };
  const Instant began = recording::time_for_work();
  const int result = strict::is_on ? strict::post_bind(qp, *bind, post) : post();
  if (recording::is_on && result == 0) {
    recording::posted(qp, {bind->wr_id, IBV_WR_BIND_MW, bind->send_flags}, began);
  }
  return result;
}

int post_recv(ibv_qp* qp, ibv_recv_wr* list, ibv_recv_wr** bad) {
  const Context* context = contexts.find(qp->context);
  if (context == nullptr) return EIO;
  if (!context->is_own()) [[unlikely]] {
    return context->provider.post_recv(qp, list, bad);
  }
  const int result = context->provider.post_recv(qp, list, bad);
  adapter::QpRecord* record = context->record_of(*qp);
  if (record == nullptr) [[unlikely]] {
    return result;
  }
  context->engine().receives_posted(*context->adapter, *record);
  return result == 0 ? 0 : explain_post(result, *context, qp, first_refused(list, bad));
}

int post_srq_recv(ibv_srq* srq, ibv_recv_wr* list, ibv_recv_wr** bad) {
  const Context* context = contexts.find(srq->context);
  if (context == nullptr) return EIO;
  if (!context->is_own()) return context->provider.post_srq_recv(srq, list, bad);
  const int result = context->provider.post_srq_recv(srq, list, bad);
  return result == 0 ? 0 : explain_post(result, *context, srq, first_refused(list, bad));
}

int req_notify_cq(ibv_cq* cq, int solicited_only) {
  const Context* context = contexts.find(cq->context);
  if (context == nullptr) return EIO;
  adapter::CqRecord* record = context->is_own() ? context->record_of(*cq) : nullptr;
  if (record == nullptr) return context->provider.req_notify_cq(cq, solicited_only);
  if (strict::is_on) strict::arming(*cq);
  muted_file = context->doorbell_file;
  const int result = context->provider.req_notify_cq(cq, solicited_only);
  muted_file = -1;
  if (result == 0) arm(context->engine(), *context->adapter, *record, solicited_only != 0);
  return result;
}

int poll_cq(ibv_cq* cq, int most, ibv_wc* completions) {
  const Context* context = contexts.find(cq->context);
  if (context == nullptr) return -EIO;
  // A child need only have been noticed: its inherited CQs are polled like its own.
  pacer.before_poll();
  Session::tidy();
  int polled = context->provider.poll_cq(cq, most, completions);
  if (polled == 0 && note_empty_poll(*cq)) [[unlikely]] {
    Session::tidy();
    polled = context->provider.poll_cq(cq, most, completions);
    if (polled == 0 && polling_is_in_vain()) return -EIO;
  }
  if (polled <= 0) return polled;
  // Only here does a failed request have its wr_id.
  const auto failed = [](const ibv_wc& completion) { return completion.status != IBV_WC_SUCCESS; };
  if (failed(*completions)) [[unlikely]] {
    return explain_completions(polled, *context, completions);
  }
  for (int at = 1; at < polled; ++at) {
    if (failed(completions[at])) return explain_completions(polled, *context, completions);
  }
  pacer.note_completions((completions->opcode & IBV_WC_RECV) != 0 ? polled : 0, polled < most);
  return polled;
}

/// In a fabric that listens, a program that finds nothing looks at the network itself.
int poll_cq_and_network(ibv_cq* cq, int most, ibv_wc* completions) {
  if (const int polled = poll_cq(cq, most, completions); polled != 0) return polled;
  Session* session = Session::current();
  return session != nullptr && session->engine().wire()->poll() ? poll_cq(cq, most, completions)
                                                                : 0;
}

template <Verb Name, auto Unchecked, class Queue, class Request>
int checked_post(Queue* queue, Request* list, Request** bad) {
  const auto post = [&] {
    std::optional<Qpn> qp;
    if constexpr (std::is_same_v<Queue, ibv_qp>) qp = Qpn{queue->qp_num};
    const int error = injected_error(queue->context, Name, qp);
    if (error == 0) return Unchecked(queue, list, bad);
    *bad = list;
    return error;
  };
  const Instant began = recording::time_for_work();
  const int result = strict::is_on ? strict::post_list(queue, list, bad, post) : post();
  if (recording::is_on) {
    recording::posted(queue, list, result == 0 ? nullptr : first_refused(list, bad), began);
  }
  return result;
}

template <auto Unchecked>
int checked_poll(ibv_cq* cq, int most, ibv_wc* completions) {
  if (const int error = injected_error(cq->context, Verb::poll_cq); error != 0) return -error;
  const int polled = Unchecked(cq, most, completions);
  const std::span found(completions, std::max(polled, 0));
  if (recording::is_on) recording::polled(found);
  if (strict::is_on) strict::polled(*cq, found);
  return polled;
}

/// The provider would read a page on which the hardware counts, and no page of ours can count.
int query_rt_values(ibv_context* /*context*/, ibv_values_ex* values) {
  if ((values->comp_mask & ~IBV_VALUES_MASK_RAW_CLOCK) != 0) return EINVAL;
  values->raw_clock = {.tv_nsec = monotonic_now().time_since_epoch().count()};
  return 0;
}

ibv_cq_ex& cq_at(std::uint64_t address) {
  return *reinterpret_cast<ibv_cq_ex*>(pointer_to(address));
}

}  // namespace

int injected_error(const ibv_context* owner, Verb verb, std::optional<Qpn> qp) {
  const Context* context = contexts.find(owner);
  if (context == nullptr || !context->is_own()) return 0;
  return verb_faults::injected_error(context->engine(), *context->adapter, verb, qp);
}

void wrap_context(ibv_context& context, Session& session, const OpenFile& file) {
  Context& state = contexts.add(&context);
  ibv_context_ops& ops = context.ops;
  const bool listens = session.engine().wire() != nullptr;
  // Otherwise it is new, or has come by fork and got a new file.
  if (state.file != file.id) {
    state.file = file.id;
    state.adapter = &session.adapter(file.adapter);
    state.model = &session.engine().model_of(*state.adapter);
    state.self = session.engine().site().locker.self;
    state.doorbell_file = state.model->identity().rings_by_command ? context.cmd_fd : -1;
    state.session.store(&session);
    if (ops.req_notify_cq != req_notify_cq) {
      state.provider = ops;
      state.checked = false;
      ops.post_send = state.doorbell_file >= 0 ? post_send<true> : post_send<false>;
      ops.post_recv = post_recv;
      ops.post_srq_recv = post_srq_recv;
      ops.bind_mw = bind_mw;
      ops.req_notify_cq = req_notify_cq;
      ops.poll_cq = listens ? poll_cq_and_network : poll_cq;
      wrap_creations(context, state);
      verbs_context* extended = verbs_get_ctx_op(&context, query_rt_values);
      if (extended != nullptr && state.model->limits().timestamps) {
        extended->query_rt_values = query_rt_values;
      }
    }
  }
  if (state.checked ||
      !(strict::is_on || recording::is_on || verb_faults::any_on_data_path(session)))
    return;
  state.checked = true;
  ops.post_send = checked_post<Verb::post_send, post_send<true>>;
  ops.post_recv = checked_post<Verb::post_recv, post_recv>;
  ops.post_srq_recv = checked_post<Verb::post_srq_recv, post_srq_recv>;
  ops.poll_cq = listens ? checked_poll<poll_cq_and_network> : checked_poll<poll_cq>;
}

void follow(Session& session, const OpenFile& file, const uverbs::Request& request) {
  adapter::AdapterState& adapter = session.adapter(file.adapter);
  // A provider that has extended CQs has room for their calls in all its CQs.
  const adapter::Model& model = session.engine().model_of(adapter);
  const bool extended = model.limits().extended_cqs;
  // It has finished making a CQ by the time a queue names it.
  const auto wrap_cq = [&](uverbs::Handle handle) {
    adapter::CqRecord& cq = adapter.cq(adapter::Cqn{adapter::number_in(handle)});
    if (extended && cq.owner == session.engine().site().locker.self && cq.user_handle != 0) {
      ibv_cq_ex& calls = cq_at(cq.user_handle);
      wrap_extended_cq(calls, cq, model.limits());
      // Hardware that always stamps its CQEs is not told who reads them.
      if (model.identity().presets_extended_calls &&
          (calls.read_completion_ts != nullptr || calls.read_completion_wallclock_ns != nullptr)) {
        cq.timestamps = true;
      }
    }
  };
  if (const auto* cq = std::get_if<uverbs::CreateCq>(&request); cq && cq->user_handle != 0) {
    wrap_context(*cq_at(cq->user_handle).context, session, file);
    if (extended && !model.identity().presets_extended_calls) {
      clear_extended_cq(cq_at(cq->user_handle));
    }
  } else if (const auto* qp = std::get_if<uverbs::CreateQp>(&request)) {
    if (qp->shape.type == QpType::xrc_target) return;
    wrap_cq(qp->send_cq);
    if (qp->shape.type != QpType::xrc_initiator) wrap_cq(qp->receive_cq);
  } else if (const auto* srq = std::get_if<uverbs::CreateSrq>(&request); srq && srq->xrc) {
    wrap_cq(srq->xrc->cq);
  } else if (const auto* wq = std::get_if<uverbs::CreateWq>(&request)) {
    wrap_cq(wq->cq);
  } else if (const auto* change = std::get_if<uverbs::ModifyQp>(&request);
             change != nullptr && model.limits().extended_qps) {
    // A provider's own creation calls pass no hook, but no QP sends before it has been modified.
    const auto held = session.holdings.find({file.id, ObjectKind::queue_pair, raw(change->qp)});
    if (held == session.holdings.end() || held->second.object == nullptr) return;
    wrap_extended_qp(
        *reinterpret_cast<ibv_qp_ex*>(pointer_to(held->second.object->value().user_handle)));
  }
}

}  // namespace softhca::preload::interposer
