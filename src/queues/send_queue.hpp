// A QP's send ring and its CQ, as the transport's send queue.
#pragma once

#include "queues/queue_view.hpp"

namespace softhca::queues {

/// Fills in the address that a WQE names by number, or marks the WQE malformed.
inline void look_up_address(const QueueView& view, transport::SendWqe& wqe) {
  const std::uint32_t number = raw(wqe.address_number);
  if (number == 0) return;
  const adapter::AddressRecord& record =
      view.adapter->addresses[number % adapter::address_capacity];
  if (number < adapter::address_capacity && record.live.load(std::memory_order_acquire) &&
      record.domain == view.qp->connection.parameters.domain) {
    wqe.target.datagram.address = record.address;
  } else {
    wqe.malformed = true;
  }
}

// What is rare, or needs no codec.
void complete_address(const QueueView& view, transport::SendWqe& wqe);
bool complete_with_error(QueueView& view, const transport::Cqe& cqe);
void note_owed_cqe(QpRecord& qp, std::uint32_t index);
void report_early_post(const QueueView& view, const transport::SendWqe& wqe);
void report_trouble(const QueueView& view, const transport::SendWqe& wqe, Status status,
                    const Reason& cause);

/// Without the QP's lock: it changes nothing, and only its result can be trusted.
bool peek_wqe(const Environment& environment, AdapterState& adapter, QpRecord& qp,
              std::uint32_t index, transport::SendWqe& wqe);
/// The burst that `sender` has in hand will not arrive. The caller holds its sending lock.
void report_drop(const Environment& environment, AdapterState& adapter, QpRecord& sender,
                 QpName recipient, const Reason& reason);

/// `Codec` is a model's own type, or adapter::Codec.
template <class Codec = adapter::Codec>
class SendQueue final : public transport::SendQueue {
 public:
  SendQueue(const Codec& codec, QueueView& view, QpType type)
      : codec_(codec), view_(view), type_(type) {}

  bool fetch(std::uint32_t index, transport::SendWqe& wqe) override {
    if (!view_.ring || !codec_.fetch_send(view_.ring, index, type_, wqe)) return false;
    if (is_datagram(type_)) complete_address(view_, wqe);
    return true;
  }

  [[gnu::flatten]] bool complete(const transport::Cqe& cqe) override {
    return cqe.status == Status::success ? push(cqe) : complete_with_error(view_, cqe);
  }

  bool push(const transport::Cqe& cqe) {
    adapter::CqNews news{};
    const bool written = view_.with_cq_after_slots(false, [&] {
      if (is_datagram(type_) && view_.adapter->closed_network) {
        view_.adapter->annex_of(*view_.qp).completed.count(cqe.opcode, cqe.length,
                                                           cqe.status != Status::success);
      }
      // Whoever sees the CQE must find its WQE free.
      release(cqe.index + 1);
      news = append_cqe(codec_, *view_.adapter, *view_.cq.record, view_.cq.ring, cqe,
                        view_.context(true));
    });
    if (!written) [[unlikely]] {
      note_owed_cqe(*view_.qp, cqe.index);
    } else if (news != adapter::CqNews::none) [[unlikely]] {
      view_.environment->announce(*view_.adapter, *view_.cq.record, news);
    }
    return written;
  }

  void posted_early(const transport::SendWqe& wqe) override { report_early_post(view_, wqe); }
  void troubled(const transport::SendWqe& wqe, Status status, const Reason& cause) override {
    report_trouble(view_, wqe, status, cause);
  }

  /// The WQEs before `index` will not be read again.
  void release(std::uint32_t index) const {
    if (view_.ring) codec_.report_progress(view_.ring, index);
  }

 private:
  const Codec& codec_;
  QueueView& view_;
  QpType type_;
};

inline SendQueue<> send_queue_of(QueueView& view) {
  return {view.environment->codec_of(*view.adapter), view, view.qp->connection.parameters.type};
}

}  // namespace softhca::queues
