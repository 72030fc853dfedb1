// The embedded API, between two QPs of one process. It prints one message's microseconds.
//   bench-embedded send|write|read BYTES
#include <softhca/softhca.hpp>
#include <string_view>

#include "timing.hpp"

int main(int argc, char** argv) try {
  using softhca::Opcode;
  constexpr std::size_t most = std::size_t{1} << 28;
  const std::string_view what = argc == 3 ? argv[1] : "";
  const std::size_t size = argc == 3 ? std::strtoull(argv[2], nullptr, 10) : 0;
  if ((what != "send" && what != "write" && what != "read") || size == 0 || size > most) {
    std::fputs("usage: see the head of tools/benchmark/programs/embedded.cpp\n", stderr);
    return 2;
  }
  const auto fabric = softhca::Fabric::create().value();
  const auto adapter = fabric.adapters().front();
  const auto domain = adapter.create_domain().value();
  const auto cq = adapter.create_cq().value();
  const auto memory = domain.allocate(2 * size).value();
  const auto port = adapter.port(1).value();
  const auto address = port.address_of(port).value();
  const auto client = domain.create_qp({.send_cq = cq}).value();
  const auto server = domain.create_qp({.send_cq = cq}).value();
  softhca::check(client.make_ready({.address = address, .destination = server.number()}));
  softhca::check(server.make_ready({.address = address, .destination = client.number()}));

  const bool sends = what == "send";
  const auto length = static_cast<std::uint32_t>(size);
  const softhca::ReceiveRequest receive{.segments = {memory.segment(size, length)}};
  const softhca::SendRequest request{
      .opcode = sends ? Opcode::send : (what == "write" ? Opcode::write : Opcode::read),
      .segments = {memory.segment(0, length)},
      .remote = memory.remote(size)};
  const double seconds = bench::fastest(1 + 20'000'000 / (size + 2000), [&] {
    if (sends) softhca::check(server.post_receive(receive));
    softhca::check(client.post_send(request));
    for (int left = sends ? 2 : 1; left != 0; --left) {
      const auto completion = cq.poll();
      bench::require(completion && completion->status == softhca::Status::success, "poll");
    }
  });
  std::printf("%.4f us\n", 1e6 * seconds);
} catch (const tl::bad_expected_access<softhca::Reason>& refusal) {
  std::fprintf(stderr, "%s\n", softhca::describe(refusal.error()).c_str());
  return 1;
}
