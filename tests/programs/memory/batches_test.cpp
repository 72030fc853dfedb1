// Short writes and reads in long streams, which share system calls and are held back for that.
#include "programs/support/features.hpp"

namespace programs::batches_test {
namespace {

constexpr std::size_t length = 40, stride = 48;
/// Far more than it takes for posts to be held.
constexpr std::size_t stream_length = 3000;

class BatchTest : public ConnectedTest {
 protected:
  void SetUp() override {
    ConnectedTest::SetUp();
    if (IsSkipped()) return;
    reconnect({},
              {.capacity = {
                   .max_send_wr = 4096, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1}});
    remote = peer->remote();
  }

  /// Of message `at`, which has the same place at both ends.
  Request request(ibv_wr_opcode opcode, std::size_t at, unsigned flags = 0) const {
    return {opcode, {local->buffer.segment(at * stride, length)}, remote + at * stride, flags, at};
  }

  /// With nothing between the posts.
  void stream(const std::vector<Request>& requests) const {
    std::vector<ibv_send_wr> list;
    for (const Request& one : requests) list.push_back(local->qp.work_request(one));
    ibv_send_wr* refused = nullptr;
    int errors = 0;
    for (ibv_send_wr& one : list) errors |= ibv_post_send(local->qp.get(), &one, &refused);
    must(errors);
  }

  std::vector<Request> requests(ibv_wr_opcode opcode, std::size_t count, unsigned flags) const {
    std::vector<Request> all;
    for (std::size_t at = 0; at < count; ++at) all.push_back(request(opcode, at, flags));
    return all;
  }

  /// Whether the first `count` messages have arrived, and nothing else.
  static bool has_messages(const Buffer& buffer, std::size_t count) {
    for (std::size_t at = 0; at < count; ++at) {
      if (!holds(buffer.bytes(at * stride, length), 1, at * stride) ||
          !is_zero(buffer.bytes(at * stride + length, stride - length))) {
        return false;
      }
    }
    return is_zero(buffer.bytes(count * stride));
  }
  bool peer_has_messages(std::size_t count) {
    return peer->run([count](Side& side) { return has_messages(side.buffer, count); });
  }

  Remote remote;
};

SCENARIO_SUITE(AStream, BatchTest, .links = {Link::infiniband}, .places = {Where::other_process});

TEST_P(AStream, OfWritesCompletesInOrderAndIsCounted) {
  fill(local->buffer.bytes(), 1);
  const std::uint64_t before = local->device.counter("port_xmit_packets");
  stream(requests(IBV_WR_RDMA_WRITE, stream_length, IBV_SEND_SIGNALED));
  for (std::size_t at = 0; at < stream_length; ++at) expect_completion(local->qp->send_cq, at);
  EXPECT_TRUE(peer_has_messages(stream_length));
  // The peer's acknowledgements leave by the same port.
  EXPECT_GE(local->device.counter("port_xmit_packets") - before, 2 * stream_length);
}

TEST_P(AStream, OfReadsBringsEveryByte) {
  peer->fill(0, Side::buffer_size, 1);
  stream(requests(IBV_WR_RDMA_READ, stream_length, IBV_SEND_SIGNALED));
  for (std::size_t at = 0; at < stream_length; ++at) {
    EXPECT_EQ(expect_completion(local->qp->send_cq, at).byte_len, length);
    ASSERT_TRUE(holds(local->buffer.bytes(at * stride, length), 1, at * stride));
  }
  EXPECT_TRUE(has_messages(local->buffer, stream_length));
}

TEST_P(AStream, ArrivesWithNoFurtherCall) {
  fill(local->buffer.bytes(), 1);
  stream(requests(IBV_WR_RDMA_WRITE, stream_length, 0));
  EXPECT_TRUE(eventually([&] { return peer_has_messages(stream_length); }));
}

TEST_P(AStream, LeavesTheLastOfItsWritesToOnePlace) {
  fill(local->buffer.bytes(), 1);
  std::vector<Request> all = requests(IBV_WR_RDMA_WRITE, stream_length, 0);
  for (Request& one : all) one.remote = remote;
  all.push_back(request(IBV_WR_RDMA_WRITE, 0, IBV_SEND_SIGNALED));
  stream(all);
  expect_completion(local->qp->send_cq, 0);
  EXPECT_TRUE(peer_has_messages(1));
}

TEST_P(AStream, EndsAtItsFirstBadWriteAlsoInsideAList) {
  constexpr std::size_t lists = 3, per_list = 50, bad = 120;
  fill(local->buffer.bytes(), 1);
  std::vector<Request> all = requests(IBV_WR_RDMA_WRITE, lists * per_list, IBV_SEND_SIGNALED);
  all[bad].remote.address = remote.address + Side::buffer_size - 1;
  for (auto first = all.begin(); first != all.end(); first += per_list) {
    local->qp.post_chain({first, first + per_list});
  }
  for (std::size_t at = 0; at < all.size(); ++at) {
    expect_completion(local->qp->send_cq, at,
                      at < bad    ? IBV_WC_SUCCESS
                      : at == bad ? IBV_WC_REM_ACCESS_ERR
                                  : IBV_WC_WR_FLUSH_ERR);
  }
  EXPECT_TRUE(peer_has_messages(bad));
}

}  // namespace
}  // namespace programs::batches_test
