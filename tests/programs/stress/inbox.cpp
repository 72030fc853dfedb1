#include "programs/stress/inbox.hpp"

namespace programs {
namespace {

constexpr std::size_t slot_count = 200;
constexpr std::size_t slot_size = 5000;

std::size_t length_of(unsigned message) { return 1 + message * 1237 % slot_size; }

}  // namespace

Sender::Sender(const QpAddress& inbox, const QpSettings& settings) {
  side.qp.connect(inbox, settings);
}

Request Sender::prepare() {
  const std::size_t length = length_of(sent_);
  fill(side.buffer.bytes(0, length), sent_++);
  return {.local = {side.buffer.segment(0, length)}};
}

Inbox::Inbox(Waiting how)
    : waiting(how),
      slots_(device, slot_count * slot_size),
      channel_(own(ibv_create_comp_channel(device.context()))),
      cq_(device.create_cq(2 * slot_count, channel_.get())),
      srq_(device.create_srq(slot_count)) {
  set_non_blocking(channel_->fd);
  for (std::size_t slot = 0; slot < slot_count; ++slot) post(slot);
  if (waiting == Waiting::sleeps) arm();
}

void Inbox::post(std::uint64_t slot) {
  ibv_sge segment = slots_.segment(slot * slot_size, slot_size);
  ibv_recv_wr request{.wr_id = slot, .sg_list = &segment, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  must(ibv_post_srq_recv(srq_.get(), &request, &refused));
}

std::unique_ptr<QueuePair> Inbox::open() {
  auto qp =
      std::make_unique<QueuePair>(device, QpShape{.receive_cq = cq_.get(), .srq = srq_.get()});
  seen_[qp->number()] = 0;
  return qp;
}

void Inbox::close(std::unique_ptr<QueuePair> qp) {
  qp->move_to(IBV_QPS_ERR);
  while (device.next_event().event_type != IBV_EVENT_QP_LAST_WQE_REACHED) {
  }
  drain();
  seen_.erase(qp->number());
}

void Inbox::take(const ibv_wc& completion) {
  if (completion.status == IBV_WC_WR_FLUSH_ERR) return;
  ASSERT_EQ(completion.status, IBV_WC_SUCCESS);
  const unsigned message = seen_.at(completion.qp_num)++;
  ASSERT_EQ(completion.byte_len, length_of(message));
  EXPECT_TRUE(holds(slots_.bytes(completion.wr_id * slot_size, completion.byte_len), message));
}

unsigned Inbox::drain() {
  unsigned taken = 0;
  for (ibv_wc completion{}; taken < slot_count && ibv_poll_cq(cq_.get(), 1, &completion) == 1;
       ++taken) {
    take(completion);
    post(completion.wr_id);
  }
  return taken;
}

bool Inbox::serve(std::chrono::milliseconds limit) {
  if (waiting == Waiting::polls) {
    const auto end = std::chrono::steady_clock::now() + limit;
    while (drain() == 0) {
      if (std::chrono::steady_clock::now() > end) return false;
    }
    return true;
  }
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  if (!readable(channel_->fd, limit)) return false;
  if (ibv_get_cq_event(channel_.get(), &cq, &context) != 0) {
    EXPECT_EQ(errno, EAGAIN);
    return true;
  }
  ibv_ack_cq_events(cq, 1);
  arm();
  drain();
  return true;
}

void Inbox::await(const QueuePair& qp, unsigned messages, Caller caller) {
  while (seen(qp) < messages) {
    if (!serve(patience)) give_up("a wake-up or a message has been lost", caller);
  }
}

void Inbox::expect_all_receives() {
  const auto qp = open();
  Sender sender(qp->address());
  qp->connect(sender.side.qp.address());
  std::set<std::uint64_t> used;
  for (std::size_t message = 0; message < slot_count; ++message) {
    sender.send();
    const ibv_wc completion = next_completion(cq_.get());
    take(completion);
    used.insert(completion.wr_id);
  }
  EXPECT_EQ(used.size(), slot_count);
}

}  // namespace programs
