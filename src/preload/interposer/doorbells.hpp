// Hearing doorbells: the provider writes its WQEs, and then the same thread runs the engine.
#pragma once

#include "preload/interposer/context.hpp"
#include "preload/interposer/interposer.hpp"
#include "preload/interposer/poll_pacer.hpp"

namespace softhca::preload::interposer {

/// `post` is the provider's call. Even one that fails may have posted some of its requests.
///
/// A provider that rings by command does so in vain, which is cheaper than decoding it. Before RTS
/// its command is heard, since that is what refuses the post.
template <bool MayRingByCommand = true, class Post>
[[gnu::always_inline]] inline int post_and_ring(const Context& context, adapter::QpRecord& qp,
                                                Post post) {
  pacer.note_send();
  // Before the post, or the daemon might take it for one that nobody hears.
  if (qp.ringing.load(std::memory_order_relaxed) != adapter::Ringing::heard) [[unlikely]] {
    qp.ringing.store(adapter::Ringing::heard);
  }
  if (MayRingByCommand && qp.connection.state.load() >= QpState::rts) {
    muted_file = context.doorbell_file;
  }
  const int result = post();
  if (MayRingByCommand) muted_file = -1;
  context.engine().ring(*context.adapter, qp);
  return result;
}

/// See Model::refusal_breaks_link.
int post_and_mend_link(const Context& context, adapter::QpRecord& record, ibv_qp* qp,
                       ibv_send_wr* list, ibv_send_wr** bad);

void offer_slots(engine::Engine& engine, adapter::CqRecord& cq);
void offer_slots(const ibv_cq& cq);

/// True if the caller has to poll again; see PollPacer.
[[gnu::always_inline]] inline bool note_empty_poll(const ibv_cq& cq) {
  if (pacer.note_waiting()) [[unlikely]] {
    offer_slots(cq);
  }
  Session* session = Session::current();
  return (session != nullptr && session->use_idle_time()) || pacer.note_empty_poll();
}

inline void arm(engine::Engine& engine, adapter::AdapterState& adapter, adapter::CqRecord& cq,
                bool solicited_only) {
  engine.arm(adapter, cq, solicited_only ? Notify::solicited : Notify::any);
}

}  // namespace softhca::preload::interposer
