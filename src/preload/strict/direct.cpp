// Direct posts, which the process's poller finds in the rings (see preload/direct_verbs.hpp). No
// poll of their completions is seen, so each is forgotten once the adapter has finished with it.
#include "preload/strict/sanitizer.hpp"
#include "queues/send_queue.hpp"

namespace softhca::preload::strict {
namespace {

Request request_in(const transport::SendWqe& wqe, const CallSite& site) {
  Request request{
      {.opcode = wqe.malformed ? Opcode::no_op : wqe.opcode, .direct = true, .site = site}};
  request.signaled = wqe.signaled;
  request.fenced = wqe.fenced;
  const transport::OpcodeTraits& kind = transport::traits(request.opcode);
  if (kind.local()) return request;
  if (kind.fetches) request.role = Role::fetch_target;
  for (const memory::Segment& segment : wqe.sges.view()) {
    if (!wqe.inlined || segment.key != Lkey{}) request.buffers.push_back({segment});
  }
  if (kind.sends) return request;
  request.rkey = wqe.rkey;
  request.remote = {raw(wqe.remote_address), raw(wqe.remote_address) + wqe.sges.length};
  return request;
}

}  // namespace

void Sanitizer::admit_direct_posts(adapter::AdapterState& adapter, adapter::QpRecord& record) {
  const std::lock_guard lock(mutex_);
  forget_finished_direct_posts();
  if (record.connection.state.load() != QpState::rts) return;
  const Qpn number = record.connection.parameters.number;
  ShadowQp& qp =
      direct_qps_.try_emplace(&record, adapter, number, Chance(chance_.next())).first->second;
  // The program may have seen any completion.
  qp.in_doubt = true;
  const std::uint32_t unbegun = load_shared(record.sending.state.unbegun);
  if (qp.sends.empty()) qp.last_fence = unbegun;
  if (qp.sends.empty() || precedes(qp.next_index, unbegun)) qp.next_index = unbegun;

  transport::SendWqe wqe;
  if (!queues::peek_wqe(engine_, adapter, record, qp.next_index, wqe)) return;
  pacer_.hold(qp);
  const CallSite site = CallSite::here();
  const auto peer = engine::peer_of(engine_, adapter, record);
  do {
    Requests one{request_in(wqe, site)};
    admit_send(qp, peer, one.front());
    qp.sends.splice(qp.sends.end(), one);
    check_datagram_address(qp, qp.sends.back());
    qp.next_index += wqe.span - 1;
  } while (queues::peek_wqe(engine_, adapter, record, qp.next_index, wqe));
  if (!checks(Check::delay)) pacer_.hurry(qp);
}

void Sanitizer::polled_directly() {
  const std::lock_guard lock(mutex_);
  pacer_.tick(false);
  forget_finished_direct_posts();
}

void Sanitizer::forget_finished_direct_posts() {
  for (auto at = direct_qps_.begin(); at != direct_qps_.end();) {
    ShadowQp& qp = at->second;
    const bool sends = qp.alive() && qp.record.connection.state.load() == QpState::rts;
    const std::uint32_t oldest = load_shared(qp.record.sending.state.oldest);
    while (!qp.sends.empty() && (!sends || precedes(qp.sends.front().index, oldest))) {
      buffers_.remove(qp.sends.front());
      qp.sends.pop_front();
    }
    if (qp.sends.empty()) pacer_.finish(qp);
    at = qp.sends.empty() ? direct_qps_.erase(at) : std::next(at);
  }
}

}  // namespace softhca::preload::strict
