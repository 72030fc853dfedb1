#include "programs/support/pair.hpp"

#include <sys/socket.h>

#include <array>
#include <cstdio>

namespace programs {
namespace {

bool told(const testing::AssertionResult& result) {
  if (!result) std::printf("at the peer, %s\n", result.message());
  return result;
}

}  // namespace

Peer::Peer(const Port& port, const QpShape& shape, Where where) {
  if (where == Where::same_process) {
    side_.emplace(port, shape);
    return;
  }
  child_.emplace([&](const Pipe& parent) {
    Side side(port, shape);
    serve(side, parent);
  });
}

void Peer::serve(Side& side, const Pipe& parent) {
  // A forked child has its parent's code at the same addresses.
  Call what{};
  while (::recv(parent.descriptor, &what, sizeof what, MSG_WAITALL) == sizeof what) {
    alignas(std::max_align_t) std::array<char, largest_value> closure{};
    alignas(std::max_align_t) std::array<char, largest_value> result{};
    parent.read(closure.data(), what.closure_size);
    what.thunk(closure.data(), side, result.data());
    std::fflush(stdout);
    // An action without a result is answered too.
    parent.notify();
    if (what.result_size > 0) parent.write(result.data(), what.result_size);
  }
}

void Peer::call(const Call& what, void* closure, void* result) {
  if (side_) return what.thunk(closure, *side_, result);
  child_->send(what);
  child_->write(closure, what.closure_size);
  child_->await();
  if (what.result_size > 0) child_->read(result, what.result_size);
}

void Peer::connect(QueuePair& qp, const QpSettings& settings) {
  const QpAddress own_address = run([settings, other = qp.address()](Side& side) {
    side.qp.connect(other, settings);
    return side.qp.address();
  });
  qp.connect(own_address, settings);
}

Remote Peer::remote(std::size_t offset) {
  return run([=](Side& side) { return side.buffer.remote(offset); });
}

void Peer::receive(std::size_t offset, std::size_t length, std::uint64_t id) {
  run([=](Side& side) { side.qp.receive({side.buffer.segment(offset, length)}, id); });
}

ibv_wc Peer::received() {
  return run([](Side& side) { return side.qp.received(); });
}

ibv_qp_state Peer::state() {
  return run([](Side& side) { return side.qp.state(); });
}

void Peer::fill(std::size_t offset, std::size_t length, std::size_t seed) {
  run([=](Side& side) { programs::fill(side.buffer.bytes(offset, length), seed); });
}

bool Peer::holds(std::size_t offset, std::size_t length, std::size_t seed) {
  return run(
      [=](Side& side) { return told(programs::holds(side.buffer.bytes(offset, length), seed)); });
}

bool Peer::holds_only(std::size_t offset, std::size_t length, std::size_t seed) {
  return run([=](Side& side) { return told(side.buffer.holds_only(offset, length, seed)); });
}

std::vector<Scenario> Scenarios::list() const {
  std::vector<Scenario> all;
  for (const ibv_qp_type type : types) {
    for (const Link link : links) {
      for (const Where where : places) all.push_back({type, link, where});
    }
  }
  return all;
}

void PrintTo(const Scenario& scenario, std::ostream* out) {
  switch (scenario.type) {
    case IBV_QPT_RC: *out << "RC"; break;
    case IBV_QPT_UC: *out << "UC"; break;
    case IBV_QPT_UD: *out << "UD"; break;
    default: *out << "Type" << int{scenario.type};
  }
  *out << (scenario.link == Link::roce ? "_RoCE" : "_InfiniBand");
  if (scenario.where == Where::other_process) *out << "_TwoProcesses";
}

void ScenarioTest::SetUp() {
  const std::vector<Port> ports = ports_of(link());
  if (ports.empty()) GTEST_SKIP() << "the fabric has no port of this link layer";
  port = ports.front();
  if (type() != IBV_QPT_RC && !Device(port).offers(type())) {
    GTEST_SKIP() << port.device << " has no QPs of this type";
  }
}

void ConnectedTest::SetUp() {
  ScenarioTest::SetUp();
  if (!IsSkipped()) reconnect({});
}

void ConnectedTest::reconnect(const QpSettings& settings, QpShape shape) {
  shape.type = type();
  local.reset();
  peer.emplace(port, shape, GetParam().where);
  local.emplace(port, shape);
  peer->connect(local->qp, settings);
}

}  // namespace programs
