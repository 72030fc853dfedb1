// A QP's sending half, put together with the requester of its transport.
#pragma once

#include "link/link.hpp"
#include "queues/send_queue.hpp"
#include "transport/rc/requester.hpp"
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
  // One of these is set.
  std::optional<transport::rc::Requester> rc;
  std::optional<transport::ud::Requester> ud;
  link::Sender sender;

 private:
  transport::Requester& make_requester(adapter::QpRecord& qp) {
    if (is_connected(qp.connection.parameters.type)) {
      return rc.emplace(qp.connection, qp.sending.state, qp.sending.rc, queue, reach);
    }
    return ud.emplace(qp.connection, qp.sending.state, queue, reach);
  }
};

}  // namespace softhca::engine
