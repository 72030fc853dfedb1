// A QP's sending half, put together with the requester of its transport.
#pragma once

#include "engine/dc_peer.hpp"
#include "link/link.hpp"
#include "queues/send_queue.hpp"
#include "transport/rc/requester.hpp"
#include "transport/srd/requester.hpp"
#include "transport/ud/requester.hpp"

namespace softhca::engine {

/// For the holder of the QP's sending lock.
struct SendSide {
  SendSide(const queues::Environment& environment, queues::LeasedExecutor& executor,
           adapter::AdapterState& adapter, adapter::QpRecord& qp)
      : reach(executor.reach(adapter)),
        view(queues::send_view(environment, adapter, qp)),
        queue(queues::send_queue_of(view)),
        sender{environment, executor, adapter, qp, make_requester(qp)} {}

  memory::Reach reach;
  queues::QueueView view;
  queues::SendQueue<> queue;
  std::optional<DcPeer> dc_peer;
  // One of these is set.
  std::optional<transport::rc::Requester> rc;
  std::optional<transport::dc::Requester> dc;
  std::optional<transport::ud::Requester> ud;
  std::optional<transport::srd::Requester> srd;
  link::Sender sender;

 private:
  transport::Requester& make_requester(adapter::QpRecord& qp) {
    if (is_dc(qp.connection.parameters.type)) {
      return dc.emplace(qp.connection, qp.sending.state, qp.sending.rc, dc_peer.emplace(qp), queue,
                        reach);
    }
    if (is_connected(qp.connection.parameters.type)) {
      return rc.emplace(qp.connection, qp.sending.state, qp.sending.rc, queue, reach);
    }
    if (qp.connection.parameters.type == QpType::srd) {
      return srd.emplace(qp.connection, qp.sending.state, view.adapter->annex_of(qp).srd,
                         adapter::flights_of(qp.send_ring, view.ring), qp.port(), shuffle_for(qp),
                         queue, reach);
    }
    return ud.emplace(qp.connection, qp.sending.state, queue, reach);
  }

  [[nodiscard]] std::optional<Chance> shuffle_for(const adapter::QpRecord& qp) const {
    const adapter::FabricState& fabric = view.environment->fabric().state();
    if (!fabric.strict.checks.has(Check::shuffle)) return std::nullopt;
    return Chance(fabric.seed).about(qp.identity.load()).about(qp.sending.state.next);
  }
};

}  // namespace softhca::engine
