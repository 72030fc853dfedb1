// A QP's rings and CQs, as the transport's two queues.
#pragma once

#include "engine/engine.hpp"
#include "engine/special_headers.hpp"

namespace softhca::engine {

class SendSide final : public transport::SendQueue {
 public:
  SendSide(const Engine& engine, AdapterState& adapter, QpRecord& qp)
      : engine_(engine),
        adapter_(adapter),
        model_(engine.model_of(adapter)),
        qp_(qp),
        ring_(qp.send_ring.count == 0 ? adapter::RingView{}
                                      : engine.site().view(qp.owner, qp.send_ring)) {
    ring_.notes = &qp.sending.notes;
  }

  bool fetch(std::uint32_t index, transport::SendRequest& request) override {
    const QpType type = qp_.connection.parameters.type;
    if (!ring_ || !model_.fetch_send(ring_, index, type, request)) return false;
    if (request.address_number != transport::AddressNumber::none) [[unlikely]] {
      look_up_address(request);
    }
    if (is_special(type)) [[unlikely]] {
      interpret_headers(adapter_.port(qp_.port()), qp_.port(), request);
    }
    return true;
  }
  bool complete(const transport::Completion& completion) override;
  void posted_early(const transport::SendRequest& request) override;
  RequestFacts facts_at(std::uint32_t index);
  /// Without the QP's lock: it changes nothing, and only its result can be trusted.
  bool peek(std::uint32_t index, transport::SendRequest& request);
  /// The requests before `index` will not be read again.
  void release(std::uint32_t index) const {
    if (qp_.send_ring.reports_progress && ring_) model_.report_progress(ring_, index);
  }

 private:
  void look_up_address(transport::SendRequest& request) const;
  bool push(const transport::Completion& completion);
  bool complete_failed(const transport::Completion& completion);
  void report_failure(const transport::Completion& completion);

  const Engine& engine_;
  AdapterState& adapter_;
  const adapter::Model& model_;
  QpRecord& qp_;
  adapter::RingView ring_;
};

/// Reads a receive that is known to be posted to the QP's own ring.
template <class Codec>
void fetch_own_receive(const Codec& codec, const QpRecord& qp, adapter::RingView ring,
                       std::uint32_t position, transport::ReceiveRequest& request) {
  ring.posted = qp.receiving.posted - position;
  codec.fetch_receive(ring, position, false, request);
  request.domain = qp.connection.parameters.domain;
  // The consumer has written the next ones, so they have to come from its cache.
  constexpr std::uint32_t lookahead = 8;
  if (ring.posted > lookahead) __builtin_prefetch(ring.entry(position + lookahead));
}

/// For the holder of the QP's receiving lock.
class ReceiveSide final : public transport::ReceiveQueue {
 public:
  ReceiveSide(const Engine& engine, memory::Lease& lease, AdapterState& adapter, QpRecord& qp)
      : engine_(engine),
        lease_(lease),
        adapter_(adapter),
        model_(engine.model_of(adapter)),
        qp_(qp) {}

  /// Finishes what an earlier holder left: a parked completion, or a step that it died in.
  /// False while a lock that this needs is busy.
  bool catch_up();

  std::optional<memory::Domain> domain_of(Srqn srq) override;
  Found take(Srqn srq, transport::ReceiveRequest& request) override;
  Found take_own(transport::ReceiveRequest& request) override;
  Result<> check_taken() override;
  void complete(const transport::Completion& completion) override;
  void failed(const transport::Burst& burst, const Reason& reason, Status status) override;

 private:
  [[nodiscard]] bool xrc() const { return qp_.connection.parameters.type == QpType::xrc_target; }
  [[nodiscard]] adapter::RingView view(ProcessId owner, const adapter::Ring& ring) const {
    adapter::RingView result = engine_.site().view(owner, ring);
    result.notes = qp_.receiving.notes.data();
    return result;
  }
  adapter::SrqRecord* find_srq(Srqn number);
  Found take_from_own_ring(transport::ReceiveRequest& request, bool may_wait);
  Found take_from_srq(Srqn number, transport::ReceiveRequest& request);
  Found take_copy(Srqn number, transport::ReceiveRequest& request);
  Found pop_or_await(adapter::SrqRecord& srq, Srqn number, const adapter::RingView& ring);
  Found pop(adapter::SrqRecord& srq, Srqn number, const adapter::RingView& ring);
  void recover(adapter::SrqRecord& srq);
  bool await_receive(const adapter::RingView& ring, std::uint32_t consumed);
  /// They give the completion its index. False if the CQ is busy.
  bool push(transport::Completion& completion);
  bool push(transport::Completion& completion, adapter::Hold held, adapter::CqRecord& cq,
            std::optional<Srqn> xrc_srq);
  void park(const transport::Completion& completion);

  const Engine& engine_;
  memory::Lease& lease_;
  AdapterState& adapter_;
  const adapter::Model& model_;
  QpRecord& qp_;
};

/// A QP's responder, put together. Use it only with the QP's receiving lock.
struct Receiver {
  Receiver(const Engine& engine, memory::Executor& executor, AdapterState& adapter, QpRecord& qp)
      : reach(executor, adapter.keys, adapter.index),
        queue(engine, executor.lease, adapter, qp),
        responder(qp.connection, qp.receiving.state, qp.receiving.records,
                  adapter.atomic_histories[adapter.index_of(qp)], queue, reach) {}

  memory::Reach reach;
  ReceiveSide queue;
  transport::Responder responder;
};

}  // namespace softhca::engine
