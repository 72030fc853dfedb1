// User-level threads often have 16 KiB of stack in all.
#include <ucontext.h>

#include <algorithm>

#include "programs/support/pair.hpp"

namespace programs::small_stack_test {
namespace {

ibv_qp* posted_on = nullptr;
ibv_send_wr* posted = nullptr;
int result = 0;

void post() {
  ibv_send_wr* refused = nullptr;
  result = ibv_post_send(posted_on, posted, &refused);
}

/// How far down a large stack the post has written.
std::size_t stack_for(const QueuePair& qp, const Request& request) {
  constexpr char untouched = 0x5a;
  std::vector<char> stack(256 * KiB, untouched);
  ibv_send_wr work = qp.work_request(request);
  posted_on = qp.get();
  posted = &work;
  ucontext_t caller{};
  ucontext_t callee{};
  must(::getcontext(&callee));
  callee.uc_stack = {.ss_sp = stack.data(), .ss_size = stack.size()};
  callee.uc_link = &caller;
  ::makecontext(&callee, post, 0);
  must(::swapcontext(&caller, &callee));
  posted = nullptr;
  EXPECT_EQ(result, 0);
  return stack.end() - std::ranges::find_if(stack, [](char byte) { return byte != untouched; });
}

TEST(APost, FitsASmallStackTheFirstTimeAndLaterAndWhenItFails) {
  constexpr std::size_t most = 15 * KiB;
  const Pair pair;
  const auto& [a, b] = pair;
  const ibv_sge bytes = a.buffer.segment(0, 100);
  for (const ibv_wr_opcode opcode :
       {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND}) {
    b.qp.receive({b.buffer.segment(0, 100)});
    EXPECT_LE(stack_for(a.qp, {opcode, {bytes}, b.buffer.remote()}), most) << opcode;
    EXPECT_EQ(a.qp.sent().status, IBV_WC_SUCCESS);
  }
  EXPECT_LE(stack_for(a.qp, {IBV_WR_RDMA_WRITE, {bytes}, b.buffer.remote(1U << 30)}), most);
  EXPECT_EQ(a.qp.sent().status, IBV_WC_REM_ACCESS_ERR);
}

}  // namespace
}  // namespace programs::small_stack_test
