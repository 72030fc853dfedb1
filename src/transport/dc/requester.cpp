#include "transport/dc/requester.hpp"

namespace softhca::transport::dc {

bool Requester::must_wait() const { return !peer_.is(target()) || rc::Requester::must_wait(); }

Result<> Requester::build(Burst& burst, std::uint32_t max_packets) {
  if (!begun(state_.next) && !peer_.is(target())) peer_.connect(target(), state_.next_psn);
  return rc::Requester::build(burst, max_packets);
}

void Requester::receive(const Answer& answer) {
  if (answer.kind != Answer::Kind::receiver_not_ready || answer.rnr_timer != target_is_taken) {
    return rc::Requester::receive(answer);
  }
  if (!may_send()) return;
  probe();
  postpone();
}

}  // namespace softhca::transport::dc
