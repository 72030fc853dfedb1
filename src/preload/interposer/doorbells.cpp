#include "preload/interposer/doorbells.hpp"

#include "preload/environment.hpp"
#include "preload/strict/strict.hpp"
#include "queues/slots.hpp"

#include <sched.h>

namespace softhca::preload::interposer {
namespace {

/// Before RTS a post is refused. The provider has queued it already, so it is taken out again.
bool withdraw_early_posts(engine::Engine& engine, const adapter::Model& model,
                          adapter::QpRecord& qp) {
  const adapter::Site& site = engine.site();
  for (;; ::sched_yield()) {
    const Locked locked(qp.sending.lock, site.locker);
    if (!locked) continue;
    if (qp.connection.state.load() >= QpState::rts) return false;
    if (const adapter::RingView ring = site.view(qp.owner, qp.send_ring))
      model.clear_requests(ring);
    return true;
  }
}

}  // namespace

[[gnu::cold, gnu::noinline]] int post_and_mend_link(const Context& context,
                                                    adapter::QpRecord& record, ibv_qp* qp,
                                                    ibv_send_wr* list, ibv_send_wr** bad) {
  if (list == nullptr) return context.provider.post_send(qp, list, bad);
  ibv_send_wr first = *list;
  first.next = nullptr;
  if (const int result = context.provider.post_send(qp, &first, bad); result != 0) {
    *bad = list;
    return result;
  }
  record.link_broken.store(false);
  if (const auto view = context.engine().site().view(record.owner, record.send_ring)) {
    context.model->mend_link(view);
  }
  return context.provider.post_send(qp, list->next, bad);
}

bool serve_doorbell(const OpenFile& file, const uverbs::Request& request) {
  const auto* post = std::get_if<uverbs::RingSendQueue>(&request);
  const auto* notify = std::get_if<uverbs::ArmCq>(&request);
  if (post == nullptr && notify == nullptr) return false;
  Session* session = Session::current();
  // The queues of a fork's parent go on working on the child's copies, and reach nothing.
  if (session == nullptr || file.id == control::FileId::none) return true;
  engine::Engine& engine = session->engine();
  adapter::AdapterState& adapter = session->adapter(file.adapter);
  const adapter::Model& model = engine.model_of(adapter);
  const ProcessId self = engine.site().locker.self;
  if (!model.identity().rings_by_command) return false;
  if (notify != nullptr) {
    adapter::CqRecord& cq = adapter.cq(adapter::Cqn{adapter::number_in(notify->cq)});
    if (cq.owner != self) return false;
    arm(engine, adapter, cq, notify->solicited_only);
    return true;
  }
  adapter::QpRecord& qp = adapter.qp(adapter::number_in(post->qp));
  if (qp.identity.load(std::memory_order_acquire) == 0 || qp.owner != self ||
      (qp.connection.state.load() < QpState::rts && withdraw_early_posts(engine, model, qp))) {
    return false;
  }
  engine.ring(adapter, qp);
  return true;
}

/// Strict mode has to see each message land when it says so.
void offer_slots(engine::Engine& engine, adapter::CqRecord& cq) {
  if (strict::is_on || !may_use_pointers()) return;
  memory::welcome_offers(*engine.site().spaces.find(engine.site().locker.self));
  queues::offer_slots(engine, cq);
}

[[gnu::noinline]] void offer_slots(const ibv_cq& cq) {
  const Context* context = contexts.find(cq.context);
  if (context == nullptr || !context->is_own()) return;
  if (adapter::CqRecord* record = context->record_of(cq)) offer_slots(context->engine(), *record);
}

}  // namespace softhca::preload::interposer
