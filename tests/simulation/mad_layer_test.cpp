// QP1 of the embedded fabric's ports, under the MAD layer.
#include "mad/mad_layer.hpp"

#include <gtest/gtest.h>

#include <numeric>

namespace softhca::mad::mad_layer_test {
namespace {

constexpr wire::MadClass served{0x30};
constexpr wire::MadClass unserved{0x31};

wire::Mad make_mad(wire::MadClass management_class, wire::MadMethod method, std::uint64_t number) {
  wire::Mad mad{};
  wire::set_header(mad,
                   {.management_class = management_class, .method = method, .transaction = number});
  return mad;
}

class Mads : public testing::Test {
 protected:
  void settle() const {
    do {
      fabric.run_until_idle();
    } while (layer->step(fabric.now()) != never);
  }

  Fabric fabric = Fabric::create({.adapters = {{"mlx4"}, {"mlx4"}}}).value();
  std::unique_ptr<MadLayer> layer = MadLayer::open(fabric).value();
  const MadRoute to_second{.address = {.port = 1, .lid = layer->port({1, 1}).lid}};
};

TEST_F(Mads, FarMoreDatagramsThanAReceiveQueueHoldsAllArriveInOrder) {
  std::vector<std::uint64_t> sent(10'000);
  std::iota(sent.begin(), sent.end(), 0);
  std::vector<std::uint64_t> arrived;
  layer->serve(served, [&](const MadRoute& back, const wire::Mad& mad) {
    if (back.adapter == 1) return layer->send(back, mad);
    arrived.push_back(wire::header_of(mad).transaction);
  });
  for (const auto number : sent) {
    layer->send(to_second, make_mad(served, wire::MadMethod::send, number));
  }
  settle();
  EXPECT_EQ(arrived, sent);
}

TEST_F(Mads, OnlyARequestToAClassWithoutAnAgentIsAnswered) {
  layer->send(to_second, make_mad(unserved, wire::MadMethod::send, 1));
  settle();
  EXPECT_EQ(layer->datagrams_sent(), 1);
  layer->send(to_second, make_mad(unserved, wire::MadMethod::get, 2));
  settle();
  EXPECT_EQ(layer->datagrams_sent(), 3);
}

TEST_F(Mads, APortThatWasDownCarriesDatagramsAgain) {
  int arrived = 0;
  layer->serve(served, [&](const MadRoute& /*back*/, const wire::Mad& /*mad*/) { ++arrived; });
  for (const bool up : {false, true}) {
    fabric.adapters()[0].port(1)->set_up(up);
    EXPECT_EQ(layer->port({0, 1}).active, up);
    for (int i = 0; i < 100; ++i)
      layer->send(to_second, make_mad(served, wire::MadMethod::send, 0));
    settle();
    EXPECT_EQ(arrived, up ? 100 : 0);
  }
}

}  // namespace
}  // namespace softhca::mad::mad_layer_test
