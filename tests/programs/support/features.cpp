#include "programs/support/features.hpp"

namespace programs {
namespace {

testing::ScopedTrace trace(Caller caller) {
  return {caller.file_name(), static_cast<int>(caller.line()), "called from here"};
}

}  // namespace

bool advertises(const Device& device, unsigned capability) {
  return (device.limits.device_cap_flags & capability) != 0;
}

bool is_model(const Device& device, const std::string& model) {
  return device.port.device.starts_with(model);
}

void expect_event(const Device& device, ibv_event_type type, const void* object, Caller caller) {
  const auto traced = trace(caller);
  const ibv_async_event event = device.next_event(caller);
  EXPECT_EQ(event.event_type, type);
  EXPECT_EQ(event.element.qp, object);
}

void expect_port_event(const Device& device, ibv_event_type type, int port, Caller caller) {
  const auto traced = trace(caller);
  const ibv_async_event event = device.next_event(caller);
  EXPECT_EQ(event.event_type, type);
  EXPECT_EQ(event.element.port_num, port);
}

ibv_wc expect_completion(ibv_cq* cq, std::uint64_t id, ibv_wc_status status, Caller caller) {
  const auto traced = trace(caller);
  const ibv_wc completion = next_completion(cq, caller);
  EXPECT_EQ(completion.wr_id, id);
  EXPECT_EQ(completion.status, status);
  return completion;
}

void expect_delivery(Side& from, Side& to, unsigned seed, Caller caller) {
  const auto traced = trace(caller);
  constexpr std::size_t length = 200;
  const std::size_t headroom = to.qp.headroom();
  fill(from.buffer.bytes(0, length), seed);
  to.qp.receive({to.buffer.segment(page, headroom + length)}, seed);
  from.qp.post({.local = {from.buffer.segment(0, length)}, .id = seed});
  expect_completion(from.qp->send_cq, seed);
  EXPECT_EQ(expect_completion(to.qp->recv_cq, seed).byte_len, headroom + length);
  EXPECT_TRUE(holds(to.buffer.bytes(page + headroom, length), seed));
}

PulledCable::PulledCable(const Port& port)
    : name_(port.device + ":" + std::to_string(port.number)) {
  softhca({"port", name_, "down"});
}

PulledCable::~PulledCable() { softhca({"port", name_, "up"}); }

}  // namespace programs
