#include "engine/express_completion.hpp"

namespace softhca::engine::express {

[[gnu::noinline]] void complete_receive_in_any_state(Sender sender,
                                                     const transport::Completion& completion) {
  sender.peers_queue().complete(completion);
}

[[gnu::noinline]] bool complete_send_in_any_state(Sender sender,
                                                  const transport::Completion& completion) {
  if (SendSide(sender.engine(), sender.adapter(), sender.qp()).complete(completion)) return true;
  sender.qp().sending.state.set_timer(transport::Timer::resume);
  return false;
}

[[gnu::noinline]] bool take_any_receive(Sender sender, memory::Segment data, bool inlined,
                                        ReceiveRequest& receive) {
  // A request that fails at home must take nothing from the peer's SRQ.
  return (inlined || may_send(sender, data)) &&
         sender.peers_queue().take(Srqn{}, receive) == ReceiveSide::Found::yes;
}

}  // namespace softhca::engine::express
