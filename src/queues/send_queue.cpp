#include "queues/send_queue.hpp"

#include <algorithm>

#include "queues/counting.hpp"

namespace softhca::queues {
namespace {

/// Fills in a special QP's WQE from the headers that its driver has built, or marks it malformed.
void interpret_headers(const adapter::PortRecord& port, PortNumber number,
                       transport::SendWqe& wqe) {
  if (wqe.malformed || wqe.opcode == Opcode::no_op) return;
  transport::DatagramTarget& target = wqe.target.datagram;
  if (!target.in_headers) return;
  const auto headers = wire::unpack_datagram(wqe.headers.view(), port.link_layer);
  if (!headers) {
    wqe.malformed = true;
    return;
  }
  target = {.address = {.port = number,
                        .lid = headers->destination_lid,
                        .service_level = headers->service_level,
                        .source_path_bits = port.path_bits_of(raw(headers->source_lid)),
                        .global = headers->global},
            .qp = headers->destination_qp,
            .qkey = headers->qkey,
            .pkey = headers->pkey};
  if (target.address.global) {
    // A GID that has left the table since gets an index beyond it, and the datagram is lost.
    const auto* row = std::ranges::find_if(port.gids, [&](const GidEntry& entry) {
      return entry.gid == headers->source.gid && entry.type == headers->source.type;
    });
    target.address.global->source_gid_index = static_cast<std::uint8_t>(row - port.gids.begin());
  }
  wqe.opcode = headers->immediate ? Opcode::send_with_immediate : Opcode::send;
  wqe.immediate = headers->immediate.value_or(0);
  wqe.solicited = headers->solicited;
}

RequestFacts facts_at(QueueView& view, std::uint32_t index) {
  transport::SendWqe wqe;
  return send_queue_of(view).fetch(index, wqe) ? facts_of(wqe, view.qp->connection.parameters.type)
                                               : RequestFacts{};
}

void report_failure(QueueView& view, const transport::Cqe& cqe) {
  Incident incident{.qp = name_of(*view.adapter, *view.qp), .status = cqe.status};
  if (cqe.status != Status::flushed) {
    // An SRD request has been reported as `troubled`.
    if (view.qp->connection.parameters.type == QpType::srd) return;
    incident.kind = Incident::Kind::request_failed;
    incident.reason = view.qp->sending.state.last_failure;
    incident.request = facts_at(view, cqe.index);
    view.environment->surroundings().report(incident);
  } else if (cqe.length != 0) {
    // An empty request is how a program finds the end of a flush.
    incident.kind = Incident::Kind::request_flushed;
    incident.request = {cqe.opcode, cqe.length, cqe.id};
    view.environment->report_sparingly(incident);
  }
}

}  // namespace

void complete_address(const QueueView& view, transport::SendWqe& wqe) {
  const QpRecord& qp = *view.qp;
  look_up_address(view, wqe);
  if (is_special(qp.connection.parameters.type)) {
    interpret_headers(view.adapter->port(qp.port()), qp.port(), wqe);
  }
}

[[gnu::cold, gnu::noinline]] bool complete_with_error(QueueView& view, const transport::Cqe& cqe) {
  report_failure(view, cqe);
  if (!send_queue_of(view).push(cqe)) return false;
  count_send_error(view.adapter->port(view.qp->port()), cqe.status);
  return true;
}

[[gnu::cold, gnu::noinline]] void note_owed_cqe(QpRecord& qp, std::uint32_t index) {
  qp.sending.owed_index = index;
  if (qp.send_cq == qp.receive_cq) qp.send_cqe_owed.store(true);
}

[[gnu::cold, gnu::noinline]] void report_early_post(const QueueView& view,
                                                    const transport::SendWqe& wqe) {
  view.environment->report_sparingly(
      {.kind = Incident::Kind::posted_early,
       .qp = name_of(*view.adapter, *view.qp),
       .request = facts_of(wqe, view.qp->connection.parameters.type)});
}

[[gnu::cold, gnu::noinline]] void report_trouble(const QueueView& view,
                                                 const transport::SendWqe& wqe, Status status,
                                                 const Reason& cause) {
  // The QP goes on, so there can be one for each request.
  view.environment->report_sparingly(
      {.kind = status == Status::success ? Incident::Kind::stalled : Incident::Kind::request_failed,
       .qp = name_of(*view.adapter, *view.qp),
       .reason = cause,
       .status = status,
       .request = facts_of(wqe, QpType::srd)});
}

bool peek_wqe(const Environment& environment, AdapterState& adapter, QpRecord& qp,
              std::uint32_t index, transport::SendWqe& wqe) {
  std::uint64_t notes = std::atomic_ref(qp.sending.notes).load(std::memory_order_relaxed);
  adapter::RingView ring = send_view(environment, adapter, qp).ring;
  ring.notes = &notes;
  return ring &&
         environment.codec_of(adapter).fetch_send(ring, index, qp.connection.parameters.type, wqe);
}

[[gnu::cold, gnu::noinline]] void report_drop(const Environment& environment, AdapterState& adapter,
                                              QpRecord& sender, QpName recipient,
                                              const Reason& reason) {
  const QpType type = sender.connection.parameters.type;
  // A reliable QP sends it again, and its timer brings the matter to the fabric's owner.
  const bool timed = reason.is<reasons::NoReceive>() || sender.path().timeout != 0;
  if (is_special(type) || type == QpType::srd || (is_reliable(type) && timed)) return;
  QueueView view = send_view(environment, adapter, sender);
  environment.report_sparingly({.kind = Incident::Kind::dropped,
                                .qp = name_of(adapter, sender),
                                .reason = reason,
                                .request = facts_at(view, sender.sending.state.next),
                                .recipient = recipient});
}

}  // namespace softhca::queues
