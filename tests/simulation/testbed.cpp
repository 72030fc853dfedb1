#include "simulation/testbed.hpp"

namespace softhca {

void PrintTo(const Reason& reason, std::ostream* out) { *out << describe(reason); }

void PrintTo(const Event& event, std::ostream* out) {
  *out << "event " << int{raw(event.type)} << " of QP " << raw(event.qp) << ", SRQ "
       << raw(event.srq) << ", CQ " << event.cq << ", port " << int{event.port};
}

namespace testbed {

void give_up(const std::string& why, Where where) {
  throw std::runtime_error(std::string(where.file) + ":" + std::to_string(where.line) + ": " + why);
}

Node::Node(Adapter on)
    : adapter(std::move(on)),
      domain(must(adapter.create_domain())),
      cq(must(adapter.create_cq({.entries = 1023}))),
      memory(must(domain.allocate(memory_size))) {}

Port Node::port(PortNumber number) const { return must(adapter.port(number)); }

Result<QueuePair> Node::try_qp(QpOptions options) const {
  if (!options.send_cq) options.send_cq = cq;
  return domain.create_qp(options);
}

QueuePair Node::qp(QpType type) const { return must(try_qp({.type = type})); }

QueuePair Node::ready_qp(const QpOptions& options, PortNumber port) const {
  QueuePair created = must(try_qp(options));
  must(created.make_ready({.address = {.port = port}, .qkey = test_qkey}));
  return created;
}

std::vector<Segment> Node::at(std::size_t offset, std::uint32_t length) const {
  return {memory.segment(offset, length)};
}

void Node::write(std::size_t offset, std::string_view text) const {
  std::memcpy(memory.bytes().data() + offset, text.data(), text.size());
}

std::string Node::read(std::size_t offset, std::size_t length) const {
  return {reinterpret_cast<const char*>(memory.bytes().data()) + offset, length};
}

void Node::receive(const QueuePair& on, std::uint64_t first, std::uint32_t count,
                   std::uint32_t length) const {
  for (std::uint64_t id = first; id != first + count; ++id) {
    must(on.post_receive({id, at(id * length, length)}));
  }
}

Completion Node::next(Where where) const {
  const std::optional<Completion> completion = cq.wait();
  if (!completion) give_up("no completion", where);
  return *completion;
}

std::vector<Completion> Node::completions() const {
  std::vector<Completion> all;
  while (const auto completion = cq.poll()) all.push_back(*completion);
  return all;
}

Ids Node::ids() const {
  Ids all;
  for (const Completion& completion : completions()) all.push_back(completion.id);
  return all;
}

Statuses Node::statuses() const {
  Statuses all;
  for (const Completion& completion : completions()) all.push_back(completion.status);
  return all;
}

Events Node::events() const {
  Events all;
  while (const auto event = adapter.take_event()) all.push_back(*event);
  return all;
}

FabricOptions two_adapters(std::vector<LinkLayer> ports, std::uint32_t packets_per_turn) {
  return {.adapters = std::vector(2, AdapterSpec{"mlx4", std::move(ports)}),
          .packets_per_turn = packets_per_turn};
}

Testbed::Testbed(const FabricOptions& options)
    : fabric(must(Fabric::create(options))), a(fabric.adapters()[0]), b(fabric.adapters()[1]) {}

void Testbed::connect(const Pair& pair, ReadyOptions options) const {
  const PortNumber port = options.address.port;
  options.address = a_to_b(port);
  options.destination = pair.b.number();
  must(pair.a.make_ready(options));
  options.address = must(b.port(port).address_of(a.port(port)));
  options.destination = pair.a.number();
  std::swap(options.send_psn, options.receive_psn);
  must(pair.b.make_ready(options));
}

Pair Testbed::pair(QpType type, const ReadyOptions& options) const {
  Pair both{a.qp(type), b.qp(type)};
  connect(both, options);
  return both;
}

Address Testbed::a_to_b(PortNumber port, std::optional<std::uint8_t> gid_index) const {
  return must(a.port(port).address_of(b.port(port), gid_index));
}

Destination Testbed::to(const QueuePair& qp, PortNumber port) const {
  return {a_to_b(port), qp.number(), test_qkey};
}

std::string pattern(std::size_t length, unsigned seed) {
  std::string text(length, '\0');
  for (char& byte : text) {
    seed = seed * 1664525 + 1013904223;
    byte = static_cast<char>(seed >> 24);
  }
  return text;
}

std::vector<std::byte> bytes_of_text(std::string_view text) {
  const ByteView view = std::as_bytes(std::span(text));
  return {view.begin(), view.end()};
}

adapter::RingView view_of(const adapter::Ring& ring) {
  return {pointer_to(ring.entries), pointer_to(ring.record), ring.count, ring.log_stride};
}

void ring_doorbell(const QueuePair& qp) {
  embedded::Device& device = qp.state().device;
  device.runtime.core().engine().ring(device.adapter.state(), record_of(qp));
}

}  // namespace testbed
}  // namespace softhca
