// Connects two queue pairs in one process, sends a message and reads it back with RDMA.
#include <algorithm>
#include <iostream>
#include <softhca/softhca.hpp>

using softhca::Opcode;

int main() try {
  const auto fabric = softhca::Fabric::create().value();
  const auto adapter = fabric.adapters().front();
  const auto domain = adapter.create_domain().value();
  const auto cq = adapter.create_cq().value();
  const auto memory = domain.allocate(4096).value();

  const auto port = adapter.port(1).value();
  const auto address = port.address_of(port).value();
  const auto client = domain.create_qp({.send_cq = cq}).value();
  const auto server = domain.create_qp({.send_cq = cq}).value();
  softhca::check(client.make_ready({.address = address, .destination = server.number()}));
  softhca::check(server.make_ready({.address = address, .destination = client.number()}));

  auto* text = reinterpret_cast<char*>(memory.bytes().data());
  std::ranges::copy("hello", text);
  softhca::check(server.post_receive({.id = 1, .segments = {memory.segment(100, 64)}}));
  softhca::check(client.post_send({.id = 2, .segments = {memory.segment(0, 6)}}));
  softhca::check(client.post_send({.id = 3,
                                   .opcode = Opcode::read,
                                   .segments = {memory.segment(200, 6)},
                                   .remote = memory.remote(100)}));

  while (const auto completion = cq.poll()) {
    std::cout << "request " << completion->id << " moved " << completion->length << " bytes\n";
  }
  std::cout << "received " << text + 100 << ", and read back " << text + 200 << '\n';
} catch (const tl::bad_expected_access<softhca::Reason>& refusal) {
  std::cerr << softhca::describe(refusal.error()) << '\n';
  return 1;
}
