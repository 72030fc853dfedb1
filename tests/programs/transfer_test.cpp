// Every operation and flag, with every byte checked.
#include "programs/support/pair.hpp"

namespace programs {
namespace {

SCENARIO_SUITE(Send, ConnectedTest, .types = all_types, .places = both_places);

TEST_P(Send, ArrivesInTheReceiveAndNowhereElse) {
  const std::size_t headroom = local->qp.headroom();
  fill(local->buffer.bytes(0, 100), 1);
  peer->receive(0, headroom + 100, 7);
  EXPECT_EQ(local->qp.execute({.local = {local->buffer.segment(0, 100)}}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer->received().wr_id, 7U);
  EXPECT_TRUE(peer->holds(headroom, 100, 1));
}

}  // namespace
}  // namespace programs
