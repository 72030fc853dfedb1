#include "queues/queue_view.hpp"

namespace softhca::queues {

[[gnu::noinline]] bool QueueView::refresh_cq(bool inherited) {
  adapter::CqRecord& record = *cq.record;
  cq.ring = environment->site().view(record.owner, record.ring);
  cq.ring.notes = &record.notes;
  if (inherited) recover_cq(environment->codec_of(*adapter), *adapter, record, cq.ring);
  if (cq.ring) cq.resizes = record.resizes;
  return static_cast<bool>(cq.ring);
}

QueueView send_view(const Environment& environment, AdapterState& adapter, QpRecord& qp) {
  QueueView view{&environment, &adapter, &qp, {}, {&adapter.cq(qp.send_cq)}};
  if (qp.send_ring.count != 0) view.ring = environment.site().view(qp.owner, qp.send_ring);
  view.ring.notes = &qp.sending.notes;
  view.ring.ethernet = adapter.port(qp.port()).link_layer == LinkLayer::ethernet;
  return view;
}

QueueView receive_view(const Environment& environment, AdapterState& adapter, QpRecord& qp) {
  QueueView view{&environment, &adapter, &qp, {}, {&adapter.cq(qp.receive_cq)}};
  if (qp.receive_ring.count != 0) view.ring = environment.site().view(qp.owner, qp.receive_ring);
  view.ring.notes = qp.receiving.notes.data();
  return view;
}

}  // namespace softhca::queues
