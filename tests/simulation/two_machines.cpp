#include "simulation/two_machines.hpp"

namespace softhca::testbed {
namespace {

constexpr std::uint16_t roce_port = 4791;

Fabric make_machine(const std::string& model, fabric::Uplink& uplink, std::uint8_t host) {
  Fabric fabric = must(embedded::create({.adapters = {{model, {LinkLayer::ethernet}}}}, &uplink));
  const Port port = must(fabric.adapters()[0].port(1));
  must(port.set_gids({}));
  std::vector<GidEntry> gids{{ipv4_host(host), GidType::roce_v2},
                             {ipv6_host(host), GidType::roce_v2}};
  if (model != "rxe") gids.push_back({ipv4_host(host), GidType::roce_v1});
  must(port.set_gids(gids));
  return fabric;
}

}  // namespace

Gid ipv4_host(std::uint8_t number) {
  return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, number}};
}

Gid ipv6_host(std::uint8_t number) {
  return {{0x20, 0x01, 0x0d, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, number}};
}

Result<> TwoMachines::Plug::send(const fabric::IpPath& path, ByteView packets,
                                 std::uint32_t packet_size, Duration /*patience*/) {
  if (network_.refuses_batches && packets.size() > packet_size) {
    return refuse(reasons::Unsupported{});
  }
  if (network_.full_sockets != 0) {
    --network_.full_sockets;
    return refuse(reasons::SendFailed{path.destination, EAGAIN});
  }
  network_.carry(path, packets, packet_size);
  return {};
}

std::optional<fabric::Batch> TwoMachines::Plug::receive(
    std::span<std::byte, fabric::batch_buffer_size> buffer, fabric::IpFields /*wanted*/) {
  if (coming.empty() || coming.begin()->first > network_.now()) return std::nullopt;
  const auto [batch, bytes] = coming.extract(coming.begin()).mapped();
  std::ranges::copy(bytes, buffer.begin());
  return batch;
}

/// Packets that nothing happens to stay together, as receive offload keeps them.
void TwoMachines::carry(const fabric::IpPath& path, ByteView packets, std::uint32_t packet_size) {
  ++calls;
  auto& coming = (path.destination.bytes.back() == 1 ? plug_a : plug_b).coming;
  const auto icrc = wire::Icrc::over_udp(path.source, path.destination, roce_port);
  Bytes together;
  const auto deliver = [&](Bytes bytes, Duration delay) {
    if (bytes.empty() || coming.size() >= room) return;
    const Instant link_free = coming.empty() || packet_time == Duration{}
                                  ? now()
                                  : coming.rbegin()->first - latency + packet_time;
    const fabric::Batch batch{path, roce_port, static_cast<std::uint32_t>(bytes.size()),
                              packet_size};
    coming.emplace(std::max(now(), link_free) + delay, std::pair(batch, std::move(bytes)));
  };
  for (std::uint16_t id = 0; !packets.empty(); ++id) {
    const ByteView bytes = packets.first(std::min<std::size_t>(packet_size, packets.size()));
    packets = packets.subspan(bytes.size());
    EXPECT_TRUE(icrc.matches(bytes, id));
    sent.push_back({path, wire::decode_packet(bytes).value()});
    const bool lost = happens(loss) || (lose && lose(sent.back()));
    const bool late = happens(lateness);
    if (!lost && !late) together.insert(together.end(), bytes.begin(), bytes.end());
    if (lost || late || packet_time != Duration{}) deliver(std::exchange(together, {}), latency);
    if (!lost && (late || happens(duplication))) deliver({bytes.begin(), bytes.end()}, 3 * latency);
  }
  deliver(std::move(together), latency);
}

TwoMachines::TwoMachines(const std::string& model)
    : fabric_a(make_machine(model, plug_a, 1)),
      fabric_b(make_machine(model, plug_b, 2)),
      a(fabric_a.adapters()[0]),
      b(fabric_b.adapters()[0]) {}

Address TwoMachines::address_of(std::uint8_t host, std::uint8_t index) {
  return {.port = 1,
          .global = GlobalRoute{.destination = (index == ipv6_index ? ipv6_host : ipv4_host)(host),
                                .source_gid_index = index,
                                .hop_limit = 64}};
}

void TwoMachines::connect(const Pair& pair, ReadyOptions options, std::uint8_t index) const {
  options.address = address_of(2, index);
  options.destination = pair.b.number();
  must(pair.a.make_ready(options));
  options.address = address_of(1, index);
  options.destination = pair.a.number();
  std::swap(options.send_psn, options.receive_psn);
  must(pair.b.make_ready(options));
}

Pair TwoMachines::pair(QpType type, const ReadyOptions& options, std::uint8_t index) const {
  Pair both{a.qp(type), b.qp(type)};
  connect(both, options, index);
  return both;
}

bool TwoMachines::run_until(const std::function<bool()>& condition) {
  for (const Instant end = now() + 1min; !condition();) {
    Instant next = never;
    for (const Fabric& fabric : {fabric_a, fabric_b}) {
      next = std::min(next, fabric.state().core().step(now()));
    }
    for (const Plug* plug : {&plug_a, &plug_b}) {
      if (!plug->coming.empty()) next = std::min(next, plug->coming.begin()->first);
    }
    if (next > end) return condition();
    for (const Fabric& fabric : {fabric_a, fabric_b}) fabric.state().pass_time_until(next);
  }
  return true;
}

void TwoMachines::run_until_idle() {
  run_until([] { return false; });
}

std::vector<Completion> TwoMachines::await(const Node& node, std::size_t count) {
  std::vector<Completion> all;
  const bool complete = run_until([&] {
    std::ranges::copy(node.completions(), std::back_inserter(all));
    return all.size() >= count;
  });
  if (!complete) give_up(std::to_string(all.size()) + " completions came", Where::current());
  return all;
}

Bytes TwoMachines::forge(wire::Packet packet, std::string_view payload,
                         const fabric::IpPath& path) {
  packet.payload_size = static_cast<std::uint32_t>(payload.size());
  Bytes bytes(wire::packet_size(packet));
  std::ranges::copy(bytes_of_text(payload),
                    bytes.begin() + wire::encode_headers(packet, bytes.data()));
  wire::Icrc::over_udp(path.source, path.destination, roce_port).seal(bytes, 0);
  return bytes;
}

void TwoMachines::inject(const Bytes& bytes, const fabric::IpPath& path) {
  const auto size = static_cast<std::uint32_t>(bytes.size());
  plug_b.coming.emplace(now(), std::pair(fabric::Batch{path, roce_port, size, size}, bytes));
  run_until_idle();
}

std::size_t TwoMachines::count(wire::Operation operation) const {
  return std::ranges::count(sent, operation,
                            [](const Crossing& one) { return one.packet.operation; });
}

std::uint64_t counter(const Node& node, const std::string& name) {
  return node.port(1).counters().at(name);
}

}  // namespace softhca::testbed
