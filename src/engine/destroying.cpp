#include "engine/destroying.hpp"

#include "adapter/completion_ring.hpp"

namespace softhca::engine {
namespace {

/// The provider would follow flush CQEs into the freed QP, so they only count and cause events.
void flush_unseen(Core& core, adapter::Adapter& adapter, const QpRecord& qp) {
  const adapter::Codec& codec = adapter.model().codec();
  const auto notify = [&](adapter::Cqn number) {
    adapter::CqRecord& cq = adapter.state().cq(number);
    adapter::CqNews news{};
    if (const adapter::CompletionRing ring(adapter.site(), adapter.state(), codec, cq);
        ring && cq.armed != Notify::none) {
      news = adapter::fire_cq_event(adapter.state(), cq);
    }
    core.engine().announce(adapter.state(), cq, news);
  };
  if (qp.sending.state.oldest != qp.sending.state.unbegun) notify(qp.send_cq);
  if (qp.receive_ring.count == 0) return;
  const adapter::RingView ring = adapter.site().view(qp.owner, qp.receive_ring);
  const std::uint32_t posted =
      ring ? codec.receives_posted(ring, qp.receiving.hold.load().position) : 0;
  for (std::uint32_t each = 0; each < posted; ++each) {
    adapter.state().port(qp.port()).count(adapter::Count::rq_flushed);
  }
  if (posted != 0) notify(qp.receive_cq);
}

}  // namespace

void pass_through_error(Core& core, adapter::Adapter& adapter, adapter::QpCore& qp) {
  QpRecord& record = qp.record();
  const QpState state = record.connection.state.load();
  if (!adapter.limits().destroys_through_error || qp.type() == QpType::xrc_target ||
      state < QpState::rtr || state == QpState::error) {
    return;
  }
  if (record.completion_handle == 0) {
    if (qp.fail()) core.engine().attend(adapter.state(), record, core.now());
  } else if (record.identity.exchange(0) != 0) {
    // With its identity it has left the fabric, so no executor begins anything more.
    flush_unseen(core, adapter, record);
  }
}

}  // namespace softhca::engine
